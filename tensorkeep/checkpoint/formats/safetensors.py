"""Single .safetensors files: anyone's, and ours, with a tree and checksums in their metadata."""

import base64
import errno
import re
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec import Struct

from ...filesystem import FileChangedError, Stat, run_parallel
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ...runtime import tree
from ...runtime.dtypes import RAGGED, byte_size, item_size
from ...runtime.flatten import flatten_metadata
from ...runtime.names import Leaves
from ...runtime.table import Spec
from .. import header, limits
from ..commit import lost, refuse_unsafe
from ..errors import CorruptCheckpointError, NewerFormatError, parsing
from ..header import Header
from ..impostors import CUT_SHORT
from ..payloads import Payload, aligned, whole_payloads
from ..pieces import DIGEST_SIZE, Piece, Shard, digest
from ..progress import Meter
from ..reading import Found, PieceSource, confirm_version, read_exactly, read_twice_if_damaged
from ..source import Contents, Fill
from ..writing import begins_with, plan_shards, write_payloads

SUFFIX = ".safetensors"
VERSION = 1
FIRST_READ_BYTES = 64 << 10

_DIGEST_KEY, _VERSION_KEY, _INDEX_KEY = (
    "tensorkeep.digest",
    "tensorkeep.version",
    "tensorkeep.index",
)
# White space after the first brace and before the last. Either marks a header as ours, so one
# flipped bit cannot turn verification off; and a tool that rewrites the file drops both, so the
# metadata that it may copy along is not mistaken for the truth.
_MARK = b"\t\r \t"
_BEFORE_DIGEST = b'{%b"%b":{"%b":"' % (_MARK, header.METADATA_KEY.encode(), _DIGEST_KEY.encode())
_DIGEST_AT = header.LENGTH_SIZE + len(_BEFORE_DIGEST)
_DIGEST_END = _DIGEST_AT + 2 * DIGEST_SIZE


class _Index(Struct):
    """Its lists follow the header's entries."""

    tree: object
    metadata: object
    specs: list[tuple[str, tuple[int, ...], str]]
    entries: list[tuple[int, int, int, bytes]]
    """The tensor's index in the tree, the number of its spec, its chunk size and its digests."""


def write(location: Location, contents: Contents, *, overwrite: bool, meter: Meter | None) -> None:
    leaves = Leaves(contents.tree)  # Other readers know no ties, so each name gets its bytes.
    payloads = aligned(whole_payloads(contents, leaves.nodes, leaves.names))
    seen = location.find(Caching.REFRESH)
    if seen and seen.is_directory:
        raise location.error(errno.EISDIR)
    refuse_unsafe(location, seen, overwrite=overwrite)
    digests = _hash(payloads, location)
    head = _encode_header(contents, payloads, digests)
    if meter:
        meter.expect(sum(payload.size for payload in payloads))
    # A request can arrive after it was given up and sent again, and must not undo a later save.
    is_fenced = location.capabilities.conditional_commit and not location.capabilities.local
    try:
        write_payloads(
            location,
            head,
            payloads,
            meter,
            expected=digests,
            if_absent=not overwrite or (is_fenced and seen is None),
            if_version=seen.version if is_fenced and seen else None,
        )
    except (FileExistsError, FileChangedError):
        # Ranks that all save the same state to one name have all got what they asked for.
        if not (overwrite and begins_with(location, memoryview(head))):
            raise lost(location, overwrite=overwrite) from None


def _hash(payloads: list[Payload], location: Location) -> list[bytes]:
    """The checksums stand in the header, so they take a pass of their own."""
    groups = plan_shards(payloads, location.capabilities)
    workers = min(location.capabilities.concurrency, 8)
    hashed = run_parallel(lambda group: [p.digests() for p in group], groups, workers=workers)
    return [digests for group in hashed for digests in group]


def _encode_header(contents: Contents, payloads: list[Payload], digests: list[bytes]) -> bytes:
    specs = [payload.spec for payload in payloads]
    numbers = {spec: n for n, spec in enumerate(dict.fromkeys(specs))}
    rows = [
        (payload.tensor, numbers[payload.spec], payload.chunk_size, hashed)
        for payload, hashed in zip(payloads, digests, strict=True)
    ]
    described = [(spec.dtype, spec.shape, spec.kind) for spec in numbers]
    index = _Index(contents.tree, contents.metadata, described, rows)
    ours = {
        _DIGEST_KEY: "0" * 2 * DIGEST_SIZE,
        _VERSION_KEY: str(VERSION),
        _INDEX_KEY: base64.b64encode(msgspec.msgpack.encode(index)).decode(),
    }
    pairs = zip(contents.metadata[1], contents.metadata[2], strict=True)
    texts = {k: v for k, v in pairs if type(k) is str and type(v) is str and not _is_reserved(k)}
    entries = header.encode_entries([p.name for p in payloads], specs, [p.size for p in payloads])
    # transformers refuses a file that has metadata but no "format".
    head = header.encode(ours | {"format": "pt"} | texts, entries, mark=_MARK)
    return head[:_DIGEST_AT] + _digest_of(head) + head[_DIGEST_END:]


def _digest_of(head: bytes) -> bytes:
    return digest(head[:_DIGEST_AT] + head[_DIGEST_END:]).hex().encode()


def _is_reserved(key: str) -> bool:
    return key.startswith("tensorkeep.")


class SafetensorsFile(PieceSource):
    format = "safetensors"

    def __init__(self, location: Location, stat: Stat, start: bytes | None = None) -> None:
        """`start` is the file's first bytes, if they have already been read."""
        super().__init__()
        self.location, self._stat = location, stat

        def read(caching: Caching) -> None:
            head = self._read_header(caching, None if caching is Caching.REFRESH else start)
            with parsing(location):
                self._parse(head)

        try:
            read_twice_if_damaged(read, Caching.BULK, self.confirm_unchanged)
        except header.UnsupportedDtypeError as error:
            raise ValueError(f"{location} cannot be loaded: {error}") from None

    def shard_location(self, shard: Shard) -> Location:
        return self.location

    def confirm_unchanged(self) -> None:
        confirm_version(self.location, self._stat)

    def find(self, fills: Sequence[Fill]) -> list[Found]:
        return [(fill, self.pieces[fill.tensor], None) for fill in fills]

    def unused_pieces(self, shards: Iterable[Shard]) -> Iterator[Piece]:
        return iter(self._copies)

    def fingerprint(self, tensor: int) -> bytes | None:
        return digest(self.pieces[tensor].digests) if self.checksummed else None

    def _read_header(self, caching: Caching, start: bytes | None) -> bytes:
        size = self._stat.size
        with self.location.open(self._stat, caching) as reader:
            if start is None:
                start = bytes(read_exactly(reader, 0, min(size, FIRST_READ_BYTES)))
            with parsing(self.location):
                end = header.header_size(start, size)
            return start[:end] + read_exactly(reader, len(start), max(end - len(start), 0))

    def _parse(self, head: bytes) -> None:
        begins_marked = head.startswith(_BEFORE_DIGEST, header.LENGTH_SIZE)
        self.checksummed = begins_marked or head.rstrip(b" ").endswith(_MARK + b"}")
        if self.checksummed and head[_DIGEST_AT:_DIGEST_END] != _digest_of(head):
            raise ValueError("its header does not match the checksum")
        parsed = header.decode(head)
        self._check_size(parsed, self._stat.size - len(head))
        self.is_shard = header.SHARD_KEY in parsed.metadata and not self.checksummed
        self.shard = Shard(self.location.name, self._stat.size, len(head), b"")
        self.stats[self.shard] = self._stat
        self._copies: list[Piece] = []
        if self.checksummed:
            self._adopt_index(parsed, _decode_index(parsed.metadata, self.location))
            return
        self.tree, self.specs = tree.flat_tree(parsed.names), parsed.specs
        theirs = {key: text for key, text in parsed.metadata.items() if not _is_reserved(key)}
        self.metadata = flatten_metadata(theirs)
        self.pieces = [
            Piece(n, self.shard, len(head) + begin, end - begin, item_size(spec.dtype), b"")
            for n, (spec, (begin, end)) in enumerate(zip(parsed.specs, parsed.offsets, strict=True))
        ]

    def _check_size(self, parsed: Header, size: int) -> None:
        needed = max(parsed.offsets, default=(0, 0))[1]
        if size > needed:
            raise ValueError(f"it has {size - needed:,} stray bytes after its last tensor")
        if size < needed:
            ends = zip(parsed.names, parsed.offsets, strict=True)
            raise CorruptCheckpointError(
                self.location,
                f"it lacks its last {needed - size:,} bytes, {CUT_SHORT}",
                [name for name, (_, end) in ends if end > size],
            )

    def _adopt_index(self, parsed: Header, index: _Index) -> None:
        if len(index.entries) != len(parsed.offsets):
            raise ValueError("its index and its header list different tensors")
        specs = [Spec(*described) for described in index.specs]
        for spec in specs:
            limits.check_spec(spec)
        sizes = [
            (byte_size(s.dtype, s.shape), item_size(s.dtype), s.dtype in RAGGED) for s in specs
        ]
        firsts: dict[int, tuple[Spec, Piece]] = {}
        rows = zip(index.entries, parsed.offsets, strict=True)
        for (tensor, number, chunk_size, digests), (begin, end) in rows:
            if not 0 <= number < len(specs) or chunk_size <= 0:
                raise ValueError("its index is malformed")
            size, (needed, width, is_ragged) = end - begin, sizes[number]
            fits = size >= needed if is_ragged else size == needed and not chunk_size % width
            if not fits or len(digests) != -(-size // chunk_size) * DIGEST_SIZE:
                raise ValueError("its index disagrees with its header")
            piece = Piece(
                tensor, self.shard, self.shard.header_size + begin, size, chunk_size, digests
            )
            if firsts.setdefault(tensor, (specs[number], piece))[1] is not piece:
                self._copies.append(piece)
        if firsts.keys() != set(range(len(firsts))):
            raise ValueError("its index skips a tensor")
        tree.check(index.tree, len(firsts))
        tree.check_metadata(index.metadata)
        self.tree, self.metadata = index.tree, index.metadata
        self.specs = [firsts[n][0] for n in range(len(firsts))]
        self.pieces = [firsts[n][1] for n in range(len(firsts))]


def _decode_index(metadata: dict[str, str], location: Location) -> _Index:
    if not re.fullmatch("[0-9]{1,9}", version := metadata.get(_VERSION_KEY, "")):
        raise ValueError("it does not say which version of the format it is in")
    if int(version) > VERSION:
        raise NewerFormatError.about(location, int(version), VERSION)
    try:
        return msgspec.msgpack.decode(base64.b64decode(metadata[_INDEX_KEY]), type=_Index)
    except (KeyError, msgspec.DecodeError, RecursionError, OverflowError, TypeError) as error:
        raise ValueError(f"its index is malformed ({error})") from None
