"""The fake GCS server, and `gcs_root` on it."""

import uuid

import pytest

from tensorkeep import configure
from tensorkeep.testing import FakeGCS


@pytest.fixture
def gcs_server(monkeypatch):
    """A server of the test's own, which gs:// reaches here and in child processes."""
    with FakeGCS() as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        configure("gs", endpoint=server.url, token="anon")
        yield server
        configure("gs", endpoint=None, token=None)


@pytest.fixture
def gcs_root(gcs_server):
    return f"gs://bucket-{uuid.uuid4().hex}/root"
