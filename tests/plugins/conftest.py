import gc

import pytest


@pytest.fixture
def no_collector():
    """Leaves alive whatever only a reference cycle holds."""
    gc.disable()
    yield
    gc.enable()
