"""The bridge: any scheme that no plugin claims and fsspec knows, such as hf, hdfs or sftp."""

import fsspec

from tensorkeep import filesystem as fs

from . import generic
from .errors import missing_package


def table(scheme: str) -> fs.FilesystemOps | None:
    """The table that serves `scheme` through fsspec, or None if fsspec does not know it."""
    if scheme not in fsspec.registry and scheme not in fsspec.available_protocols():
        return None
    try:
        implementation = fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise missing_package(scheme, error) from error
    return generic.table(scheme, implementation)
