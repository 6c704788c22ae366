"""gs://, Google Cloud Storage through its JSON API, with gcsfs's credentials."""

from tensorkeep import filesystem as fs

from ..network.download import READER_OPS
from ..network.multipart import WRITER_OPS, write_file_with
from ..network.roles import at_edge_of_role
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
    stat=at_edge_of_role(objects.stat, objects.list_objects),
    list=objects.list_objects,
    delete=objects.delete,
    delete_many=objects.delete_many,
    copy=writer.copy,
    rename=writer.rename,
    write_file=write_file_with(Writer),
    list_uploads=writer.list_uploads,
    abort_upload=writer.abort_upload,
    new_random_access_file=Reader,
    new_writable_file=Writer,
    new_appendable_file=Appender,
    random_access_file=READER_OPS,
    writable_file=WRITER_OPS,
)
