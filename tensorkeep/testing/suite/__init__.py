"""The contract of the ops table, as tests that any plugin can inherit."""

from collections.abc import Callable, Iterator

import pytest

from ...filesystem import FilesystemOps

# Before the modules load, so that a failed assertion shows its values.
_CONTRACTS = ("checkpoints", "commits", "listing", "optional", "reading", "writing")
pytest.register_assert_rewrite(*(f"{__name__}.{module}" for module in _CONTRACTS))

from .checkpoints import CheckpointContract  # noqa: E402
from .commits import CommitContract  # noqa: E402
from .listing import ListingContract  # noqa: E402
from .optional import OptionalOpsContract  # noqa: E402
from .reading import ReadingContract  # noqa: E402
from .subject import Subject  # noqa: E402
from .writing import WritingContract  # noqa: E402


class PluginSuite(
    ReadingContract,
    WritingContract,
    CommitContract,
    ListingContract,
    OptionalOpsContract,
    CheckpointContract,
):
    """Inherit from this, and supply a fixture named `root`: a URI below which tests may write.

        class TestAcme(PluginSuite):
            @pytest.fixture
            def root(self):
                return "acme://bucket/tests"

    Each test works in a new directory below `root`, and removes it. A capability or an optional op
    that the plugin declares is tested, and one that it lacks is reported as a skip.
    """

    page_size = 1000
    """The most entries that the store lists, or deletes, in one request. The suite goes past it."""

    @pytest.fixture
    def layer(self) -> Callable[[FilesystemOps], FilesystemOps]:
        """What wraps the plugin's table. By default nothing does, so no retry can hide a fault."""
        return lambda ops: ops

    @pytest.fixture(name="subject")
    def _subject(
        self, root: str, layer: Callable[[FilesystemOps], FilesystemOps]
    ) -> Iterator[Subject]:
        subject = Subject(root, layer, self.page_size)
        yield subject
        subject.clear()
