"""Our own format: a folder with one manifest and some shards."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import repeat
from typing import Any

import numpy as np

from ...filesystem.location import Location
from ...runtime.dtypes import Array
from ...runtime.table import Spec
from .. import manifest
from ..boxes import Box
from ..commit import Attempt
from ..manifest import Part, Tiling
from ..manifest_file import ManifestFile
from ..payloads import Payload
from ..pieces import Piece, Shard, digest
from ..progress import Meter
from ..reading import Found, PieceSource
from ..sharding.shares import share_of
from ..sharding.team import ALONE, Team
from ..source import Contents, Fill, ReadOptions
from ..writing import ShardWriter, delete_quietly


class Destination:
    """Where one save goes: a folder of its own, unless a subclass says otherwise."""

    attempt: Attempt

    def __init__(self, directory: Location, *, overwrite: bool) -> None:
        self.directory = directory
        self.is_shared = False
        """Whether other ranks write here too."""
        self._overwrite = overwrite
        self._shards: ShardWriter | None = None

    def begin(self) -> Any:
        """On the leader: start the attempt. Returns a ticket of plain data for every rank."""
        self.attempt = Attempt(self.directory, overwrite=self._overwrite)
        return self.attempt.id

    def store(
        self, ticket: Any, rank: int, payloads: Sequence[Payload], meter: Meter | None
    ) -> list[Piece]:
        """On every rank: a durable piece for each payload, in any order."""
        self._shards = ShardWriter(self.directory, f"{ticket}-{rank}" if rank else ticket)
        return self._shards.write(payloads, meter)

    def commit(self, encoded: Sequence[memoryview]) -> None:
        """On the leader, once all ranks have stored their pieces."""
        self.attempt.commit(encoded, on_loss=self.abandon)

    def abandon(self) -> None:
        """On the leader, after `begin`, once it is certain that nothing will be committed."""
        if self.is_shared:
            with contextlib.suppress(OSError):  # Left for `tensorkeep gc`.
                names = [name for name, _ in self.directory.files(self.attempt.id)]
                delete_quietly(self.directory, names)
        elif self._shards:
            self._shards.discard()


def write(directory: Location, contents: Contents, *, overwrite: bool, meter: Meter | None) -> None:
    write_to(Destination(directory, overwrite=overwrite), contents, meter=meter)


def write_to(
    destination: Destination, contents: Contents, *, meter: Meter | None = None, team: Team = ALONE
) -> None:
    """The one way that a checkpoint is written. If it fails, `team` is disbanded."""
    destination.is_shared = team.size > 1
    is_ours_to_abandon = False

    def begin() -> Any:
        nonlocal is_ours_to_abandon
        ticket = destination.begin()
        is_ours_to_abandon = True
        return ticket

    def commit(parts: list[bytes]) -> None:
        nonlocal is_ours_to_abandon
        encoded = share.manifest(destination.attempt.id, parts)
        is_ours_to_abandon = False
        destination.commit(encoded)

    try:
        share = share_of(contents, team, begin)
        store = partial(destination.store, share.ticket, team.rank, share.payloads, meter)
        team.decide(share.part(team.guard(store)), commit)
    except BaseException as error:
        team.disband(error)
        if is_ours_to_abandon:
            destination.abandon()
        raise


class NativeSource(PieceSource):
    format = "tensorkeep"
    checksummed = True

    def __init__(self, directory: Location, file: ManifestFile) -> None:
        super().__init__()
        self.location, self.file = directory, file
        self.tree, self.metadata = file.head.tree, file.head.metadata
        self._layout_numbers = np.frombuffer(file.head.tensors, "<u4")
        specs = [Spec(layout.dtype, layout.shape, layout.kind) for layout in file.head.layouts]
        self.specs = list(map(specs.__getitem__, self._layout_numbers.tolist()))
        self._tilings: dict[int, Tiling] = {}

    def shard_location(self, shard: Shard) -> Location:
        return (self._pool if shard.pooled else self.location) / shard.name

    def confirm_unchanged(self) -> None:
        self.file.confirm_unchanged()

    def find(self, fills: Sequence[Fill]) -> list[Found]:
        found: list[Found] = []
        boxes = [None if fill.start is None else fill.box for fill in fills]
        for positions, box, part, rows in self._rows([fill.tensor for fill in fills], boxes):
            found += zip(map(fills.__getitem__, positions), part.pieces(rows), repeat(box))
        return found

    def pieces_of(self, tensors: Sequence[int]) -> list[list[tuple[Box | None, Piece]]]:
        """For each tensor, its pieces, each with its box unless it is the whole."""
        pieces: list[list[tuple[Box | None, Piece]]] = [[] for _ in tensors]
        for positions, box, part, rows in self._rows(tensors, [None] * len(tensors)):
            for position, piece in zip(positions, part.pieces(rows), strict=True):
                pieces[position].append((box, piece))
        return pieces

    def check(self, tensors: Sequence[int]) -> None:
        users: dict[Shard, list[int]] = {}
        size = 0
        for _, _, part, rows in self._rows(tensors, [None] * len(tensors)):
            size += sum(part.size[rows].tolist())
            numbers, owners = part.shard[rows], part.tensor[rows]
            for number in set(numbers.tolist()):
                users.setdefault(part.shards[number], []).extend(owners[numbers == number].tolist())
        if size > sum({(shard.name, shard.pooled): shard.size for shard in users}.values()):
            raise self.file.damage(ValueError("its tensors are larger than their shards"))
        self.look_at(users, ReadOptions())

    def fingerprint(self, tensor: int) -> bytes:
        [pieces] = self.pieces_of([tensor])
        if len(pieces) == 1:
            return digest(pieces[0][1].digests)
        return digest(b"".join(repr(box).encode() + piece.digests for box, piece in pieces))

    @cached_property
    def _pool(self) -> Location:
        return self.location.parent / manifest.POOL

    def _rows(
        self, tensors: Sequence[int], boxes: Sequence[Box | None]
    ) -> Iterator[tuple[list[int], Box | None, Part, Array]]:
        """Find the pieces that hold these boxes, for all tensors of one layout at once.

        Yields positions in `tensors`, the box that their pieces hold, and the pieces' rows.
        """
        indices = np.array(tensors, np.int64)
        groups: dict[tuple[int, Box | None], list[int]] = {}
        for position, key in enumerate(
            zip(self._layout_numbers[indices].tolist(), boxes, strict=True)
        ):
            groups.setdefault(key, []).append(position)
        try:
            wanted = [
                (positions, tiling, piece)
                for (layout, box), positions in groups.items()
                for tiling in [self._tiling(layout)]
                for piece in tiling.touching(box)
            ]
            parts = self.file.parts(int(tiling.parts[piece]) for _, tiling, piece in wanted)
            for positions, tiling, piece in wanted:
                part = parts[tiling.parts[piece]]
                rows = part.rows(indices[positions], tiling.ordinal(piece))
                tiling.check(piece, part.size[rows], part.chunk_size[rows])
                yield positions, None if tiling.is_whole else tiling.box(piece), part, rows
        except ValueError as error:
            raise self.file.damage(error) from None

    def _tiling(self, layout: int) -> Tiling:
        if layout not in self._tilings:
            head = self.file.head
            self._tilings[layout] = Tiling(head.layouts[layout], len(head.parts))
        return self._tilings[layout]
