"""What is to be deleted, and deleting as much of it as the store allows."""

import contextlib
from collections.abc import Iterator

from msgspec import Struct, field

from ...filesystem import Upload, run_parallel
from ...filesystem.counters import counters_for
from ...filesystem.location import Location
from ...filesystem.uri import as_prefix
from .. import manifest

UPLOADS = "unfinished uploads"
"""Stands among the failures for those that could not be listed, which therefore have no names."""


class Garbage(Struct):
    """What can be deleted below one folder. Names are relative to it."""

    files: dict[str, int] = field(default_factory=dict)
    """Each with its size, where a listing gave it."""
    uploads: list[Upload] = field(default_factory=list)
    spared: dict[str, str] = field(default_factory=dict)
    """What no checkpoint uses, but has to stay, and why."""
    failed: dict[str, str] = field(default_factory=dict)
    """What the store would not list or delete, and why."""

    def add(self, other: "Garbage", folder: str = "") -> None:
        """Take in the garbage of `folder`."""
        prefix = f"{folder}/" if folder else ""
        self.files |= {prefix + name: size for name, size in other.files.items()}
        self.uploads = list(dict.fromkeys(self.uploads + other.uploads))
        self.spared |= {prefix + name: why for name, why in other.spared.items()}
        self.failed |= {n if n == UPLOADS else prefix + n: why for n, why in other.failed.items()}

    @contextlib.contextmanager
    def noting(self, name: str, verb: str) -> Iterator[None]:
        """Note a refusal and carry on. An outage is raised, since every request would wait."""
        try:
            yield
        except (TimeoutError, ConnectionError):
            raise
        except OSError as error:
            self.failed[name] = f"cannot be {verb}: {error.strerror or error}"

    def uploads_in(self, folder: Location) -> list[Upload]:
        """Listing uploads takes a permission of its own, which many roles lack."""
        with self.noting(UPLOADS, "listed"):
            return list(folder.uploads())
        return []

    def delete_manifests(self, root: Location) -> set[str]:
        """Returns the folders where a request to delete one was given up, and may yet arrive."""
        manifests = {name for name in self.files if name.endswith(manifest.NAME)}
        counters = counters_for(root.store.scheme)
        retries = counters.snapshot()["retries"]
        self._delete_each(root, manifests)
        if counters.snapshot()["retries"] == retries:
            manifests &= self.failed.keys()
        return {name.rpartition("/")[0] for name in manifests}

    def delete(self, root: Location) -> None:
        """Delete all but the manifests. What stays moves from `files` and `uploads` to `failed`."""
        shards = {name for name in self.files if not name.endswith(manifest.NAME)}
        bulk = Garbage()
        with bulk.noting("", "deleted"):
            root.delete_files(sorted(shards))
        if bulk.failed:  # It does not say which file was refused, nor whether it tried the rest.
            self._delete_each(root, shards)

        def abort(upload: Upload) -> bool:
            with self.noting(upload.path.removeprefix(as_prefix(root.path)), "aborted"):
                root.abort_upload(upload)
                return True
            return False

        aborted = run_parallel(abort, self.uploads, workers=root.capabilities.concurrency)
        self.uploads = [upload for upload, done in zip(self.uploads, aborted, strict=True) if done]

    def _delete_each(self, root: Location, names: set[str]) -> None:
        def delete(name: str) -> None:
            with self.noting(name, "deleted"):
                root.delete_files([name])

        run_parallel(delete, sorted(names), workers=root.capabilities.concurrency)
        for name in names & self.failed.keys():
            del self.files[name]
