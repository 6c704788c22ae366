"""Telling which format a URI holds, or is to hold. Other tools' formats are imported on need."""

import contextlib
import re
from collections.abc import Callable

from ...filesystem.location import Location
from ..format import manifest
from ..format.errors import CorruptCheckpointError
from ..load.manifest_file import ManifestFile
from ..load.native import NativeSource
from ..load.source import Source
from ..load.versions import impostor_at
from ..save.payloads import Contents, WriteOptions
from ..save.pipeline import write_folder
from . import safetensors
from .files import open_file
from .folders import find_entry, unfinished
from .opening import find_file

_BUNDLE_DATA = re.compile(r"(.+)\.data-\d{5}-of-\d{5}")


def _export(folder: Location, contents: Contents, options: WriteOptions) -> None:
    from .export import write

    write(folder, contents, options)


WRITERS: dict[str, Callable[[Location, Contents, WriteOptions], None]] = {
    "tensorkeep": write_folder,
    "safetensors": safetensors.write,
    "huggingface": _export,
}


def format_for(location: Location, format: str | None) -> str:
    """The format to write: the one that was asked for, or else the one that the name implies."""
    if format is None:
        return "safetensors" if location.name.lower().endswith(safetensors.SUFFIX) else "tensorkeep"
    if format not in WRITERS:
        raise ValueError(f"There is no format {format!r}; choose one of {', '.join(WRITERS)}")
    return format


def open_source(location: Location) -> Source:
    """Open whatever checkpoint is at `location`, reading no tensor data."""
    if location.name == manifest.NAME:
        location = location.parent
    first, second = _open_ours, _open_file
    if format_for(location, None) == "safetensors":
        first, second = second, first
    try:
        source = first(location)
    except PermissionError:
        # A signed URL, or a bucket that may not be listed, denies every name but the one given.
        with contextlib.suppress(PermissionError):
            if source := second(location):
                return source
        raise
    return source or second(location) or _open_theirs(location)


def _open_ours(folder: Location, /) -> Source | None:
    try:
        file = ManifestFile.find(folder)
    except CorruptCheckpointError:
        location = folder / manifest.NAME
        if (stat := find_file(location)) and (problem := impostor_at(location, stat)):
            if source := _open_file(folder):  # A web server that has a page for any name.
                return source
            raise CorruptCheckpointError(location, problem) from None
        raise
    return NativeSource(folder, file) if file else None


def _open_file(location: Location, /) -> Source | None:
    if (stat := find_file(location)) is None:
        return None
    if match := _BUNDLE_DATA.fullmatch(location.name):
        return _open_theirs(location.parent / match[1])
    source = open_file(location, stat)
    if _is_our_shard(source):
        raise ValueError(f"{location} is one shard of a checkpoint; name the checkpoint's folder")
    return source


def _open_theirs(folder: Location) -> Source:
    source = open_file(*find_entry(folder))
    if _is_our_shard(source):
        raise unfinished(folder)
    return source


def _is_our_shard(source: Source) -> bool:
    return isinstance(source, safetensors.SafetensorsFile) and source.is_shard
