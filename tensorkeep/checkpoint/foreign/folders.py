"""Finding the file to open in another tool's folder, or saying why there is none."""

import errno
import io
import os
import re
from collections.abc import Sequence

from ...filesystem import Stat, run_parallel
from ...filesystem.location import Location
from ...util.wording import first_few
from ..format import attempts, manifest
from .opening import find_file

DCP_INDEX = ".metadata"
DCP_SUFFIX = ".distcp"
ORBAX_STEP = "_CHECKPOINT_METADATA"
ORBAX_TREE = "_METADATA"

# In order of preference. They are asked for by name, since some stores cannot list.
_USUAL = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "variables/variables.index",
    DCP_INDEX,
    ORBAX_STEP,
    ORBAX_TREE,
    "checkpoint",
)
# Where a store cannot list, these are asked for too.
_LESS_USUAL = (
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
    *(
        name
        for stem in ("model", "diffusion_pytorch_model")
        for name in (f"{stem}.fp16.safetensors", f"{stem}.safetensors.index.fp16.json")
    ),
)
_STEP = re.compile(r"step_(\d+)")
_NAMES_SHOWN = 4
_WEIGHTS_SUFFIXES = (".safetensors", ".npy", ".npz", ".pt", ".pth", ".bin", ".ckpt")

# Hugging Face's libraries have spelt a variant, such as `fp16`, in each of these ways:
#     model.fp16.safetensors
#     model.safetensors.index.fp16.json       model.fp16-00001-of-00002.safetensors
#     model.safetensors.fp16.index.json       model-00001-of-00002.fp16.safetensors
_WHOLE = re.compile(r"(?P<stem>[^.]+)(\..+)?\.(?P<format>safetensors|bin)")
_INDEX = re.compile(r"(?P<stem>[^.]+).*\.(?P<format>safetensors|bin)(\..+)?\.index(\..+)?\.json")
_SHARD = re.compile(r"\d[-_]of[-_]\d")
_MODEL_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model")
# What trainers keep beside a model.
_NO_MODEL = re.compile(
    r"(?<![a-z])(optim(izer)?s?|scheduler|scaler|sampler|tokenizer|training_args"
    r"|(rng|random|trainer|training)_states?)(?![a-z])",
    re.IGNORECASE,
)


def find_entry(location: Location) -> tuple[Location, Stat]:
    """The file by which to open a folder or a TensorFlow prefix. Or `FileNotFoundError`."""
    if entry := _first_found([location / name for name in _USUAL]):
        return entry
    denial = None
    if location.name not in ("", location.path.rstrip("/")):  # A bucket has nothing beside it.
        try:
            if entry := _first_found([location.parent / f"{location.name}.index"]):
                return entry
        except PermissionError as error:  # Access may be limited to the folder.
            denial = error
    try:
        children = _children(location)
    except io.UnsupportedOperation:
        if entry := _first_found([location / name for name in _LESS_USUAL]):
            return entry
        raise location.error(
            errno.ENOENT,
            "There is no checkpoint here under any usual name, and this store cannot be listed; "
            "name the file itself",
        ) from None
    if denial and not children:
        raise denial
    files = sorted(name for name, stat in children.items() if _is_visible_file(name, stat))
    if any(map(attempts.is_shard, files)):
        raise unfinished(location)
    names = _best_models(files) or _bundles(files)
    if len(names) > 1:
        raise ValueError(f"{location} holds several checkpoints; name one of {_some(names)}")
    if names and (entry := _first_found([location / names[0]])):
        return entry
    raise location.error(errno.ENOENT, _why_none(location, children, files))


def _bundles(files: list[str]) -> list[str]:
    """TensorFlow's indexes. Search libraries use the suffix too, but keep no data beside theirs."""
    prefixes = {name.rpartition(".data-")[0] for name in files}
    return [
        name
        for name in files
        if name.endswith(".index") and name.removesuffix(".index") in prefixes
    ]


def _first_found(candidates: list[Location]) -> tuple[Location, Stat] | None:
    limits = candidates[0].capabilities
    stats = run_parallel(find_file, candidates, workers=1 if limits.local else limits.concurrency)
    return next(((file, stat) for file, stat in zip(candidates, stats, strict=True) if stat), None)


def _children(location: Location) -> dict[str, Stat]:
    try:
        return dict(location.children())
    except (FileNotFoundError, NotADirectoryError):
        return {}


def unfinished(folder: Location) -> OSError:
    reason = f"There are shards here but no {manifest.NAME}: no save to this folder finished"
    return folder.error(errno.ENOENT, reason)


def _is_visible_file(name: str, stat: Stat) -> bool:
    return not stat.is_directory and not name.startswith(".")


def _why_none(location: Location, children: dict[str, Stat], files: list[str]) -> str:
    if steps := [match for name in children if (match := _STEP.fullmatch(name))]:
        last = max(steps, key=lambda match: int(match[1]))
        reason = f"This is a run of steps, not one checkpoint; name a step, such as {last[0]!r}"
        is_padded = last[1] != str(int(last[1]))  # A manager never pads, so cannot restore this.
        return (
            reason
            if is_padded
            else reason + " (`tensorkeep inspect` lists them), or use CheckpointManager.restore"
        )
    if own := sorted(filter(is_dcp_index, files)):
        return f"Each rank has saved by itself here, so name one rank's part: {_some(own)}"
    if any(name.endswith(DCP_SUFFIX) for name in files):
        return f"There are DCP's shards here but no {DCP_INDEX}: no save to this folder finished"
    if numbers := [name for name in children if name.isdecimal() and children[name].is_directory]:
        return f"This is not one checkpoint; if it is a run, name a step: {max(numbers, key=int)!r}"
    if shards := list(filter(_is_numbered_shard, files)):
        return (
            f"There are shards here ({_some(shards)}) but their index is missing, as after an "
            "interrupted download or export"
        )
    if weights := list(filter(names_weights, files)):
        return f"This folder is not itself a checkpoint; name one of its files: {_some(weights)}"
    if children:
        return f"There is no checkpoint here, only {_some(sorted(children))}"
    return f"There is no checkpoint here: {_why_empty(location)}"


def _why_empty(location: Location) -> str:
    if location.capabilities.real_directories:
        entry = location.find()  # It may be a file, if a save has just put one here.
        return "the folder is empty" if entry and entry.is_directory else "the path does not exist"
    top = location
    while "/" in top.path.strip("/"):
        top = top.parent
    try:
        top.stat_entry()
    except FileNotFoundError as error:
        if error.strerror != os.strerror(errno.ENOENT):  # Such as that the bucket is missing.
            return str(error.strerror)
    except PermissionError:  # Access may be limited to a prefix.
        pass
    return "the path does not exist"


def _some(names: list[str]) -> str:
    return first_few(names, _NAMES_SHOWN)


def names_weights(name: str) -> bool:
    return name.lower().endswith(_WEIGHTS_SUFFIXES)


def is_index(name: str) -> bool:
    return name.endswith(".index.json") or is_model_index(name)


def is_dcp_index(name: str) -> bool:
    """A save without collectives leaves one for each rank."""
    return bool(re.fullmatch(r"(__\d+)?\.metadata", name))


def is_model_index(name: str) -> bool:
    return bool(_INDEX.fullmatch(name))


def _is_numbered_shard(name: str) -> bool:
    return bool(_SHARD.search(name))


def _best_models(files: Sequence[str]) -> list[str]:
    """The files by which to open the model: none, one, or several that have an equal claim."""
    has_shards = any(_is_numbered_shard(name) and _WHOLE.fullmatch(name) for name in files)
    ranks = {name: rank for name in files if (rank := _rank(name, has_shards))}
    best = min(ranks.values(), default=None)
    return [name for name, rank in ranks.items() if rank == best]


def _rank(name: str, has_shards: bool) -> tuple[bool, ...] | None:
    """The lowest is preferred, as by `from_pretrained`. None for a file that is no model."""
    index = _INDEX.fullmatch(name)
    if (
        not (match := index or _WHOLE.fullmatch(name))
        or _is_numbered_shard(name)
        or _NO_MODEL.search(name)
    ):
        return None
    is_bin = match["format"] == "bin"
    if match["stem"] in _MODEL_STEMS:
        plain = f"{match['stem']}.{match['format']}" + (".index.json" if index else "")
        return False, name != plain, is_bin, bool(index)
    # Where shards have lost their index, the model is in them and not in some file beside them.
    # Any program may call its files .bin, so that suffix alone says nothing.
    if not index and (has_shards or (is_bin and match["stem"] != "adapter_model")):
        return None
    return True, is_bin, not index
