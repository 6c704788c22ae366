"""Places for tests to write to."""

import itertools
import uuid

import pytest

from tensorkeep import filesystem as fs
from tensorkeep.filesystem.location import locate

_scheme_numbers = itertools.count()


@pytest.fixture
def local_root(tmp_path):
    return str(tmp_path / "root")


@pytest.fixture
def memory_root():
    return f"memory://{uuid.uuid4().hex}/root"


@pytest.fixture
def fsspec_root(tmp_path):
    """fsspec's own local filesystem, through the bridge."""
    return f"local://{tmp_path}/root"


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


def write_tree(root, files):
    """Write `files`, which maps relative names to their bytes."""
    for name, data in files.items():
        fs.write_bytes(f"{root}/{name}", data)


def read_tree(root):
    """The inverse of `write_tree`, from the plugin's own listing."""
    top = locate(root)
    return {name: fs.read_bytes(f"{root}/{name}") for name, _ in top.files()}
