"""The dict that Lightning saves, as a tree and back. Its hyperparameters may be any objects.

Lightning pickles those. We store the ones that come back as they were, and name the others in the
metadata, so that `load_from_checkpoint` asks for them and never falls back on a default.
"""

import warnings
from collections import OrderedDict
from collections.abc import Callable
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from msgspec.structs import replace

from ...checkpoint.foreign import torch_configs
from ...checkpoint.foreign.torch_values import KIND
from ...checkpoint.load.pipeline import restore
from ...checkpoint.load.source import ReadOptions, Source
from ...checkpoint.load.targets import Placement
from ...checkpoint.run.aliases import open_current
from ...filesystem.location import locate
from ...filesystem.uri import URI
from ...process.imports import import_module
from ...runtime.flatten import flatten
from ...runtime.registry import runtime_of
from ...runtime.scope import Scope
from ...runtime.table import SCALARS
from ...runtime.tree import Node, children, entries_of, tensors_in
from ...runtime.values import configs
from ...runtime.values.codecs import codec_of
from ...runtime.values.containers import is_stateful
from . import private
from .files import is_stock_sharded

_HPARAMS = {  # With the key of their class.
    "hyper_parameters": "hparams_type",
    "datamodule_hyper_parameters": "datamodule_hparams_type",
}
_LACKING = "lacking_hyper_parameters"

Checkpoint = dict[str, Any]
Lacking = dict[str, list[str]]
"""For each key in `_HPARAMS`, the names that did not survive."""


def to_store(checkpoint: Checkpoint) -> tuple[Checkpoint, dict[str, Any]]:
    """The state to save, and its metadata."""
    # With OmegaConf, Lightning adds the class of the hyperparameters, or takes a name for it.
    state = {key: own.__name__ if isinstance(own, type) else own for key, own in checkpoint.items()}
    lacking: Lacking = {}
    for key in _HPARAMS.keys() & state.keys():
        plain = configs.as_written(own) if configs.is_config(own := state[key]) else own
        if isinstance(plain, dict) and (names := [n for n in plain if not _survives(plain[n])]):
            lacking[key] = names
            warnings.warn(
                f"The hyperparameters {names} are not plain data, so load_from_checkpoint will "
                "ask for them. Give their classes a codec with tensorkeep.register_codec, or "
                "leave them out with save_hyperparameters(ignore=...)",
                stacklevel=2,
            )
            if unstorable := [name for name in names if not _is_storable(plain[name])]:
                state[key] = {name: plain[name] for name in plain if name not in unstorable}
    return state, torch_configs.notes_on(state, _origin) | ({_LACKING: lacking} if lacking else {})


def _survives(value: Any) -> bool:
    """Whether `value` loads with its own type, which an enum, a record or a module does not."""
    if configs.is_config(value):
        value = configs.as_written(value)
    if type(value) in (dict, OrderedDict):
        return all(map(_survives, (*value, *value.values())))
    if type(value) in (list, tuple):
        return all(map(_survives, value))
    is_known = isinstance(value, np.generic) or codec_of(value) or runtime_of(value)
    return type(value) in SCALARS or bool(is_known and _is_storable(value))


def _is_storable(value: Any) -> bool:
    if is_stateful(value) and not codec_of(value):  # Its state is in the checkpoint already.
        return False
    try:
        flatten(value)
    except (TypeError, ValueError):
        return False
    return True


def _origin(value: Any) -> torch_configs.Origin | None:
    if not configs.is_config(value):
        return None
    root, keys = private.ancestry_of_config(value)
    if keys and torch_configs.has_references(configs.as_written(value)) and _is_storable(root):
        return configs.as_written(root), keys
    return None, []


def read(
    path: URI, map_location: Any = None, prune: Callable[[Node], Node] = lambda tree: tree
) -> tuple[Checkpoint, Lacking]:
    """What `torch.load` would give, of the part of the tree that `prune` leaves."""
    if not (map_location is None or isinstance(map_location, str | import_module("torch").device)):
        raise TypeError(f"map_location is a device here, not a {type(map_location).__name__}")
    with open_current(locate(path)) as source:
        if source.format == "dcp" and is_stock_sharded(source.location):
            raise ValueError(
                f"{source.location} is one of Lightning's own sharded checkpoints, which only the "
                "strategy that wrote it resumes; tensorkeep.load reads its tensors"
            )
        metadata = source.build(source.metadata)
        source.tree, unreadable = _without_unreadable_hparams(source, prune(source.tree))
        # A torch.save file tells its tensors from its NumPy arrays, and a file of weights does not.
        source.specs = [replace(s, kind="torch") if s.kind == KIND else s for s in source.specs]
        tells = source.format == "tensorkeep" or any(s.kind == "torch" for s in source.specs)
        framework = None if tells else "torch"
        placement = Placement(framework, device=map_location)
        checkpoint = restore(source, ReadOptions(thorough=True), placement, Scope.of())
    _remake_configs(checkpoint, metadata.get(torch_configs.NOTES, []))
    return checkpoint, metadata.get(_LACKING, {}) | unreadable


def _without_unreadable_hparams(source: Source, tree: Node) -> tuple[Node, Lacking]:
    """A resume does not need the hyperparameters that Lightning has pickled as objects."""
    if not source.refusals or not (top := children(tree)):
        return tree, {}
    entries, lacking = dict(zip(*top, strict=True)), {}
    for key in _HPARAMS.keys() & entries.keys():
        own = dict(entries_of(entries[key]))
        if names := [name for name in own if source.refusals.keys() & tensors_in(own[name])]:
            lacking[key] = names
            kept = {name: node for name, node in own.items() if name not in names}
            entries[key] = ["dict", list(kept), list(kept.values())]
    return [*tree[:-1], list(entries.values())], lacking


def _remake_configs(checkpoint: Checkpoint, notes: list[dict[str, Any]]) -> None:
    kinds = [kind for kind in _HPARAMS.values() if checkpoint.get(kind) == "DictConfig"]
    if not (notes or kinds):
        return
    try:
        omegaconf = import_module("omegaconf")
    except ImportError:  # Then nothing in this program expects more than plain data.
        return
    checkpoint.update(dict.fromkeys(kinds, omegaconf.DictConfig))
    for note in filter(lambda note: note["path"], notes):
        *above, key = note["path"]
        try:
            holder = reduce(getitem, above, checkpoint)
            plain = holder[key]
        except (LookupError, TypeError):  # It was left out.
            continue
        root: Any = omegaconf.OmegaConf.create(note["root"]) if "root" in note else None
        parent = reduce(getitem, note.get("keys", ()), root)
        holder[key] = omegaconf.OmegaConf.create(plain, parent=parent)


def load_from_checkpoint(
    cls: type[Any],
    uri: URI,
    /,
    map_location: Any = None,
    hparams_file: Any = None,
    strict: bool | None = None,
    **hparams: Any,
) -> Any:
    """`cls.load_from_checkpoint`, for a Lightning module or data module, from any URI.

    The arguments are Lightning's. The module is on the CPU, or on the device in `map_location`.
    """
    checkpoint, lacking = read(uri)
    key, name = cls.CHECKPOINT_HYPER_PARAMS_KEY, checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME)
    needed = [own for own in lacking.get(key, ()) if own not in hparams]
    if needed and not hparams_file and name not in hparams:
        raise ValueError(
            f"The hyperparameters {needed} of {locate(uri)} are objects that only unpickling "
            "could make; pass them to load_from_checkpoint as keywords"
        )
    made = private.instantiate(cls, checkpoint, hparams_file, strict, hparams)
    return made.to(map_location) if map_location is not None and hasattr(made, "to") else made
