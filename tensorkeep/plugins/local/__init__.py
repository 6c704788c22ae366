"""file:// and plain paths. Apart from being atomic, it treats files as `open` and shutil do."""

import io
import os

from tensorkeep import filesystem as fs

from . import directories, listing
from .reading import Reader, map_file
from .versions import stat_path
from .writing import DirectWriter, new_appender, new_writer

_REQUEST_SIZE = 4 << 20


def translate_name(store: None, uri: str) -> str:
    """An absolute path without `.` or `..`, which names the file that the kernel would open."""
    path = uri.removeprefix("file://")
    if uri.startswith("file://localhost/"):
        path = path.removeprefix("localhost")
    path = os.path.expanduser(path)
    if not path.startswith("/"):
        path = f"{os.getcwd()}/{path}"
    above, up, below = f"{path}/".rpartition("/../")
    if up:  # After a symbolic link, `..` is the parent of the link's target.
        path = f"{os.path.realpath(above + up)}/{below}"
    return os.path.normpath("/" + path.lstrip("/"))


def copy(store: None, source: str, target: str, *, overwrite: bool) -> None:
    """Like `cp`, a new copy gets the permissions of its source, less the umask."""
    seen = stat_path(store, source)
    if seen.is_directory:
        raise IsADirectoryError(source)
    if seen.version is None:
        raise io.UnsupportedOperation("A pipe or a device has no content of its own to copy")
    buffer = memoryview(bytearray(min(seen.size + 4096, _REQUEST_SIZE)))
    reader = Reader(store, source, version=seen.version)
    try:
        mode = reader.status.st_mode & 0o777
        writer = new_writer(store, target, if_absent=not overwrite, if_version=None, mode=mode)
        try:
            offset = 0
            while count := reader.read(offset, buffer):
                writer.append_many([buffer[:count]])
                offset += count
            writer.commit()
        except BaseException:
            writer.abort()
            raise
    finally:
        reader.close()


OPS = fs.FilesystemOps(
    abi_version=1,
    api_version=1,
    capabilities=fs.Capabilities(
        atomic_commit=True,
        conditional_commit=True,
        versioned_reads=True,
        real_directories=True,
        local=True,
        request_size=_REQUEST_SIZE,
        concurrency=16,  # Past this, memory bandwidth is the limit.
    ),
    translate_name=translate_name,
    stat=stat_path,
    list=listing.list_entries,
    delete=directories.delete,
    create_dir=directories.create_dir,
    delete_dir=directories.delete_dir,
    rename=directories.rename,
    copy=copy,
    list_uploads=listing.list_uploads,
    abort_upload=directories.abort_upload,
    new_random_access_file=Reader,
    new_writable_file=new_writer,
    new_appendable_file=new_appender,
    new_read_only_memory_region=map_file,
    random_access_file=fs.RandomAccessFileOps(
        read=Reader.read, read_many=Reader.read_many, close=Reader.close
    ),
    writable_file=fs.WritableFileOps(
        append=lambda file, data: file.append_many([data]),
        append_many=DirectWriter.append_many,
        commit=lambda file: file.commit(),  # Either kind of writer.
        abort=lambda file: file.abort(),
        flush=lambda file: None,  # The writers have no buffer.
        sync=DirectWriter.sync,
    ),
)
