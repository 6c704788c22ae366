"""Writing a Hugging Face folder: shards of whole tensors, and then their index."""

import errno
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from ...filesystem.location import Location
from ...runtime import tree
from ...runtime.dtypes import byte_size
from ...runtime.names import Leaves
from ...runtime.table import HostTensor
from .. import manifest
from ..header import CODES, METADATA_KEY
from ..progress import Meter
from ..sending import begins_with
from ..source import Contents
from . import safetensors
from .huggingface import INDEX_NAME, shares_of
from .opening import find_file

SHARD_BYTES = 2_000_000_000

_WEIGHTS = re.compile(
    r".*\.(safetensors|(safetensors|bin)\.index\.json)|pytorch_model.*\.bin|tf_model.*\.h5"
    rf"|flax_model.*\.msgpack|{re.escape(manifest.NAME)}"
)
_log = logging.getLogger("tensorkeep.checkpoint")


def write(folder: Location, contents: Contents, meter: Meter | None) -> None:
    """Several files cannot replace a model atomically, so this never replaces one."""
    groups = _plan(_named_tensors(folder, contents))
    _refuse_occupied(folder)
    files = [
        f"model-{n + 1:05}-of-{len(groups):05}{safetensors.SUFFIX}" for n in range(len(groups))
    ]
    sizes = [sum(map(_size, group.values())) for group in groups]
    homes = {name: file for file, group in zip(files, groups, strict=True) for name in group}
    index = msgspec.json.encode({"metadata": {"total_size": sum(sizes)}, "weight_map": homes})
    index = msgspec.json.format(index) + b"\n"
    if_absent = folder.if_still(None)
    begun: dict[str, bytes] = {}

    @contextmanager
    def creating(file: str, start: bytes) -> Iterator[None]:
        begun[file] = start  # Even a write that fails may have landed.
        try:
            yield
        except FileExistsError:
            del begun[file]
            raise _occupied(folder, file) from None

    try:
        # One at a time, so that the first shard settles a race between two exports.
        for file, group, share in zip(files, groups, shares_of(meter, sizes), strict=True):
            part = Contents(tree.flat_tree(list(group)), contents.metadata, list(group.values()))
            # Or a rival that exports the same model would take this shard for its own.
            nonce = os.urandom(16).hex() if file == files[0] else None
            shard = safetensors.Outgoing(folder / file, part, nonce)
            with creating(file, shard.head):
                shard.send(if_absent, share)
        with creating(INDEX_NAME, index):
            (folder / INDEX_NAME).write([memoryview(index)], **if_absent)
    except BaseException:
        _withdraw(folder, begun)
        raise


def _named_tensors(folder: Location, contents: Contents) -> dict[str, HostTensor]:
    """Every tensor under each of its names, unless the folder could not hold the state."""
    leaves = Leaves(contents.tree)
    named = {n: contents.tensors[at] for n, at in zip(leaves.names, leaves.nodes, strict=True)}
    if not named or "" in named or METADATA_KEY in named:
        problem = "this is not a dict of named tensors"
    elif others := Leaves(contents.tree, tensors=False).names:
        problem = f"{others[0]!r:.200} is no tensor; pass the model's state alone"
    elif odd := [name for name, tensor in named.items() if tensor.spec.dtype not in CODES]:
        problem = f"{odd[0]!r:.200} is {named[odd[0]].spec.dtype}, which safetensors lacks"
    else:
        return named
    raise ValueError(f"Cannot save to {folder} as a Hugging Face model: {problem}")


def _size(tensor: HostTensor) -> int:
    return byte_size(tensor.spec.dtype, tensor.spec.shape)


def _plan(named: dict[str, HostTensor]) -> list[dict[str, HostTensor]]:
    groups: list[dict[str, HostTensor]] = []
    room = -1
    for name, tensor in named.items():
        if _size(tensor) > room:
            groups.append({})
            room = SHARD_BYTES
        groups[-1][name] = tensor
        room -= _size(tensor)
    return groups


def _refuse_occupied(folder: Location) -> None:
    if find_file(folder):
        raise folder.error(errno.ENOTDIR, "This is a file, and a Hugging Face model is a folder")
    for name, _ in folder.children():
        if _WEIGHTS.fullmatch(name):
            raise _occupied(folder, name)


def _occupied(folder: Location, name: str) -> OSError:
    return folder.error(
        errno.EEXIST,
        f"This folder already holds weights ({name!r:.200}), and a Hugging Face model cannot be "
        "replaced atomically; save to a new folder, or delete them first",
    )


def _withdraw(folder: Location, begun: dict[str, bytes]) -> None:
    """Delete what a failed export wrote, given how each file starts: a name may be a rival's."""
    try:
        for file, start in reversed(begun.items()):  # While an index may stand, its shards do too.
            if begins_with(folder / file, memoryview(start)):
                folder.delete_files([file])
    except Exception as error:
        _log.warning("Files of a failed export remain in %s: %s", folder, error)
