"""Telling which format a URI holds, or is to hold. Each format is one module."""

import errno
from typing import Protocol

from ...filesystem.location import Location
from .. import manifest
from ..manifest_file import ManifestFile
from ..progress import Meter
from ..source import Contents, Source
from . import native, safetensors


class Write(Protocol):
    def __call__(
        self, location: Location, contents: Contents, /, *, overwrite: bool, meter: Meter | None
    ) -> None: ...


WRITERS: dict[str, Write] = {"tensorkeep": native.write, "safetensors": safetensors.write}


def format_for(location: Location, format: str | None) -> str:
    """The format to write: the one that was asked for, or else the one that the name implies."""
    if format is None:
        return "safetensors" if location.name.lower().endswith(safetensors.SUFFIX) else "tensorkeep"
    if format not in WRITERS:
        raise ValueError(f"There is no format {format!r}; choose one of {', '.join(WRITERS)}")
    return format


def open_source(location: Location) -> Source:
    """Open whatever checkpoint is at `location`, reading no tensor data."""
    openers = [_open_folder, _open_file]
    for opener in reversed(openers) if format_for(location, None) == "safetensors" else openers:
        if source := opener(location):
            return source
    names = [name for name, _ in location.children()]
    if any(name.endswith(safetensors.SUFFIX) for name in names):
        reason = f"There are shards here but no {manifest.NAME}: no save to this folder finished"
        raise location.error(errno.ENOENT, reason)
    raise location.error(errno.ENOENT, "There is no checkpoint here")


def _open_folder(location: Location) -> Source | None:
    file = ManifestFile.find(location)
    return native.NativeSource(location, file) if file else None


def _open_file(location: Location) -> Source | None:
    stat = location.find()
    if stat is None or stat.is_directory:
        return None
    source = safetensors.SafetensorsFile(location, stat)
    if source.is_shard:
        raise ValueError(f"{location} is one shard of a checkpoint; load the checkpoint's folder")
    return source
