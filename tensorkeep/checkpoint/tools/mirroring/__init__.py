"""Copying one of our checkpoints to another store: its shards, a check of them, then its manifest.

A shard's name is unique, so one that is already there is not sent again. It is still read back,
since only the checksums show that it is sound. Files keep their names, unless the copy could then
be hit by a late delete of an earlier one.
"""

import errno
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import TypeAlias

from msgspec import Struct, field, structs

from ....filesystem import FileChangedError, Stat, run_parallel
from ....filesystem.location import Location, Reader
from ....filesystem.store import Caching
from ....filesystem.transfer import copy_many
from ...format import attempts, manifest
from ...format.errors import CorruptCheckpointError, NewerFormatError, parsing
from ...format.pieces import Piece, Shard
from ...load.chunks import Chunks, chunks_between, frame_of
from ...load.fetch import TensorsByShard
from ...load.manifest_file import ManifestFile
from ...load.native import NativeSource
from ...load.source import ReadOptions
from ...load.versions import read_exactly, read_twice_if_damaged
from ...progress import Meter
from ...run.guarding import spare_runs
from ...save.commit import lost, refuse_unsafe
from ...save.shards import delete_quietly
from ..damage import Damage, merged

BLOCK_SIZE = 16 << 20
FILES_AT_ONCE = 4
_MENDS = 2  # The bad bytes that the first one replaces may have been another sync's.

Range: TypeAlias = tuple[tuple[str, str], int, bytes]
"""Stored bytes, by their shard's origin, their offset and their checksum."""

_Opener: TypeAlias = Callable[[], AbstractContextManager[Reader]]


class Sync(Struct, kw_only=True):
    """What one sync may do, and what it has done."""

    overwrite: bool = False
    delete: bool = False
    recheck: bool = False
    meter: Meter | None = None

    file_count: int = 0
    bytes: int = 0
    damage: list[Damage] = field(default_factory=list)
    """In the source."""

    def note(self, error: CorruptCheckpointError) -> None:
        found = error.damage if isinstance(error, SourceDamaged) else merged([error])
        self.damage += [damage for damage in found if damage not in self.damage]

    def send_over(self, jobs: list[tuple[_Opener, int, Location, Stat | None]]) -> None:
        """Like `send`, for files of these sizes. It skips a target that is no longer as seen."""

        def send(job: tuple[_Opener, int, Location, Stat | None]) -> None:
            open_source, size, target, seen = job
            with (
                suppress(FileExistsError, FileChangedError),
                open_source() as reader,
                target.create(**target.if_still(seen)) as writer,
            ):
                for at in range(0, size, BLOCK_SIZE):
                    writer.append(block := read_exactly(reader, at, min(BLOCK_SIZE, size - at)))
                    if self.meter:
                        self.meter.advance(len(block))

        total = sum(size for _, size, *_ in jobs)
        if self.meter:
            self.meter.expect(total)
        run_parallel(send, jobs, workers=FILES_AT_ONCE)
        self.file_count += len(jobs)
        self.bytes += total

    def send_new(self, pairs: list[tuple[Location, Location]]) -> None:
        """Like `send`, but a target that appears meanwhile stays as it is."""
        while pairs:
            first = pairs[0][1]
            send = partial(self.send, pairs, overwrite=not first.capabilities.conditional_commit)
            with suppress(FileExistsError):
                # The core repeats no such copy, but here it does not matter whose has landed.
                first.store.retry.run(send)
                return
            found = find_all(target for _, target in pairs)
            if not any(found):
                for _, target in pairs:
                    target.refuse_broken_link()
                return  # It has gone again, which reading back will show.
            pairs = [pair for pair, stat in zip(pairs, found, strict=True) if not stat]

    def send(self, pairs: list[tuple[Location, Location]], *, overwrite: bool = True) -> None:
        """Copy each file to its target."""
        meter, counted = self.meter, None

        def report(done: int, total: int) -> None:
            nonlocal counted
            if meter and counted is None:
                meter.expect(total)
            elif meter and counted is not None:
                meter.advance(done - counted)
            counted = done

        sent = copy_many(pairs, overwrite=overwrite, progress=report)
        self.file_count += len(sent)
        self.bytes += sum(stat.size for stat in sent)


class SourceDamaged(CorruptCheckpointError):
    """All that is wrong with a source, where its base class can name only one file."""

    def __init__(self, damage: list[Damage]) -> None:
        super().__init__(damage[0].uri, damage[0].problem, damage[0].tensors)
        self.damage = damage


class _Copy(NativeSource):
    """The shards at the destination, as the source's manifest describes them."""

    def __init__(self, folder: Location, file: ManifestFile, targets: dict[Shard, Location]):
        super().__init__(folder, file)
        self._targets = targets

    def shard_location(self, shard: Shard) -> Location:
        return self._targets[shard]

    def confirm_unchanged(self) -> None:
        """The manifest is in memory, so the copy no longer depends on the source."""


def copy_shards(
    sync: Sync,
    source: NativeSource,
    folder: Location,
    copies: Mapping[Shard, Shard],
    sound: set[Range],
    *,
    is_published: bool,
    held: Mapping[Shard, Reader] = {},
) -> None:
    """Bring the shards of `source` to `folder` and the pool beside it, and verify them there.

    Args:
        copies: What each shard is called there, and whether it is pooled.
        sound: The ranges that need no check if their shards are there. It gains those checked.
        is_published: Whether readers see the copy already, so that no unchecked byte may go there.
        held: Shards of the source that are open, and so may outlive their deletion.
    """
    pieces = pieces_in(source)

    def damage_in(side: NativeSource, known: set[Range]) -> list[CorruptCheckpointError]:
        errors: list[CorruptCheckpointError] = []
        options = ReadOptions(caching=Caching.REFRESH, thorough=True, on_damage=errors.append)
        wanted = [chunks for chunks in _stored(pieces) if _range_of(chunks) not in known]
        side.check_shards(shards, TensorsByShard(pieces), options)
        side.read_frames(TensorsByShard(pieces), replace(options, meter=sync.meter), wanted)
        return errors

    def check_source() -> None:
        source.stats.clear()
        if errors := damage_in(source, set()):
            raise SourceDamaged(merged(errors))

    def look() -> dict[Shard, Stat | None]:
        return dict(zip(shards, find_all(targets.values()), strict=True))

    def opened(shard: Shard) -> AbstractContextManager[Reader]:
        if shard in held:
            return nullcontext(held[shard])
        return source.shard_location(shard).open(None, Caching.BULK)

    def send(seen: dict[Shard, Stat | None]) -> list[CorruptCheckpointError]:
        """Our bytes are unchecked, so they never replace what another sync has brought since."""
        sent = {attempts.origin_of(shard.name) for shard in seen}
        sound.difference_update([known for known in sound if known[0] in sent])
        over = {shard: stat for shard, stat in seen.items() if stat or shard in held}
        with _Copy(folder, source.file, targets) as copy:
            sync.send_new([(source.shard_location(s), targets[s]) for s in seen if s not in over])
            sync.send_over([(partial(opened, s), s.size, targets[s], over[s]) for s in over])
            return damage_in(copy, sound)

    shards = sorted(source.file.shards(), key=lambda shard: shard.name)
    pool = folder.parent / manifest.POOL
    targets = {s: (pool if copies[s].pooled else folder) / copies[s].name for s in shards}
    absent = {s: stat for s, stat in look().items() if not stat or stat.size != s.size}
    if absent and is_published:
        check_source()
    try:
        errors = send(absent)
    except (FileNotFoundError, FileChangedError):
        check_source()
        raise
    for _ in range(_MENDS):
        if not errors:
            break
        # A file at the destination may serve other steps, so only a sound one may replace it.
        check_source()
        seen = look()
        bad = {error.uri for error in send({})}  # After the look, as another sync may mend them.
        errors = send({s: seen[s] for s in shards if str(targets[s]) in bad})
        if errors and not all(look().values()):
            reason = "A collector or another sync has deleted files of this copy; sync again"
            raise FileChangedError(errno.ESTALE, reason, str(folder))
    if errors:
        raise garbled(errors[0].uri)
    sound.update(ranges_in(pieces))


def find_all(locations: Iterable[Location]) -> list[Stat | None]:
    files = list(locations)
    workers = files[0].capabilities.concurrency if files else 1
    return run_parallel(lambda file: file.find(Caching.REFRESH), files, workers=workers)


def garbled(uri: object) -> OSError:
    reason = "This copy reads back wrong though its source is sound, and was not published"
    return OSError(errno.EIO, f"{reason}; check the store, and sync again", str(uri))


def pieces_in(source: NativeSource) -> list[Piece]:
    return [piece for own in source.pieces_of(range(len(source.specs))) for _, piece in own]


def ranges_in(pieces: list[Piece]) -> Iterator[Range]:
    return map(_range_of, _stored(pieces))


def _range_of(chunks: Chunks) -> Range:
    return attempts.origin_of(chunks.shard.name), chunks.offset, chunks.digests


def _stored(pieces: list[Piece]) -> Iterator[Chunks]:
    for piece in pieces:
        yield from (frame_of(piece, frame) for chain in piece.chains for frame in chain)
        for at in range(0, 0 if piece.chains else piece.size, piece.chunk_size):
            yield chunks_between(piece, at, min(at + piece.chunk_size, piece.size))


def sections_of(file: ManifestFile) -> list[memoryview]:
    """The verified bytes of a manifest: its preamble, its head and each part."""

    def read(caching: Caching) -> list[memoryview]:
        with file.location.open(file.stat, caching) as reader:
            data = read_exactly(reader, 0, file.stat.size)
        with parsing(file.location):
            listed = [manifest.decode_preamble(data, file.location), *file.head.parts]
            ends = accumulate((size for size, _ in listed), initial=manifest.PREAMBLE_SIZE)
            sections = [data[begin:end] for begin, end in pairwise([0, *ends])]
            for section, (_, expected) in zip(sections[1:], listed, strict=True):
                manifest.verify(section, expected)
        return sections

    try:
        return read_twice_if_damaged(read, Caching.REFRESH, file.confirm_unchanged)
    except FileNotFoundError:
        file.confirm_unchanged()
        raise


def standing_in(folder: Location) -> tuple[Stat | None, ManifestFile | None]:
    """What has the manifest's name in `folder`, and the manifest itself unless it is damaged."""
    location = folder / manifest.NAME
    if (seen := location.find(Caching.REFRESH)) is None:
        return None, None
    try:
        file = ManifestFile(location, seen, Caching.REFRESH)
        file.parts()
    except CorruptCheckpointError:
        return seen, None
    return seen, file


def publish(sync: Sync, folder: Location, sections: list[memoryview], seen: Stat | None) -> None:
    """Write a manifest in place of what was `seen`, unless that is the same one."""
    location = folder / manifest.NAME
    if seen and location.holds(sections):
        return
    try:
        location.write(sections, **location.if_still(seen))
    except (FileExistsError, FileChangedError):
        if not location.holds(sections):  # Another sync, or a repeated request, wrote the same.
            raise lost(folder, overwrite=True) from None
    sync.file_count += 1
    sync.bytes += sum(map(len, sections))


def sync_folder(sync: Sync, source: NativeSource, folder: Location) -> None:
    """Mirror one checkpoint. A step's pooled shards go into `folder`, so that it stands alone."""
    if (entry := folder.find(Caching.REFRESH)) and not entry.is_directory:
        raise folder.error(errno.ENOTDIR, "This is a file, and the checkpoint is a folder")
    spare_runs(folder)
    sections = sections_of(source.file)
    try:
        seen, old = standing_in(folder)
    except NewerFormatError:
        seen, old = (folder / manifest.NAME).find(Caching.REFRESH), None
    origin = attempts.origin_of(source.file.head.attempt)
    is_same = old is not None and attempts.origin_of(old.head.attempt) == origin
    if seen and not is_same:
        refuse_unsafe(folder, seen, overwrite=sync.overwrite)
    rename = _successor_of(old, folder, source) if seen else lambda name: name
    standing = [shard.name for shard in old.shards() if not shard.pooled] if old else []
    # These stay for as long as the old manifest does, on which ours is conditional.
    kept = {attempts.origin_of(name): name for name in standing}
    copies = {
        s: structs.replace(
            s, name=kept.get(attempts.origin_of(s.name), rename(s.name)), pooled=False
        )
        for s in source.file.shards()
    }
    attempt = old.head.attempt if old and is_same else rename(source.file.head.attempt)
    sound = set(ranges_in(pieces_in(source))) if is_same and not sync.recheck else set()
    copy_shards(sync, source, folder, copies, sound, is_published=is_same)
    publish(sync, folder, manifest.renamed(sections, attempt, copies), seen)
    delete_quietly(folder, sorted(set(standing) - {shard.name for shard in copies.values()}))


def _successor_of(
    old: ManifestFile | None, folder: Location, source: NativeSource
) -> Callable[[str], str]:
    """Gives names a generation past the standing one, as a save would.

    So no delete that is on its way can hit the copy, and `gc` can tell whether it may yet commit.
    A sync that resumes arrives at the same names.
    """
    ids = [old.head.attempt] if old else [attempts.attempt_of(n) for n, _ in folder.children()]
    standing = max((attempts.generation_of(id) or 1 for id in ids if id), default=1)
    return partial(
        attempts.in_generation,
        generation=max(standing + 1, attempts.generation_of(source.file.head.attempt) or 1),
        is_conditional=folder.capabilities.conditional_commit,
    )
