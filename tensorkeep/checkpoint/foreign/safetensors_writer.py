"""Writing one .safetensors file, with a tree and checksums in its metadata."""

import errno
from itertools import chain

from ...filesystem import FileChangedError, run_parallel
from ...filesystem.location import Conditions, Location
from ...filesystem.store import Caching
from ...runtime.tree.names import Leaves
from ...util.batching import batch_by_size
from ..format import single_file
from ..save.commit import lost, refuse_unsafe
from ..save.deferred import spool_deferred
from ..save.payloads import Contents, WriteOptions, aligned, digests_of_all, whole_payloads
from ..save.sending import send_hashed
from ..save.shards import shard_size

_MAX_HASHING_THREADS = 8


def write(location: Location, contents: Contents, options: WriteOptions) -> None:
    overwrite = options.overwrite
    options.guard(location, is_file=True)
    seen = location.find(Caching.REFRESH)
    if seen and seen.is_directory:
        raise location.error(errno.EISDIR)
    refuse_unsafe(location, seen, overwrite=overwrite)
    conditions = location.if_still(seen)  # This also refuses a pipe, a device or a broken link.
    file = PreparedFile(location, contents, options)
    # A request can arrive after it was given up and sent again, and must not undo a later save.
    # A local write cannot, so there the last of two writers simply wins. A symbolic link keeps its
    # condition, without which the write would go through it and change the file that it leads to.
    is_fenced = not (overwrite and location.capabilities.local) or bool(seen and seen.is_symlink)
    try:
        file.send(conditions if is_fenced else Conditions())
    except (FileExistsError, FileChangedError):
        # Several ranks may save one state to one name. If the winner's header, and so its
        # checksums, are the same as ours, this save has succeeded too.
        if not (overwrite and location.holds([memoryview(file.head)], whole=False)):
            raise lost(location, overwrite=overwrite) from None


class PreparedFile:
    """A file that is ready to be sent. Its header holds the checksums, so they are taken first."""

    def __init__(
        self,
        location: Location,
        contents: Contents,
        options: WriteOptions,
        nonce: str | None = None,
    ) -> None:
        """With a `nonce`, its header differs from that of any other file of the same contents."""
        self._location, self._options, limits = location, options, location.capabilities
        spool_deferred(contents.tensors)  # They are read twice: to hash them, and to send them.
        leaves = Leaves(contents.tree)  # Other readers know no ties, so each name gets its bytes.
        self._payloads = aligned(whole_payloads(contents, leaves.nodes, leaves.names))
        sizes = [payload.size for payload in self._payloads]
        groups = list(batch_by_size(self._payloads, sizes, shard_size(sum(sizes), limits)))
        hashed = run_parallel(
            lambda group: digests_of_all(group, options.hash),
            groups,
            workers=min(limits.concurrency, _MAX_HASHING_THREADS),
        )
        self._digests = list(chain.from_iterable(hashed))
        self.head = single_file.encode_header(
            contents.tree, contents.metadata, self._payloads, self._digests, nonce, contents.files
        )

    def send(self, conditions: Conditions) -> None:
        size = sum(payload.size for payload in self._payloads)
        if meter := self._options.meter:
            meter.expect(size)
        send_hashed(
            self._location, self.head, self._payloads, self._digests, conditions, self._options
        )
        self._options.written.append(len(self.head) + size)
