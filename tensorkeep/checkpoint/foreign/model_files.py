"""Which files in a Hugging Face folder are weights, and which go with them, as a config does."""

import contextlib
import io
import re
from collections.abc import Iterator, Mapping, Sequence

from ...filesystem import Stat, run_parallel
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ...process.properties import cached_property
from ..format import manifest
from ..format.side_files import stays_inside
from .folders import is_model_index
from .opening import find_files, read_start

MAX_SIDE_FILE_BYTES = 256 << 20
SHARD_NAME = re.compile(r"(pytorch_)?model(-[0-9a-f]{16})?-\d{5}-of-\d{5}\.(safetensors|bin)")

_MODEL = re.compile(
    r".*\.safetensors|((diffusion_)?pytorch|adapter)_model.*\.bin|tf_model.*\.h5"
    rf"|flax_model.*\.msgpack|{re.escape(manifest.NAME)}"
)
_OTHER_WEIGHTS = re.compile(
    r".*\.(pt|pth|ckpt|distcp|gguf|onnx(.data)?|ot|tflite|mlmodel|h5|msgpack|keras|pb)"
    r"|(optimizer|scheduler|openvino_|weight).*\.bin|_(CHECKPOINT_)?METADATA"
)
# What training leaves beside a model. A copy of a run's index would make a folder pass for a run.
_UNRELATED = re.compile(
    r"\..*|tensorkeep\..*|(checkpoint-|step_|global_step)\d+.*|runs|logs|wandb|__pycache__"
    r"|events\.out\..*"
)
_TOKENIZERS = re.compile(r"(?i)token|vocab|merges|piece|tekken|bpe|spm|config|\.model$")
_MAX_OTHER_FILE_BYTES = 1 << 20  # Only tokenizers and configs are larger.
_MAX_FILES_IN_SUBFOLDER = 100  # More make it a data set.
# Where a store cannot list, these are asked for by name.
_USUAL_SIDE_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json"),
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model"),
    *("sentencepiece.bpe.model", "chat_template.jinja", "chat_template.json", "normalizer.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)
_MAX_SIDE_FILE_DEPTH = 2


def names_a_model(name: str) -> bool:
    """Whether loaders would take a file of this name for a model's weights, or for their index."""
    return bool(_MODEL.fullmatch(name)) or is_model_index(name)


def list_folder(folder: Location, asking_for: Sequence[str] = ()) -> dict[str, Stat]:
    """What a model's folder holds. If it cannot be listed, the usual files and `asking_for`."""
    try:
        return dict(folder.children())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except io.UnsupportedOperation:
        return find_files(folder, [*_USUAL_SIDE_FILES, *asking_for])


def side_files_in(
    folder: Location, listing: Mapping[str, Stat], depth: int = _MAX_SIDE_FILE_DEPTH
) -> dict[str, Stat]:
    """The files that go with a model, without weights, data, logs, and folders of other models."""
    visible = {name: stat for name, stat in listing.items() if _is_visible(name)}
    files = {
        name: stat
        for name, stat in visible.items()
        if not (stat.is_directory or folder.is_special(stat)) and is_side_file(name, stat.size)
    }

    def below(name: str) -> dict[str, Stat]:
        inner = list_folder(folder / name)
        if len(inner) > _MAX_FILES_IN_SUBFOLDER or any(map(_holds_weights, inner)):
            return {}
        found = side_files_in(folder / name, inner, depth - 1)
        return {f"{name}/{file}": stat for file, stat in found.items()}

    folders = [name for name, stat in visible.items() if stat.is_directory and depth]
    for found in run_parallel(below, folders, workers=folder.capabilities.concurrency):
        files |= found
    return files


def _is_visible(name: str) -> bool:
    return stays_inside(name) and not _UNRELATED.fullmatch(name)


def is_side_file(name: str, size: int) -> bool:
    limit = MAX_SIDE_FILE_BYTES if _TOKENIZERS.search(name) else _MAX_OTHER_FILE_BYTES
    return size <= limit and _is_visible(name) and not _holds_weights(name)


def _holds_weights(name: str) -> bool:
    return names_a_model(name) or bool(_OTHER_WEIGHTS.fullmatch(name))


class FolderFiles(Mapping[str, bytes]):
    """The side files of a model's folder, which is listed when they are first asked for.

    Those that its index has `named` count, whatever they look like.
    """

    def __init__(
        self, folder: Location, stats: dict[str, Stat] | None = None, named: Sequence[str] = ()
    ) -> None:
        self._folder, self._named = folder, named
        if stats is not None:
            self._stats = stats

    @cached_property
    def _stats(self) -> dict[str, Stat]:
        try:
            stats = side_files_in(self._folder, list_folder(self._folder))
            others = [name for name in self._named if name not in stats and stays_inside(name)]
            return stats | find_files(self._folder, others)
        except PermissionError:  # Access may be limited to the weights, as by a signed URL.
            return {}

    def others(self, below: str = "") -> Iterator[str]:
        """What else is in the folder, logs and the like apart. A folder's name ends in a slash."""
        with contextlib.suppress(PermissionError):
            listing = list_folder(self._folder / below.rstrip("/") if below else self._folder)
            for child in sorted(filter(_is_visible, listing)):
                name = below + child + "/" * listing[child].is_directory
                if name.endswith("/") and any(kept.startswith(name) for kept in self):
                    yield from self.others(name)
                elif name not in self:
                    yield name

    def __getitem__(self, name: str) -> bytes:
        stat = self._stats[name]
        return read_start(self._folder / name, stat, stat.size, Caching.BULK)

    def __contains__(self, name: object) -> bool:
        return name in self._stats

    def __iter__(self) -> Iterator[str]:
        return iter(self._stats)

    def __len__(self) -> int:
        return len(self._stats)
