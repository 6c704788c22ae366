"""The conformance suite, on Azurite."""

import contextlib

import pytest

from benchmarks.meddler import refuse
from tensorkeep.testing import PluginSuite
from tests.support.routes import other_route

pytestmark = pytest.mark.interop


class TestAzure(PluginSuite):
    page_size = 10

    @pytest.fixture
    def root(self, request, top, monkeypatch):
        monkeypatch.setattr("tensorkeep.plugins.azure.blobs.PAGE_SIZE", self.page_size)
        if "deny" in request.fixturenames:
            request.getfixturevalue("proxy")
        return f"{top}/root"

    @pytest.fixture
    def second_host(self, root):
        return root

    @pytest.fixture
    def second_route(self, root):
        return other_route(root)

    @pytest.fixture
    def deny(self, proxy):
        @contextlib.contextmanager
        def deny(uri):
            proxy.on("*", "", refuse(403, "AuthorizationFailure"))
            try:
                yield
            finally:
                proxy.reset()

        return deny
