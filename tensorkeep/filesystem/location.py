"""A URI bound to its store, and its open files. All code above the plugins uses these."""

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self, TypedDict

from ..cache.file import CachedFile
from . import discards
from . import uri as uris
from .config import scope_for
from .defaults import abort_quietly
from .errors import FileChangedError, PluginError, name_uri, redact, unsupported
from .layers.offline import not_writable
from .layers.retrying import holds
from .ops import Capabilities, Stat, Upload, Version
from .parallel import check_cancelled, run_parallel
from .store import Caching, Store, store_for

DIRECTORY = Stat(is_directory=True)
_COLLAPSED_URI = re.compile(r"(\w\w+):/(?!/)")


def locate(uri: uris.URI) -> "Location":
    """Find the store and the path of `uri`. Relative paths are fixed here, once."""
    scheme, text = uris.parse(uri)
    if match := _COLLAPSED_URI.match(text):
        raise ValueError(
            f"{redact(text)!r} looks like a {match[1]}:// URI that lost a slash, as happens in a "
            "pathlib.Path. Pass it as a str, or start with './' if it is a local path."
        )
    store = store_for(scheme, text)
    return Location(store, store.ops.translate_name(store.handle, text), text)


class Conditions(TypedDict, total=False):
    """What a write may insist on. Failing, they raise `FileExistsError` and `FileChangedError`."""

    if_absent: bool
    if_version: Version | None


class Location:
    """One path in one store. Its errors name the URI, and `str()` of it holds no secret."""

    __slots__ = ("_store", "path", "uri")

    def __init__(self, store: Store, path: str, uri: str) -> None:
        self._store = store
        self.path = path
        self.uri = uri

    def __str__(self) -> str:
        return redact(self.uri)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __truediv__(self, name: str) -> "Location":
        """The location of `name`, taken literally, below this one."""
        path, uri = uris.as_prefix(self.path), uris.as_prefix(self.uri)
        return Location(self.store, path + name, uri + name)

    @property
    def store(self) -> Store:
        if self._store.inherited:
            # A URI that was derived from another may be spelt so that it misses their prefix.
            scheme, scope = self._store.scheme, self._store.settings.scope
            self._store = store_for(scheme, max(scope_for(scheme, self.uri), scope, key=len))
        return self._store

    @property
    def capabilities(self) -> Capabilities:
        return self.store.capabilities

    @property
    def name(self) -> str:
        return uris.split(self.path)[1]

    @property
    def parent(self) -> "Location":
        path, name = uris.split(self.path)
        uri, typed_name = uris.split(self.uri)
        if typed_name != name:  # Typed as ".", ".." or "~".
            uri = f"{self.store.scheme}://{path}"
        return Location(self.store, path, uri or ".")

    def call(self, op: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Run an op, making any error that it raises name this URI."""
        try:
            return op(*args, **options)
        except OSError as error:
            self._explain(error)
            raise

    def _explain(self, error: OSError) -> None:
        """Make `error` name this URI. A stale handle means that another host changed the file."""
        name_uri(error, self.path, self.uri)
        if error.errno == errno.ESTALE and not isinstance(error, FileChangedError):
            reason = "Another host replaced or deleted it meanwhile; try again"
            raise FileChangedError(errno.ESTALE, reason, str(self)) from error

    def error(self, code: int, reason: str | None = None) -> OSError:
        """Python's own error for `code`, about this URI."""
        return OSError(code, reason or os.strerror(code), str(self))

    def stat_entry(self, caching: Caching = Caching.BLOCKS) -> Stat:
        """What the plugin says, in one request: a flat store does not find directories."""
        store = self.store
        stat = self.call(store.tables[caching].stat, store.handle, self.path)
        if not isinstance(stat, Stat):
            raise self.broken("stat must return a Stat or raise FileNotFoundError", stat)
        return stat

    def stat(self, caching: Caching = Caching.BLOCKS) -> Stat:
        """The file here, or else the directory, inferred if need be."""
        try:
            return self.stat_entry(caching)
        except FileNotFoundError:
            if self.capabilities.real_directories or not any(self.entries(recursive=False)):
                raise
        return DIRECTORY

    def find(self, caching: Caching = Caching.BLOCKS) -> Stat | None:
        """Like `stat_entry`, but None when the store says that nothing is here."""
        try:
            return self.stat_entry(caching)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def entries(self, prefix: str = "", *, recursive: bool) -> Iterator[tuple[str, Stat]]:
        """The plugin's listing as it comes, markers included, with names relative to here."""
        store, base = self.store, uris.as_prefix(self.path)
        listing = store.ops.list(store.handle, base + prefix, recursive=recursive)
        for entry in self._iterate(listing):
            match entry:
                case str(path), Stat() as stat:
                    if path.startswith(base + prefix):
                        yield path[len(base) :], stat
                case _:
                    raise self.broken("list must give (path, Stat) pairs", entry)

    def children(self, prefix: str = "") -> Iterator[tuple[str, Stat]]:
        """The files and directories directly inside whose names start with `prefix`."""
        directories = {""}
        for path, stat in self.entries(prefix, recursive=False):
            name, slash, _ = path.partition("/")
            if name and not slash and not stat.is_directory:
                yield name, stat
            elif name not in directories:
                directories.add(name)
                yield name, stat if stat.is_directory and path.rstrip("/") == name else DIRECTORY

    def files(self, prefix: str = "") -> Iterator[tuple[str, Stat]]:
        """The files at any depth whose relative paths start with `prefix`."""
        for path, stat in self.entries(prefix, recursive=True):
            if path and not path.endswith("/") and not stat.is_directory:
                yield path, stat

    def open(
        self, stat: Stat | None, caching: Caching = Caching.BLOCKS, *, streams: bool = False
    ) -> "Reader":
        """Open the version that `stat` describes, where the store can pin one.

        A pipe or a device could keep the caller waiting for ever, and is refused unless `streams`.
        """
        if stat is None and self._is_on_disk:
            stat = self.stat_entry(caching)
        if stat and stat.is_directory:
            raise self.error(errno.EISDIR)
        if stat and not streams:
            self.refuse_special(stat)
        pinned = stat.version if stat and self.capabilities.versioned_reads else None
        return Reader(self, pinned, caching)

    def is_special(self, stat: Stat) -> bool:
        """Whether `stat` is of a pipe, a socket or a device. On a disk, all else has a version."""
        return stat.version is None and not stat.is_directory and self._is_on_disk

    @property
    def _is_on_disk(self) -> bool:
        limits = self.capabilities
        return limits.local and limits.versioned_reads and limits.real_directories

    def refuse_special(self, stat: Stat) -> None:
        """Raise if `stat` is of a pipe, a socket or a device."""
        if not self.is_special(stat):
            return
        # A listing gives no version for a broken link either, or for a file that has just gone.
        if not self.is_special(self.stat_entry(Caching.REFRESH)):
            raise FileChangedError(errno.ESTALE, "The file changed; open it again", str(self))
        raise self.error(errno.EINVAL, "This is a pipe, a socket or a device, not a regular file")

    def refuse_broken_link(self) -> None:
        """Raise if one is here. `find` sees nothing there, and yet the name is taken."""
        if not self._is_on_disk:
            return
        try:
            self.stat_entry(Caching.REFRESH)
        except (FileNotFoundError, NotADirectoryError) as error:
            if error.filename2 is not None:
                reason = f"This is a broken symbolic link to {error.filename2!r}; remove it first"
                raise self.error(errno.EINVAL, reason) from None

    def create(self, *, if_absent: bool = False, if_version: Version | None = None) -> "Writer":
        """Begin a new content, which stays invisible until it is committed."""
        self.check_conditions(if_absent or if_version is not None)
        store = self.store
        new = store.ops.new_writable_file
        file = self.call(new, store.handle, self.path, if_absent=if_absent, if_version=if_version)
        return Writer(self, file)

    def open_for_append(self) -> "Writer":
        return Writer(self, self.run("new_appendable_file"))

    def write(
        self,
        buffers: Sequence[memoryview],
        *,
        if_absent: bool = False,
        if_version: Version | None = None,
    ) -> None:
        """Write and commit a whole file, retrying under the same condition."""
        self.check_conditions(if_absent or if_version is not None)
        self.run("write_file", buffers, if_absent=if_absent, if_version=if_version)

    def holds(self, buffers: Sequence[memoryview], *, whole: bool = True) -> bool:
        """Whether a write of `buffers` has landed here, asking past every cache.

        Without `whole`, it is enough that the file begins with them.
        """
        store = self.store
        ops = store.tables[Caching.REFRESH]
        try:
            return bool(self.call(holds, ops, store.handle, self.path, buffers, whole=whole))
        except FileChangedError:
            return False

    def if_still(self, seen: Stat | None, *, may_be_link: bool = True) -> Conditions:
        """Keywords for `write` or `create`: commit only if what `find` saw here still stands.

        A store without conditions takes one writer at a time, so it is asked for none. A pipe, a
        device or a broken link is refused, as it has no version to insist on. Checking for a link
        only improves the error, since a link fails the condition too.
        """
        if seen is not None:
            self.refuse_special(seen)
        elif may_be_link:
            self.refuse_broken_link()
        if not self.capabilities.conditional_commit:
            return {}
        return {"if_absent": True} if seen is None else {"if_version": seen.version}

    def check_online(self) -> None:
        """Refuse a write up front, before one of its reads fails for not being cached."""
        if self.store.is_offline:
            raise not_writable(str(self))

    def check_conditions(self, wanted: bool) -> None:
        self.check_online()
        if wanted and not self.capabilities.conditional_commit:
            raise unsupported(
                "This store cannot commit conditionally, so it cannot promise not to overwrite; "
                "allow overwriting (--overwrite, or cp without --no-clobber), and keep to one "
                "writer",
                self.uri,
            )

    def delete(self) -> None:
        self.run("delete")

    def delete_files(self, names: Iterable[str]) -> None:
        """Delete these files below here, in bulk. Missing ones are skipped."""
        store, base = self.store, uris.as_prefix(self.path)
        if paths := [base + name for name in names]:
            self.call(store.ops.delete_many, store.handle, paths)

    def uploads(self) -> Iterator[Upload]:
        """The unfinished uploads below here."""
        store = self.store
        return self._iterate(store.ops.list_uploads(store.handle, uris.as_prefix(self.path)))

    def abort_upload(self, upload: Upload) -> None:
        store = self.store
        self.call(store.ops.abort_upload, store.handle, upload)

    def run(self, slot: str, *args: Any, **options: Any) -> Any:
        """Run the op named `slot` on this path."""
        store = self.store
        return self.call(getattr(store.ops, slot), store.handle, self.path, *args, **options)

    def broken(self, rule: str, result: object) -> PluginError:
        """The error for a plugin whose `result` for this URI goes against `rule`."""
        shown = redact(repr(result))[:60]
        return PluginError(f"The {self.store.scheme}:// plugin's {rule}; got {shown} for {self}.")

    def _iterate(self, listing: Iterable[Any]) -> Iterator[Any]:
        try:
            yield from listing
        except OSError as error:
            self._explain(error)
            raise


# A forked child never frees these, since their finalizers could disturb the parent's open files.
_inherited_files: list[Any] = []


class Reader:
    """Positional reads of one version of a file. Thread-safe, and usable after a fork."""

    closed = True

    def __init__(self, location: Location, version: Version | None, caching: Caching) -> None:
        self.location = location
        self._version = version
        self._caching = caching
        self._open()
        self.closed = False

    def _open(self) -> None:
        location, store = self.location, self.location.store
        ops = store.tables[self._caching]
        new = ops.new_random_access_file
        self._file = location.call(new, store.handle, location.path, version=self._version)
        self._ops = ops.random_access_file
        self._store = store

    def read(self, offset: int, out: memoryview) -> int:
        """Fill `out` from `offset`, and return the count: short only at the end of the file."""
        # `Location.call` is inlined here, since one more call would double a cached read's cost.
        if self.closed or self._store.inherited:
            self._reopen_after_fork()
        size = len(out)
        try:
            filled = self._ops.read(self._file, offset, out) if size else 0
        except OSError as error:
            name_uri(error, self.location.path, self.location.uri)
            raise
        if isinstance(filled, int) and 0 <= filled <= size:
            return filled
        raise self._miscount("read", filled, size)

    def read_many(self, offset: int, buffers: Sequence[memoryview]) -> int:
        """Like `read`, of one range into many buffers."""
        if self.closed or self._store.inherited:
            self._reopen_after_fork()
        size = sum(map(len, buffers))
        filled = self.location.call(self._ops.read_many, self._file, offset, buffers) if size else 0
        if isinstance(filled, int) and 0 <= filled <= size:
            return filled
        raise self._miscount("read_many", filled, size)

    def read_parallel(self, offset: int, out: memoryview) -> int:
        """Like `read`, split into requests of the size that the store likes."""
        if self.closed or self._store.inherited:
            self._reopen_after_fork()
        read = self.read
        if isinstance(self._file, CachedFile):
            if not self._file.bypasses(len(out)):
                return read(offset, out)  # The cache fetches its blocks side by side.
            # Go around the cache, or the parts of this one read would evict all that it holds.
            read = partial(self.location.call, self._file.source.read)
        limits = self._store.capabilities
        step = limits.request_size
        counts = run_parallel(
            lambda at: read(offset + at, out[at : at + step]),
            range(0, len(out), step),
            workers=limits.concurrency,
        )
        short = (index * step + count for index, count in enumerate(counts) if count < step)
        return next(short, len(out))

    def _reopen_after_fork(self) -> None:
        if self.closed:
            raise ValueError(f"{self.location} is closed")
        _inherited_files.append(self._file)
        self._open()

    def _miscount(self, slot: str, filled: object, size: int) -> PluginError:
        rule = f"{slot} must return the number of bytes filled, 0 to {size}"
        return self.location.broken(rule, filled)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            if self._store.inherited:
                _inherited_files.append(self._file)
            else:
                self.location.call(self._ops.close, self._file)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


class Writer:
    """A file being written. `with` commits it; an exception or a failed call aborts it."""

    def __init__(self, location: Location, file: Any) -> None:
        self.location = location
        self.closed = False
        self._store = location.store
        self._ops = self._store.ops.writable_file
        self._file = file
        self._owner = os.getpid()
        self._unclosed = f"{location} was never closed, so its unpublished bytes were discarded"
        self._notice = discards.expect(self._unclosed)

    def append(self, data: memoryview) -> None:
        self._call(self._ops.append, data)

    def append_many(self, buffers: Sequence[memoryview]) -> None:
        self._call(self._ops.append_many, buffers)

    def flush(self) -> None:
        self._call(self._ops.flush)

    def sync(self) -> None:
        self._call(self._ops.sync)

    def commit(self) -> None:
        self._call(self._ops.commit)
        self.closed = True
        discards.withdraw(self._notice)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which leaves its parent's write alone."""
        return os.getpid() != self._owner

    def abort(self) -> None:
        if not self.closed:
            self.closed = True
            discards.withdraw(self._notice)
            if not self.is_inherited:
                abort_quietly(self._store.ops, self._file)

    def _call(self, op: Any, *args: Any) -> None:
        if self.closed:
            raise ValueError(f"The write to {self.location} has already ended")
        if self.is_inherited:
            raise ValueError(f"{self.location} was opened for writing by another process")
        try:
            check_cancelled()
            self.location.call(op, self._file, *args)
        except BaseException:
            self.abort()  # Some of the bytes may be missing, so it must never be committed.
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.commit()
        else:
            self.abort()

    def __del__(self) -> None:
        if not (self.closed or self.is_inherited):
            self.abort()
            discards.warn(self._unclosed)
