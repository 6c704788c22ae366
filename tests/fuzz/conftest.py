import tracemalloc

import pytest


@pytest.fixture
def traced():
    """Makes `oracle.stored` hold a read to the memory that its files account for."""
    tracemalloc.start()
    yield
    tracemalloc.stop()
