import random

import pytest

import tensorkeep
from tensorkeep import filesystem as fs
from tests.support.internals import locate


@pytest.fixture
def configure(gcs_server):
    """Sets gs:// options until the test ends."""
    changed = set()

    def configure(**options):
        changed.update(options)
        tensorkeep.configure("gs", **options)

    yield configure
    tensorkeep.configure("gs", **dict.fromkeys(changed))


@pytest.fixture
def server(gcs_server, configure):
    """The fake, behind a retry policy that wastes no time."""
    configure(retry=fs.RetryPolicy(initial_delay=0.002, max_delay=0.02, deadline=30))
    return gcs_server


@pytest.fixture
def impatient(server, configure):
    configure(retry=fs.RetryPolicy(initial_delay=0.002, max_delay=0.02, stall_timeout=0.4))


@pytest.fixture(scope="session")
def noise():
    """Gives so many bytes that never repeat themselves."""
    block = random.Random(0).randbytes(1 << 20)
    pool = b"".join(block[index:] + block[:index] for index in range(81))
    return lambda size: pool[:size]


@pytest.fixture
def calls(server):
    """Gives the requests of one operation so far."""
    return lambda operation: [r for r in server.requests if r.operation == operation]


@pytest.fixture
def read_range():
    """Reads with the plugin alone, past every cache."""

    def read_range(uri, offset, size, version=None):
        location, out = locate(uri), bytearray(size)
        plugin, client = location.store.plugin, location.store.handle
        file = plugin.new_random_access_file(client, location.path, version=version)
        return bytes(out[: plugin.random_access_file.read(file, offset, memoryview(out))])

    return read_range
