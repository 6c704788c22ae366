import pytest

import tensorkeep


@pytest.fixture
def saved(memory_root):
    """Saves a state, and returns where."""

    def save(state):
        tensorkeep.save(memory_root, state)
        return memory_root

    return save
