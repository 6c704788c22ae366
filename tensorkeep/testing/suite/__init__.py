"""The contract of the ops table, as tests that any plugin can inherit."""

from collections.abc import Callable, Iterator

import pytest

from ...filesystem import FilesystemOps

# Before the modules load, so that a failed assertion shows its values.
_CONTRACTS = (
    *("checkpoints", "commits", "denials", "listing"),
    *("optional", "reading", "sharing", "writing"),
)
pytest.register_assert_rewrite(*(f"{__name__}.{module}" for module in _CONTRACTS))

from .checkpoints import CheckpointContract  # noqa: E402
from .commits import CommitContract  # noqa: E402
from .denials import DenialContract, Deny  # noqa: E402
from .listing import ListingContract  # noqa: E402
from .optional import OptionalOpsContract  # noqa: E402
from .reading import ReadingContract  # noqa: E402
from .sharing import SharingContract  # noqa: E402
from .subject import Subject  # noqa: E402
from .writing import WritingContract  # noqa: E402


class PluginSuite(
    ReadingContract,
    WritingContract,
    CommitContract,
    ListingContract,
    OptionalOpsContract,
    CheckpointContract,
    SharingContract,
    DenialContract,
):
    """Inherit from this, and supply a fixture named `root`: a URI below which tests may write.

        class TestAcme(PluginSuite):
            @pytest.fixture
            def root(self):
                return "acme://bucket/tests"

    Each test works in a new directory below `root`, and removes it. A capability or an optional op
    that the plugin declares is tested, and one that it lacks is reported as a skip. So are the
    tests that need `second_host`, `second_route` or `deny`, until you supply those fixtures.
    """

    page_size = 1000
    """The most entries that the store lists, or deletes, in one request. The suite goes past it."""

    @pytest.fixture
    def layer(self) -> Callable[[FilesystemOps], FilesystemOps]:
        """What wraps the plugin's table. By default nothing does, so no retry can hide a fault."""
        return lambda ops: ops

    @pytest.fixture
    def second_host(self) -> str:
        """The URI at which another host finds `root`: a second mount, or for a service `root`.

        Rivals use the two URIs from forked processes.
        """
        pytest.skip("Supply a second_host fixture to test several hosts on one store")

    @pytest.fixture
    def second_route(self) -> str:
        """A URI that reaches the files of `root` through another plugin, or another protocol."""
        pytest.skip("Supply a second_route fixture to test another way to the same files")

    @pytest.fixture
    def deny(self) -> Deny:
        """Within `with deny(uri):`, the store refuses all access below that directory."""
        pytest.skip("Supply a deny fixture to test denied permissions")

    @pytest.fixture(name="elsewhere", params=["second_host", "second_route"])
    def _elsewhere(self, request: pytest.FixtureRequest, subject: Subject) -> Subject:
        return subject.through(request.getfixturevalue(request.param))

    @pytest.fixture(name="subject")
    def _subject(
        self, root: str, layer: Callable[[FilesystemOps], FilesystemOps]
    ) -> Iterator[Subject]:
        subject = Subject(root, layer, self.page_size)
        yield subject
        subject.clear()
