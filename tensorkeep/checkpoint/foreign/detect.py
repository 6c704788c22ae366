"""Telling which format a URI holds.

A file's format is told by its first bytes, and by its name only when those are garbled. The readers
of the frameworks' own formats are slow to import, and so are imported on need.
"""

import contextlib
import re
from functools import partial
from types import ModuleType

from ...filesystem import Stat
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ...process.imports import import_module
from ..format import manifest, single_file
from ..format.errors import CorruptCheckpointError
from ..load.manifest_file import ManifestFile
from ..load.native import NativeSource
from ..load.source import Source
from ..load.versions import again_if_stale, impostor_at
from . import safetensors, staging
from .folders import (
    DCP_SUFFIX,
    ORBAX_STEP,
    ORBAX_TREE,
    find_entry,
    is_dcp_index,
    is_index,
    names_weights,
    unfinished,
)
from .huggingface import ADAPTER_ENTRIES, MODEL_ENTRIES, ShardedFolder
from .model_files import FolderFiles
from .opening import MalformedError, UnsupportedError, find_file, parse_file, read_start

_BUNDLE_DATA = re.compile(r"(.+)\.data-\d{5}-of-\d{5}")
_OLD_TORCH_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_JSON = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\{")
# Other programs' files that have the names of TensorFlow's.
_FAISS = re.compile(rb"I[0-9A-Za-z]{3}..\0\0", re.DOTALL)
_PICKLE_OR_MSGPACK = re.compile(rb"[\x80-\x8f\xde\xdf]")
_OTHERS = {
    b"\x80": "a pickle, and unpickling could run any code",
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF file",
    b"\x1f\x8b": "compressed with gzip, and has to be unpacked",
    b"BZh": "compressed with bzip2, and has to be unpacked",
    b"\xfd7zXZ": "compressed with xz, and has to be unpacked",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard, and has to be unpacked",
}
_TAR_MAGIC_AT = 257


def open_source(location: Location) -> Source:
    """Open whatever checkpoint is at `location`, reading no tensor data."""
    return again_if_stale(location, partial(_open_any, location))


def _open_any(location: Location) -> Source:
    if location.name == manifest.NAME:
        location = location.parent
    first, second = _open_ours, _open_file
    if location.name.lower().endswith(safetensors.SUFFIX):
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
            # A web server may answer any name with a page, while `folder` is really a file.
            if source := _open_file(folder):
                return source
            raise CorruptCheckpointError(location, problem) from None
        raise
    return NativeSource(folder, file) if file else None


def _open_file(location: Location, /) -> Source | None:
    if (stat := find_file(location)) is None:
        return None
    if match := _BUNDLE_DATA.fullmatch(location.name):
        return _open_theirs(location.parent / match[1])
    if location.name.endswith(DCP_SUFFIX) or _is_our_shard(source := open_file(location, stat)):
        raise ValueError(f"{location} is one shard of a checkpoint; name the checkpoint's folder")
    return source


def _open_theirs(folder: Location) -> Source:
    entry, stat = find_entry(folder)
    if staged := staging.staged_for(entry, stat):
        source = open_file(staged.entry, staged.stat)
        source.files = staged.over(source.files or FolderFiles(folder))
        return source
    source = open_file(entry, stat)
    if _is_our_shard(source):
        raise unfinished(folder)
    if source.location.name in MODEL_ENTRIES + ADAPTER_ENTRIES and not source.files:
        source.files = FolderFiles(folder)
    return source


def _is_our_shard(source: Source) -> bool:
    return isinstance(source, safetensors.SafetensorsFile) and source.is_shard


def open_file(location: Location, stat: Stat, *, is_shard: bool = False) -> Source:
    """Open a file that holds tensors, or unless it `is_shard`, one that says where they are."""

    def parse(caching: Caching) -> Source:
        start = read_start(location, stat, safetensors.FIRST_READ_BYTES, caching)
        source = _open_weights(location, stat, start, caching, is_shard)
        if source is None and not is_shard:
            source = _open_index(location, stat, start, caching)
        return source or _open_by_name(location, stat, start, caching, is_shard)

    return parse_file(location, stat, parse)


def _open_weights(
    location: Location, stat: Stat, start: bytes, caching: Caching, is_shard: bool
) -> Source | None:
    source: Source | None = None
    # A length, then JSON. The digest's key identifies one of ours even if a bit has flipped there.
    if start[4:9] == b"\0\0\0\0{" or single_file.DIGEST_KEY.encode() in start[:64]:
        source = safetensors.SafetensorsFile(location, stat, start, caching)
    elif start.startswith(b"\x93NUMPY"):
        source = _module("numpy").NpyFile(location, stat, start, caching)
    elif start.startswith((b"PK\3\4", b"PK\5\6")):
        archive = _module("archive").Archive(location, stat, caching)
        if any(name.partition("/")[2] == "data.pkl" for name in archive.names):
            source = _module("torch").TorchFile(location, stat, is_shard).read_archive(archive)
        else:
            source = _module("numpy").NpzFile(archive)
    elif _OLD_TORCH_MAGIC in start[:32]:
        source = _module("torch").TorchFile(location, stat, is_shard).read_sequence(caching)
    return source


def _open_index(location: Location, stat: Stat, start: bytes, caching: Caching) -> Source | None:
    name = location.name
    source: Source | None = None
    if is_dcp_index(name):
        source = _module("dcp").DcpFolder(location, stat, caching)
    elif name in (ORBAX_STEP, ORBAX_TREE):
        source = _module("orbax").OrbaxFolder(location, stat, caching)
    elif name.endswith(".index") and not _FAISS.match(start):
        source = _module("tensorflow").Bundle(location, stat)
    elif name == "checkpoint" and not _PICKLE_OR_MSGPACK.match(start):
        source = _module("tensorflow").open_latest(location, stat)
    elif is_index(name) or (_JSON.match(start) and not names_weights(name)):
        source = ShardedFolder(location, stat, partial(open_file, is_shard=True))
    return source


def _module(name: str) -> ModuleType:
    return import_module(f".{name}", __package__)


def _open_by_name(
    location: Location, stat: Stat, start: bytes, caching: Caching, is_shard: bool
) -> Source:
    """Say as exactly as possible why a file that begins like no format cannot be read."""
    name = location.name.lower()
    if start[4:8] != bytes(4):  # Otherwise the first bytes could be a header's length.
        for magic, what in _OTHERS.items():
            if start.startswith(magic):
                raise UnsupportedError(f"it is {what}")
    if start.startswith(b"ustar", _TAR_MAGIC_AT):
        raise UnsupportedError("it is a tar archive, as files of PyTorch 0.1 and NeMo are")
    is_message = len(start) < 300 and start.isascii() and start.decode().strip().isprintable()
    if is_message and len(start) >= 8 and names_weights(name):
        raise MalformedError(f"it holds only the text {start.decode().strip()!r}")
    if name.endswith(safetensors.SUFFIX):
        return safetensors.SafetensorsFile(location, stat, start, caching)
    # Many other programs name their files .bin, .ckpt and so on, so only an index vouches for one.
    if is_shard or name.endswith((".npy", ".npz")):
        raise MalformedError(f"its {stat.size:,} bytes begin as no file of weights does")
    raise UnsupportedError(
        "it is in none of the formats that can be read: safetensors, Hugging Face, TensorFlow, "
        "NumPy, torch.save, DCP and Orbax; if it is a part of a checkpoint, name the folder"
    )
