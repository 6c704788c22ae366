"""Publishing a checkpoint: one conditional write of its manifest, after all of its shards."""

import contextlib
import errno
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from ...filesystem import FileChangedError, Stat, run_parallel
from ...filesystem.errors import unsupported
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ..format import attempts, manifest
from ..format.errors import CorruptCheckpointError, NewerFormatError
from ..format.pieces import Piece, Shard
from ..load.manifest_file import ManifestFile
from ..load.versions import find_surely
from .payloads import Payload, WriteOptions
from .sending import begins_with
from .shards import ShardWriter, delete_quietly


def refuse_unsafe(location: Location, seen: Stat | None, *, overwrite: bool) -> None:
    """Raise unless a save to `location`, where `seen` stands, is allowed and all or nothing."""
    if seen and not overwrite:
        raise exists(location)
    location.check_conditions(not overwrite)
    if seen and not location.capabilities.atomic_commit:
        raise unsupported(
            "This store cannot replace a file atomically, so overwriting could lose the "
            "checkpoint; save to a new URI",
            location.uri,
        )


def exists(location: Location) -> OSError:
    return location.error(
        errno.EEXIST, "There is already a checkpoint here; overwrite=True (--overwrite) replaces it"
    )


def lost(location: Location, *, overwrite: bool) -> OSError:
    """The error for a save whose commit a rival forestalled."""
    if not overwrite:
        return exists(location)
    reason = "Another writer changed the checkpoint during this save, and won; save again"
    return FileChangedError(errno.ESTALE, reason, str(location))


class _PartShards(msgspec.Struct):
    shards: list[Shard]


def shards_of(encoded: Sequence[memoryview]) -> list[Shard]:
    """The shards of a manifest that this save has encoded, and which needs no checking."""
    _, _, *parts = encoded
    return [
        shard for part in parts for shard in msgspec.msgpack.decode(part, type=_PartShards).shards
    ]


class Attempt:
    """One try at saving to a directory. Making it looks at the directory and writes nothing."""

    def __init__(self, directory: Location, options: WriteOptions) -> None:
        self.directory = directory
        self._overwrite = overwrite = options.overwrite
        self._guard = options.guard
        self._location = directory / manifest.NAME
        self.seen, entry = self._look()
        if entry and not entry.is_directory and not self.seen:
            raise directory.error(
                errno.ENOTDIR if overwrite else errno.EEXIST,
                "This is a file, and a checkpoint is a folder; choose another name, or one that "
                "ends in .safetensors for a single file",
            )
        refuse_unsafe(directory, self.seen, overwrite=overwrite)
        self._conditions = self._location.if_still(self.seen, may_be_link=entry is not None)
        generation, self._superseded = self._read_replaced(self.seen) if self.seen else (0, [])
        is_conditional = any(value is not None for value in self._conditions.values())
        self.id = attempts.new_id(generation + 1, is_conditional=is_conditional)

    def commit(self, buffers: Sequence[memoryview], *, on_loss: Callable[[], object]) -> None:
        """Publish the manifest, then delete the shards that only the old one used.

        `on_loss` runs if it is certain that the manifest does not stand and never will. After any
        other failure it may yet land, so its shards have to stay.
        """
        if self._has_lost_shards(buffers):
            on_loss()
            reason = "The files of this save were deleted before it could commit; save again"
            raise FileChangedError(errno.ESTALE, reason, str(self.directory))
        try:
            self._location.write(buffers, **self._conditions)
        except (FileExistsError, FileChangedError):
            # A client that resends can lose to itself. The preamble is unique to this attempt.
            if not begins_with(self._location, buffers[0]):
                on_loss()
                raise self._lost() from None
        delete_quietly(self.directory, self._superseded)

    def _has_lost_shards(self, buffers: Sequence[memoryview]) -> bool:
        """A rival's commit lets `gc` take them, and `cp -a` or `rm` can then undo that commit.

        Our condition would hold again. Only a disk is asked, where the answer is nearly free.
        """
        limits = self.directory.capabilities
        if not (limits.local and limits.real_directories):
            return False
        return not all(find_surely(self.directory / shard.name) for shard in shards_of(buffers))

    def _look(self) -> tuple[Stat | None, Stat | None]:
        """What stands under the manifest's name and the directory's. A run's names are refused."""
        directory, limits = self.directory, self.directory.capabilities
        if limits.local and limits.real_directories:
            entry = directory.find(Caching.REFRESH)
            self._guard(directory, may_be_root=entry is not None)
            return entry and self._location.find(Caching.REFRESH), entry
        looks: list[Callable[[], Stat | None]] = [
            partial(self._location.find, Caching.REFRESH),
            partial(directory.find, Caching.REFRESH),
            partial(self._guard, directory),
        ]
        workers = 1 if limits.local else len(looks)
        seen, entry, _ = run_parallel(lambda look: look(), looks, workers=workers)
        return seen, entry

    def _read_replaced(self, seen: Stat) -> tuple[int, list[str]]:
        """The standing manifest's generation, and the shards that replacing it makes useless."""
        try:
            file = ManifestFile(self._location, seen, Caching.REFRESH)
            shards = [shard.name for shard in file.shards() if not shard.pooled]
        except (CorruptCheckpointError, NewerFormatError):
            return _highest_generation(self._listed_shards()), []  # Not ours to delete, if unread.
        except FileChangedError:
            raise self._lost() from None
        if generation := attempts.generation_of(file.head.attempt):
            return generation, shards
        # Whatever lies here before a conditional commit has lost once that succeeds. A shard whose
        # name has no generation could not be proved dead later, so it goes with the old ones.
        listed = self._listed_shards()
        if self.directory.capabilities.conditional_commit:
            shards += [name for name, id in listed.items() if not attempts.generation_of(id)]
        return _highest_generation(listed), sorted(set(shards))

    def _listed_shards(self) -> dict[str, str]:
        """The plain saves' shards in the directory, each with its attempt."""
        with contextlib.suppress(PermissionError):  # A role that may not list can still save.
            return {n: id for n, _ in self.directory.children() if (id := attempts.attempt_of(n))}
        return {}

    def _lost(self) -> OSError:
        return lost(self.directory, overwrite=self._overwrite)


def _highest_generation(shards: dict[str, str]) -> int:
    """A manifest whose id has no generation counts as the first, unless the shards say more."""
    return max((attempts.generation_of(id) or 1 for id in shards.values()), default=1)


class Destination:
    """Where one save goes: a folder of its own, unless a subclass says otherwise."""

    def __init__(self, directory: Location, options: WriteOptions) -> None:
        self.directory = directory
        self.is_shared = False
        """Whether other ranks write here too."""
        self.options = options
        self._shards: ShardWriter | None = None

    def begin(self) -> tuple[str, Any]:
        """On the leader: start an attempt. Returns its id, and plain data for every rank."""
        self._attempt = Attempt(self.directory, self.options)
        return self._attempt.id, None

    def store(self, stem: str, ticket: Any, payloads: Sequence[Payload]) -> list[Piece]:
        """On every rank: a durable piece for each payload, in shards named after `stem`."""
        self._shards = ShardWriter(self.directory, stem)
        return self._shards.write(payloads, self.options)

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
