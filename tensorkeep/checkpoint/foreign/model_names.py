"""Which of a folder's files is the model, by the names that Hugging Face's libraries give them.

A variant, such as `fp16`, has been spelt in each of these ways:

    model.fp16.safetensors
    model.safetensors.index.fp16.json       model.fp16-00001-of-00002.safetensors
    model.safetensors.fp16.index.json       model-00001-of-00002.fp16.safetensors
"""

import re
from collections.abc import Sequence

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


def is_index(name: str) -> bool:
    return name.endswith(".index.json") or is_model_index(name)


def is_model_index(name: str) -> bool:
    return bool(_INDEX.fullmatch(name))


def is_shard(name: str) -> bool:
    return bool(_SHARD.search(name))


def best_models(files: Sequence[str]) -> list[str]:
    """The files by which to open the model: none, one, or several that have an equal claim."""
    has_shards = any(is_shard(name) and _WHOLE.fullmatch(name) for name in files)
    ranks = {name: rank for name in files if (rank := _rank(name, has_shards))}
    best = min(ranks.values(), default=None)
    return [name for name, rank in ranks.items() if rank == best]


def _rank(name: str, has_shards: bool) -> tuple[bool, ...] | None:
    """The lowest is preferred, as by `from_pretrained`. None for a file that is no model."""
    index = _INDEX.fullmatch(name)
    if not (match := index or _WHOLE.fullmatch(name)) or is_shard(name) or _NO_MODEL.search(name):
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
