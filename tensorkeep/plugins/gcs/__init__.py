"""gs://, Google Cloud Storage through its JSON API, with gcsfs's credentials."""

from tensorkeep import filesystem as fs

from . import objects, writer
from .client import Client
from .objects import Reader
from .writer import Appender, Writer

OPS = fs.FilesystemOps(
    abi_version=1,
    api_version=1,
    capabilities=Client.CAPABILITIES,
    capabilities_of=lambda client: client.capabilities,
    identity_of=lambda client: client.endpoint,
    environment={
        "GCS_READ_CACHE_BLOCK_SIZE_MB": ("cache.block_size", "{}MiB"),
        "GCS_READ_CACHE_MAX_SIZE_MB": ("cache.max_bytes", "{}MiB"),
        "GCS_STAT_CACHE_MAX_AGE": ("cache.max_staleness", "{}"),
    },
    aliases=("gs", "gcs"),
    init=Client,
    cleanup=lambda client: client.pool.close(),
    stat=objects.stat,
    list=objects.list_objects,
    delete=objects.delete,
    delete_many=objects.delete_many,
    copy=writer.copy,
    rename=writer.rename,
    write_file=writer.write_file,
    list_uploads=writer.list_uploads,
    abort_upload=writer.abort_upload,
    new_random_access_file=Reader,
    new_writable_file=Writer,
    new_appendable_file=Appender,
    random_access_file=fs.RandomAccessFileOps(read=Reader.read, read_many=Reader.read_many),
    writable_file=fs.WritableFileOps(
        append=Writer.append,
        append_many=Writer.append_many,
        commit=lambda file: file.commit(),  # Either kind of writer.
        abort=Writer.abort,
        flush=Appender.commit,
    ),
)
