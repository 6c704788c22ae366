"""The suite on a store of your own, with your usual credentials and configuration.

TENSORKEEP_TEST_BUCKET=s3://bucket/scratch pytest --noconftest --pyargs tensorkeep.testing.bucket
"""

import os
from collections.abc import Callable
from functools import partial

import pytest

from ..filesystem import FilesystemOps
from ..filesystem.layers.retrying import retrying
from ..filesystem.location import locate
from .suite import PluginSuite

_VARIABLE = "TENSORKEEP_TEST_BUCKET"


class TestBucket(PluginSuite):
    @pytest.fixture
    def root(self) -> str:
        if not os.environ.get(_VARIABLE):
            pytest.exit(f"Set {_VARIABLE} to a URI below which the tests may write", 2)
        return os.environ[_VARIABLE]

    @pytest.fixture
    def layer(self, root: str) -> Callable[[FilesystemOps], FilesystemOps]:
        """A real service throttles, and drops connections."""
        return partial(retrying, policy=locate(root).store.retry)

    @pytest.fixture
    def second_host(self, root: str) -> str:
        """To a service, another process is another host."""
        return root
