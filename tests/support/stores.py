"""Places for tests to write to."""

import itertools
import uuid

import pytest

from tensorkeep import filesystem as fs

_scheme_numbers = itertools.count()


@pytest.fixture
def local_root(tmp_path):
    return str(tmp_path / "root")


@pytest.fixture
def memory_root():
    return f"memory://{uuid.uuid4().hex}/root"


@pytest.fixture(params=["local", "memory", "gcs"])
def root(request):
    """The URI of a directory that does not exist yet, on each backend in turn."""
    return request.getfixturevalue(f"{request.param}_root")


@pytest.fixture
def register():
    """Registers a table under a scheme of its own, and returns that scheme."""

    def register(ops):
        scheme = f"test{next(_scheme_numbers)}"
        fs.register(scheme, ops)
        return scheme

    return register
