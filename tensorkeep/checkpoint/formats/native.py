"""Our own format: a folder with one manifest and some shards."""

import contextlib
from collections.abc import Sequence
from functools import partial
from itertools import repeat
from typing import Any

from ...filesystem.files import is_link
from ...filesystem.location import Location
from ...process.properties import cached_property
from ...runtime.table import Spec
from .. import manifest
from ..boxes import Box
from ..commit import Attempt
from ..errors import CorruptCheckpointError
from ..lookup import Lookup
from ..manifest_file import ManifestFile
from ..payloads import Payload
from ..pieces import Piece, Shard, digest
from ..progress import Meter
from ..reading import Found, PieceSource, Users
from ..sharding.shares import share_of
from ..sharding.team import ALONE, Team
from ..source import Contents, Fill, ReadOptions
from ..writing import ShardWriter, delete_quietly

# Up to this much memory is reserved on the word of a remote manifest, which spares a round trip.
# None of it is touched until bytes arrive.
_RESERVED_ON_TRUST = 1 << 30


class Destination:
    """Where one save goes: a folder of its own, unless a subclass says otherwise."""

    def __init__(self, directory: Location, *, overwrite: bool) -> None:
        self.directory = directory
        self.is_shared = False
        """Whether other ranks write here too."""
        self._overwrite = overwrite
        self._shards: ShardWriter | None = None

    def begin(self) -> tuple[str, Any]:
        """On the leader: start an attempt. Returns its id, and plain data for every rank."""
        self._attempt = Attempt(self.directory, overwrite=self._overwrite)
        return self._attempt.id, None

    def store(
        self, stem: str, ticket: Any, payloads: Sequence[Payload], meter: Meter | None
    ) -> list[Piece]:
        """On every rank: a durable piece for each payload, in shards named after `stem`."""
        self._shards = ShardWriter(self.directory, stem)
        return self._shards.write(payloads, meter)

    def commit(self, encoded: Sequence[memoryview]) -> None:
        """On the leader, once all ranks have stored their pieces."""
        self._attempt.commit(encoded, on_loss=self.abandon)

    def abandon(self) -> None:
        """On the leader, after `begin`, once it is certain that nothing will be committed."""
        if self.is_shared:
            with contextlib.suppress(OSError):  # Left for `tensorkeep gc`.
                names = [name for name, _ in self.directory.files(self._attempt.id)]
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

    def begin() -> tuple[str, Any]:
        nonlocal is_ours_to_abandon
        begun = destination.begin()
        is_ours_to_abandon = True
        return begun

    def commit(parts: list[bytes]) -> None:
        nonlocal is_ours_to_abandon
        encoded = share.manifest(attempt, parts)
        is_ours_to_abandon = False
        destination.commit(encoded)

    try:
        share = share_of(contents, team, begin)
        attempt, ticket = share.begun
        stem = f"{attempt}-{team.rank}" if team.rank else attempt
        store = partial(destination.store, stem, ticket, share.payloads, meter)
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
        self._lookup = Lookup(file)
        specs = [Spec(layout.dtype, layout.shape, layout.kind) for layout in file.head.layouts]
        self.specs = list(map(specs.__getitem__, self._lookup.layout_numbers.tolist()))

    def shard_location(self, shard: Shard) -> Location:
        return (self._pool if shard.pooled else self.location) / shard.name

    def confirm_unchanged(self) -> None:
        self.file.confirm_unchanged()

    def find(self, fills: Sequence[Fill]) -> list[Found]:
        found: list[Found] = []
        boxes = {at: fill.box for at, fill in enumerate(fills) if fill.start is not None}
        for positions, box, part, rows in self._lookup.find([f.tensor for f in fills], boxes):
            found += zip(map(fills.__getitem__, positions.tolist()), part.pieces(rows), repeat(box))
        return found

    def pieces_of(self, tensors: Sequence[int]) -> list[list[tuple[Box | None, Piece]]]:
        """For each tensor, its pieces, each with its box unless it is the whole."""
        pieces: list[list[tuple[Box | None, Piece]]] = [[] for _ in tensors]
        for positions, box, part, rows in self._lookup.find(tensors):
            for position, piece in zip(positions.tolist(), part.pieces(rows), strict=True):
                pieces[position].append((box, piece))
        return pieces

    def check(self, tensors: Sequence[int]) -> None:
        found = self._lookup.find(tensors)
        shards = {
            part.shards[n] for *_, part, rows in found for n in set(part.shard[rows].tolist())
        }
        size = sum(sum(part.size[rows].tolist()) for *_, part, rows in found)
        if size > sum({(shard.name, shard.pooled): shard.size for shard in shards}.values()):
            raise CorruptCheckpointError(self.file.location, "its tensors exceed their shards")
        if size > _RESERVED_ON_TRUST or self.location.capabilities.local:
            pieces = (piece for *_, part, rows in found for piece in part.pieces(rows))
            self.look_at(shards, Users(pieces), ReadOptions())

    def fingerprint(self, tensor: int) -> bytes:
        return self.fingerprints([tensor])[0]

    def fingerprints(self, tensors: Sequence[int]) -> list[bytes]:
        return [
            digest(pieces[0][1].digests)
            if len(pieces) == 1
            else digest(b"".join(repr(box).encode() + piece.digests for box, piece in pieces))
            for pieces in self.pieces_of(tensors)
        ]

    @cached_property
    def _pool(self) -> Location:
        step = self.location
        if is_link(step) and (step / ".." / manifest.POOL).find():  # Beside the link's target.
            return step / ".." / manifest.POOL
        return step.parent / manifest.POOL

    def _damage(self, shard: Shard, problem: str, tensors: Sequence[int]) -> CorruptCheckpointError:
        if shard.pooled and not any(self._pool.entries(recursive=False)):
            problem += (
                f" with all of {manifest.POOL}, so this incremental step may have been taken out "
                "of its run, which can be copied only as a whole"
            )
        return super()._damage(shard, problem, tensors)
