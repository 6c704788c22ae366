import pytest

import tensorkeep
from tensorkeep.testing import PluginSuite


class TestSQLite(PluginSuite):
    page_size = 10  # It has no pages, so a few files will do.

    @pytest.fixture
    def root(self, tmp_path):
        tensorkeep.configure("sqlite", database=str(tmp_path / "test.sqlite"))
        return "sqlite://tests"
