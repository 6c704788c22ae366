"""Files at any URI, and the table that a storage plugin fills in."""

from .errors import FileChangedError, PluginError
from .ops import (
    Capabilities,
    FilesystemOps,
    RandomAccessFileOps,
    Stat,
    Upload,
    Version,
    WritableFileOps,
)
from .parallel import check_cancelled, run_parallel
from .registry import register, schemes
from .retry import RetryPolicy
from .uri import join

__all__ = [
    "Capabilities",
    "FileChangedError",
    "FilesystemOps",
    "PluginError",
    "RandomAccessFileOps",
    "RetryPolicy",
    "Stat",
    "Upload",
    "Version",
    "WritableFileOps",
    "check_cancelled",
    "join",
    "register",
    "run_parallel",
    "schemes",
]
