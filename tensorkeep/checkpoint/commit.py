"""Publishing a checkpoint: one conditional write of its manifest, after all of its shards."""

import errno
import os
from collections.abc import Callable, Sequence

from ..filesystem import FileChangedError, Stat, run_parallel
from ..filesystem.errors import unsupported
from ..filesystem.location import Location
from ..filesystem.store import Caching
from . import manifest
from .errors import CorruptCheckpointError, NewerFormatError
from .manifest_file import ManifestFile
from .pieces import digest
from .sending import begins_with
from .writing import delete_quietly


def base_tag(seen: Stat | None) -> str:
    """Names the manifest version that an attempt means to replace, and starts its shards' names.

    Once that version is gone the attempt can never commit, which proves its shards dead.
    """
    if seen is None or seen.version is None:
        return "00000000"
    return digest(repr(seen.version).encode()).hex()[:8]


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
        errno.EEXIST, "There is already a checkpoint here, and overwrite is False"
    )


def lost(location: Location, *, overwrite: bool) -> OSError:
    """The error for a save whose commit a rival forestalled."""
    if not overwrite:
        return exists(location)
    reason = "Another writer changed the checkpoint during this save, and won; save again"
    return FileChangedError(errno.ESTALE, reason, str(location))


class Attempt:
    """One try at saving to a directory. Making it looks at the directory and writes nothing."""

    def __init__(self, directory: Location, *, overwrite: bool) -> None:
        self.directory = directory
        self._overwrite = overwrite
        self._location = directory / manifest.NAME
        workers = 1 if directory.capabilities.local else 2
        self.seen, entry = run_parallel(_stat, [self._location, directory], workers=workers)
        if entry and not entry.is_directory and not self.seen:
            raise directory.error(
                errno.ENOTDIR if overwrite else errno.EEXIST,
                "This is a file, and a checkpoint is a folder; choose another name, or one that "
                "ends in .safetensors for a single file",
            )
        refuse_unsafe(directory, self.seen, overwrite=overwrite)
        self.id = f"{base_tag(self.seen)}-{os.urandom(10).hex()}"

    def commit(self, buffers: Sequence[memoryview], *, on_loss: Callable[[], object]) -> None:
        """Publish the manifest, then delete the shards that only the old one used.

        `on_loss` runs if it is certain that the manifest does not stand and never will. After any
        other failure it may yet land, so its shards have to stay.
        """
        try:
            replaced = self._replaced_shards()
        except BaseException:
            on_loss()
            raise
        try:
            self._location.write(buffers, **self._location.if_still(self.seen))
        except (FileExistsError, FileChangedError):
            # A client that resends can lose to itself. The preamble is unique to this attempt.
            if not begins_with(self._location, buffers[0]):
                on_loss()
                raise self._lost() from None
        delete_quietly(self.directory, replaced)

    def _replaced_shards(self) -> list[str]:
        if self.seen is None:
            return []
        try:
            shards = ManifestFile(self._location, self.seen, Caching.REFRESH).shards()
        except (CorruptCheckpointError, NewerFormatError):
            return []  # What cannot be read is not ours to delete.
        except FileChangedError:
            raise self._lost() from None
        return [shard.name for shard in shards if not shard.pooled]

    def _lost(self) -> OSError:
        return lost(self.directory, overwrite=self._overwrite)


def _stat(location: Location) -> Stat | None:
    return location.find(Caching.REFRESH)
