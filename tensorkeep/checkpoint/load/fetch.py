"""Reading pieces in parallel, straight into their destinations, and verifying every byte."""

import threading
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress
from operator import ne

from ...filesystem import FileChangedError, Stat, run_parallel
from ...filesystem.handles import Reader
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ..format.errors import CorruptCheckpointError
from ..format.pieces import Piece, Shard, UnreadableError, all_digests
from .plan import Found, Planner, Request, Run
from .source import Fill, ReadOptions, Source
from .versions import changed, why_not_whole

_MAX_OPEN_FILES = 64


class Users:
    """Which tensors a read wants from each shard. Worked out only if there is damage to report."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._pieces = pieces
        self._tensors: dict[Shard, list[int]] = {}
        self._lock = threading.Lock()

    def of(self, shard: Shard) -> list[int]:
        with self._lock:
            for piece in self._pieces:
                self._tensors.setdefault(piece.shard, []).append(piece.tensor)
            self._pieces = ()
        return self._tensors.get(shard, [])


class PieceSource(Source):
    """A format whose tensors lie in files as plain bytes. It says where, and this reads them."""

    def __init__(self) -> None:
        self.stats: dict[Shard, Stat] = {}
        """The version of each shard that is read, once it has been found to have its size."""
        self._readers: dict[tuple[Shard, Caching], Reader] = {}

    @abstractmethod
    def find(self, fills: Sequence[Fill]) -> list[Found]: ...

    @abstractmethod
    def shard_location(self, shard: Shard) -> Location: ...

    @abstractmethod
    def confirm_unchanged(self) -> None:
        """Raise `FileChangedError` if the store now holds another version than was opened."""

    def unused_pieces(self, shards: Iterable[Shard]) -> Iterator[Piece]:
        """The checksummed bytes in these shards that no tensor of the tree holds."""
        for shard in shards:
            if shard.header_digest:
                yield Piece(-1, shard, 0, shard.header_size, shard.header_size, shard.header_digest)

    def read(self, fills: Sequence[Fill], options: ReadOptions) -> None:
        found = self.find(fills)
        shards = dict.fromkeys([piece.shard for _, piece, _ in found]).keys()
        users = Users(piece for _, piece, _ in found)
        limits = self.location.capabilities
        # Where checksums guard the reads, asking for sizes would only add a round trip.
        is_guarded = self.checksummed and options.verify and options.thorough
        if limits.local or options.on_damage or not is_guarded:
            self.look_at(shards, users, options)
            if not self.stats.keys() >= shards:  # That has been reported, and the rest goes on.
                found = [entry for entry in found if entry[1].shard in self.stats]
                shards = dict.fromkeys(filter(self.stats.__contains__, shards)).keys()
        planner = Planner(limits, sum([piece.size for _, piece, _ in found]))
        planner.add(found, self.specs)
        if options.thorough and options.verify:
            for piece in self.unused_pieces(shards):
                planner.add_unused(piece)
        self.serve(planner.requests(), users, options)

    def serve(self, requests: list[Request], users: Users, options: ReadOptions) -> None:
        if options.meter:
            options.meter.expect(sum(request.size for request in requests))
        workers = self.location.capabilities.concurrency
        run_parallel(partial(self._serve, options, users), requests, workers=workers)

    def look_at(self, shards: Iterable[Shard], users: Users, options: ReadOptions) -> None:
        """Make sure that each shard is there and has its size."""
        unseen = [shard for shard in shards if shard not in self.stats]
        workers = self.location.capabilities.concurrency
        run_parallel(partial(self._look, options, users), unseen, workers=workers)

    def _look(self, options: ReadOptions, users: Users, shard: Shard) -> None:
        location = self.shard_location(shard)
        for caching in (options.caching, Caching.REFRESH):
            stat = location.find(caching)
            if stat and stat.size == shard.size and not stat.is_directory:
                self.stats[shard] = stat
                # An open file may outlive an overwrite, and let this load finish.
                with self._reader(shard, options.caching):
                    return
        problem = why_not_whole(location, stat, shard.size)
        options.report(self._damage(shard, problem, users.of(shard)))

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    @contextmanager
    def _reader(self, shard: Shard, caching: Caching) -> Iterator[Reader]:
        if (reader := self._readers.get((shard, caching))) is None:
            reader = self.shard_location(shard).open(self.stats.get(shard), caching)
            if len(self._readers) >= _MAX_OPEN_FILES:
                with reader:
                    yield reader
                return
            reader = self._readers.setdefault((shard, caching), reader)
        yield reader

    def _serve(self, options: ReadOptions, users: Users, request: Request) -> None:
        runs = request.runs
        buffers = [run.buffer() for run in runs]
        try:
            with self._reader(request.shard, options.caching) as reader:
                sound = _fetch(reader, request, buffers, options.verify)
        except (FileNotFoundError, FileChangedError):
            sound = False
        if not sound and (failure := self._fetch_again(request, buffers, options.verify)):
            problem, tensors = failure
            options.report(self._damage(request.shard, problem, tensors or users.of(request.shard)))
        else:
            for run, buffer in zip(runs, buffers, strict=True):
                if run.deliver:
                    try:
                        run.deliver(buffer)
                    except UnreadableError as error:
                        options.report(self._damage(request.shard, str(error), [run.piece.tensor]))
        if options.meter:
            options.meter.advance(request.size)

    def _fetch_again(
        self, request: Request, buffers: list[memoryview], verify: bool
    ) -> tuple[str, list[int]] | None:
        """Read past every cache. If that is no better, say what is wrong, and with which tensors.

        It uses new memory, since the user's may be shared by two targets, or be in use.
        """
        self.confirm_unchanged()
        location, runs = self.shard_location(request.shard), request.runs
        stat = location.find(Caching.REFRESH)
        affected = [run.piece.tensor for run in runs if run.piece.tensor >= 0]
        if stat is None or stat.size != request.shard.size:
            return why_not_whole(location, stat, request.shard.size), affected
        if not (verify and self.checksummed) and stat.version != self.stats[request.shard].version:
            raise changed(location)
        fresh = [run.scratch() for run in runs]
        with location.open(stat, Caching.REFRESH) as reader:
            if _fetch(reader, request, fresh, verify):
                self.stats[request.shard] = stat
                for buffer, data in zip(buffers, fresh, strict=True):
                    buffer[:] = data
                return None
        wrong = _mismatches(runs, fresh) or runs
        part = "its header does not" if wrong[0].piece.offset == 0 else "its bytes do not"
        tensors = [run.piece.tensor for run in wrong if run.piece.tensor >= 0]
        return f"{part} match the checksum", tensors

    def _damage(self, shard: Shard, problem: str, tensors: Sequence[int]) -> CorruptCheckpointError:
        self.confirm_unchanged()
        return CorruptCheckpointError(self.shard_location(shard), problem, self.names_of(tensors))


def _fetch(reader: Reader, request: Request, buffers: list[memoryview], verify: bool) -> bool:
    # Not `read`, which lets a local file grow, at the price of hashing all that it returns.
    filled = reader.read_many(request.offset, buffers)
    return filled == request.size and not (verify and _mismatches(request.runs, buffers))


def _mismatches(runs: list[Run], buffers: list[memoryview]) -> list[Run]:
    expected = [run.piece.digests for run in runs]
    if not all(expected):
        buffers = list(compress(buffers, expected))
        runs, expected = list(compress(runs, expected)), list(filter(None, expected))
    actual = all_digests(buffers, [run.piece.chunk_size for run in runs])
    return [] if actual == expected else list(compress(runs, map(ne, actual, expected)))
