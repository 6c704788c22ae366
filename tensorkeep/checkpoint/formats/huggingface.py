"""Hugging Face's sharded folders: files of whole tensors, and a JSON index of which has which."""

import errno
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import msgspec

from ...filesystem import Stat, run_parallel
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ...runtime import tree
from ...runtime.dtypes import byte_size
from ...runtime.names import Leaves
from ...runtime.table import HostTensor, Spec
from .. import manifest
from ..errors import CorruptCheckpointError
from ..header import CODES, METADATA_KEY
from ..progress import Meter
from ..source import Contents, Fill, ReadOptions, Source
from . import safetensors
from .folders import find_entry
from .opening import MalformedError, UnsupportedError, find_file, insist, read_text, stays_inside

INDEX_NAME = "model.safetensors.index.json"
SHARD_BYTES = 2_000_000_000

_FILES_AT_ONCE = 2  # Each is moved in parallel itself. A second hides the pause between two.
_WEIGHTS = re.compile(
    r".*\.(safetensors|(safetensors|bin)\.index\.json)|pytorch_model.*\.bin|tf_model.*\.h5"
    rf"|flax_model.*\.msgpack|{re.escape(manifest.NAME)}"
)
_log = logging.getLogger("tensorkeep.checkpoint")


class _Index(msgspec.Struct):
    weight_map: dict[str, str] | None = None


class ShardedFolder(Source):
    """Opened by its index, and a function that opens one shard. It loads as one flat dict."""

    format = "huggingface"

    def __init__(
        self, index: Location, stat: Stat, open_shard: Callable[[Location, Stat], Source]
    ) -> None:
        self.location = index.parent
        homes = insist(index, stat, partial(_read_index, index, stat))
        files = sorted(set(homes.values()))
        shards = self._open_shards(index, files, homes, open_shard)
        self._shards = list(shards.values())
        held = {
            file: dict(zip(shard.leaves.names, shard.leaves.nodes, strict=True))
            for file, shard in shards.items()
        }
        if absent := [name for name, file in homes.items() if name not in held[file]]:
            problem = f"it lacks tensors that {index.name} says it has"
            raise CorruptCheckpointError(self.location / homes[absent[0]], problem, absent)
        for file in files:  # Like transformers, take what the index forgot.
            homes |= {name: file for name in held[file] if name not in homes}
        places = [(shards[file], held[file][name]) for name, file in homes.items()]
        numbers = {place: number for number, place in enumerate(dict.fromkeys(places))}
        self._places = list(numbers)
        self.tree = ["dict", list(homes), [numbers[place] for place in places]]
        specs = [shard.specs[tensor] for shard, tensor in self._places]
        self.specs = [Spec(spec.dtype, spec.shape) for spec in specs]
        self.metadata = self._shards[0].metadata
        self.checksummed = all(shard.checksummed for shard in self._shards)
        self.cheap_slices = all(shard.cheap_slices for shard in self._shards)

    def check(self, tensors: Sequence[int]) -> None:
        wanted: dict[Source, list[int]] = {}
        for shard, tensor in map(self._places.__getitem__, tensors):
            wanted.setdefault(shard, []).append(tensor)
        for shard, own in wanted.items():
            shard.check(own)

    def read(self, fills: Sequence[Fill], options: ReadOptions) -> None:
        wanted: dict[Source, list[Fill]] = {}
        for fill in fills:
            shard, tensor = self._places[fill.tensor]
            wanted.setdefault(shard, []).append(Fill(tensor, fill.out, fill.start))
        sizes = [
            sum(byte_size(shard.specs[fill.tensor].dtype, fill.box.shape) for fill in own)
            for shard, own in wanted.items()
        ]
        jobs = list(zip(wanted, _shares(options.meter, sizes), strict=True))

        def read(job: tuple[Source, Meter | None]) -> None:
            job[0].read(wanted[job[0]], replace(options, meter=job[1]))

        run_parallel(read, jobs, workers=_FILES_AT_ONCE)

    def fingerprint(self, tensor: int) -> bytes | None:
        shard, own = self._places[tensor]
        return shard.fingerprint(own)

    def close(self) -> None:
        for shard in self._shards:
            shard.close()

    def _open_shards(
        self,
        index: Location,
        files: list[str],
        homes: dict[str, str],
        open_shard: Callable[[Location, Stat], Source],
    ) -> dict[str, Source]:
        locations = [self.location / file for file in files]
        workers = self.location.capabilities.concurrency
        stats = run_parallel(find_file, locations, workers=workers)
        if missing := [file for file, stat in zip(files, stats, strict=True) if stat is None]:
            lost = set(missing)
            others = f", like {len(missing) - 1} more of {len(files)}" if missing[1:] else ""
            raise CorruptCheckpointError(
                self.location / missing[0],
                f"this shard is missing{others}, though {index.name} names it",
                [name for name, file in homes.items() if file in lost],
            )
        pairs = list(zip(locations, filter(None, stats), strict=True))
        if not all(file.endswith(safetensors.SUFFIX) for file in files):
            workers = 1  # torch's loader changes state that all threads share.
        shards = run_parallel(lambda pair: open_shard(*pair), pairs, workers=workers)
        return dict(zip(files, shards, strict=True))


def listed_shards(location: Location) -> list[tuple[Location, list[str]]]:
    """Each shard and its tensors' names, if `location` is a sound index or the folder of one."""
    try:
        index, stat = (location, found) if (found := find_file(location)) else find_entry(location)
        if not index.name.endswith(".index.json"):
            return []
        homes = insist(index, stat, partial(_read_index, index, stat))
    except (FileNotFoundError, PermissionError, ValueError, CorruptCheckpointError):
        return []
    files: dict[str, list[str]] = {}
    for name, file in homes.items():
        files.setdefault(file, []).append(name)
    return [(index.parent / file, files[file]) for file in sorted(files)]


def _read_index(location: Location, stat: Stat, caching: Caching) -> dict[str, str]:
    try:
        index = msgspec.json.decode(read_text(location, stat, caching), type=_Index)
    except (msgspec.DecodeError, RecursionError) as error:
        raise MalformedError(f"it is not a JSON index of shards ({error})") from None
    if not index.weight_map:
        raise UnsupportedError(
            "it has no weight_map, so it is no index of a model's shards; name the model's folder"
        )
    homes = {name: file.removeprefix("./") for name, file in index.weight_map.items()}
    for file in dict.fromkeys(homes.values()):
        if not stays_inside(file):
            raise MalformedError(f"it names {file!r:.200}, which is outside its folder")
    return homes


def _shares(meter: Meter | None, sizes: list[int]) -> Sequence[Meter | None]:
    """A meter for each part of a transfer, so that the whole has its total from the start."""
    if meter is None:
        return [None] * len(sizes)
    meter.expect(sum(sizes))

    def share(size: int) -> Meter:
        counted = 0

        def report(done: int, total: int) -> None:
            nonlocal counted
            now = size * done // max(total, 1)
            meter.advance(now - counted)
            counted = now

        return Meter(report)

    return list(map(share, sizes))


def write(folder: Location, contents: Contents, meter: Meter | None) -> None:
    """Write shards, then their index. That cannot replace a model atomically, so it never does."""
    groups = _plan(_named_tensors(folder, contents))
    _refuse_occupied(folder)
    files = [
        f"model-{n + 1:05}-of-{len(groups):05}{safetensors.SUFFIX}" for n in range(len(groups))
    ]
    sizes = [sum(map(_size, group.values())) for group in groups]
    homes = {name: file for file, group in zip(files, groups, strict=True) for name in group}
    index = msgspec.json.encode({"metadata": {"total_size": sum(sizes)}, "weight_map": homes})
    exclusive = folder.capabilities.conditional_commit
    ours: list[str] = []

    def create(file: str, write: Callable[[Location], object]) -> None:
        ours.append(file)  # Even a write that fails may have landed.
        try:
            write(folder / file)
        except FileExistsError:
            ours.remove(file)
            raise _occupied(folder, file) from None

    try:
        # One at a time, so that the first shard settles a race between two exports.
        for file, group, share in zip(files, groups, _shares(meter, sizes), strict=True):
            part = Contents(tree.flat_tree(list(group)), contents.metadata, list(group.values()))
            create(
                file,
                partial(safetensors.write, contents=part, overwrite=not exclusive, meter=share),
            )
        text = memoryview(msgspec.json.format(index) + b"\n")
        create(INDEX_NAME, lambda location: location.write([text], if_absent=exclusive))
    except BaseException:
        _withdraw(folder, ours)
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


def _withdraw(folder: Location, files: list[str]) -> None:
    """Delete what a failed export wrote. While an index may stand, its shards do too."""
    try:
        folder.delete_files([file for file in files if file == INDEX_NAME])
        folder.delete_files([file for file in files if file != INDEX_NAME])
    except Exception as error:
        _log.warning("Files of a failed export remain in %s: %s", folder, error)
