"""Recognising other checkpoints in a root that has no step.

Its owner may expect to resume from them, so `restore` raises rather than let training start over.
"""

import contextlib
import re
from collections import deque
from collections.abc import Collection

from ...filesystem import Stat
from ...filesystem.files import is_link
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ..format import attempts, manifest
from . import names

# The names that each tool writes. A tool that wraps another comes first, as it writes both kinds.
_TOOLS = {
    "Hugging Face Trainer": r"trainer_state\.json",
    "Megatron": r"latest_checkpointed_iteration\.txt|iter_[0-9]{7}",
    "DeepSpeed": r"global_step[0-9]+|zero_to_fp32\.py|.*mp_rank_[0-9]+_(model|optim)_states\.pt",
    "Accelerate": r"random_states_[0-9]+\.pkl",
    "Orbax": r"_CHECKPOINT_METADATA|_METADATA|manifest\.ocdbt|commit_success\.txt",
    "PyTorch's distributed checkpoint (DCP)": r".*\.distcp",
    "TensorFlow": r".*\.data-[0-9]{5}-of-[0-9]{5}|.*ckpt.*\.index|saved_model\.pb",
    "Lightning": r"(.*(epoch|step)=.*|last(-v[0-9]+)?|hpc_ckpt_[0-9]+)\.ckpt",
}
_NUMBERED = r".*(step|epoch|iter|iteration|version)[-_=]?[0-9].*"
_SAVED = r".*(checkpoint|ckpt|chkpt|snapshot).*"
_WEIGHTS = re.compile(r".*\.(safetensors|pt|pth|pth\.tar|ckpt|keras|gguf)|checkpoint_[0-9]+")
# Logs and data sets have these suffixes too, so such a file counts only by the rest of its name.
_ARRAYS = re.compile(r".*\.(bin|h5|hdf5|msgpack|npy|npz|pkl|tar)")
_MODEL = re.compile(rf"{_SAVED}|.*(model|weights|(?<![a-z])params).*", re.IGNORECASE)
_RESUME_FILE = re.compile(
    rf"{_SAVED}|{_NUMBERED}|([0-9]+|model[-_][0-9]+|last|latest|state)\..*", re.IGNORECASE
)
_RESUME_FOLDER = re.compile(
    rf"{_SAVED}|{_NUMBERED}|[0-9]+|model[-_][0-9]+|lightning_logs|weights|default|last|latest",
    re.IGNORECASE,
)
# These folders may hold exports or other runs, so in them only the names in `_TOOLS` count.
_OTHER_FOLDER = re.compile(r"best|final|.*[-_][0-9]+", re.IGNORECASE)
# A base model, data and configuration exist before the first step, and are no sign of training.
_INPUT = re.compile(
    r"(?<![a-z])(base|pre_?trained|init|initial|teacher|args|config|data|tokenizer)(?![a-z])",
    re.IGNORECASE,
)
_STEP_FILE = re.compile(r"(step|epoch|iter)[-_=]?[0-9]+\..*", re.IGNORECASE)
_PADDED_STEP = re.compile(r"step_0[0-9]+")
_MOST_FOLDERS = 200
_ADVICE = (
    "To go on from there, load it yourself and save it as the run's first step; to start over, "
    "use a new root"
)


def why_no_first_run(root: Location) -> str | None:
    """What to say if `root`, which has no step, is not empty of checkpoints."""
    if not (children := dict(root.children())):
        return _why_no_folder(root)
    if manifest.NAME in children:
        return f"{root} is one checkpoint, not a run of steps; tensorkeep.load reads it"
    loose = None
    pending = deque([("", True)])
    for _ in range(_MOST_FOLDERS):
        if not pending:
            break
        folder, is_for_resuming = pending.popleft()
        place = root / folder if folder else root
        inside = dict(place.children()) if folder else children
        reason = _why_ours(root, folder, inside) if is_for_resuming else None
        if reason := reason or _why_theirs(root, place, inside):
            return reason
        if not is_for_resuming:
            continue
        if not loose and (name := _weights_among(inside, is_root=not folder)):
            loose = place / name
        for name in sorted(inside, reverse=True):
            if inside[name].is_directory and not _INPUT.search(name):
                path = f"{folder}/{name}" if folder else name
                if _RESUME_FOLDER.fullmatch(name):
                    pending.appendleft((path, True))
                elif _OTHER_FOLDER.fullmatch(name):
                    pending.append((path, False))
    return f"{root} has no step, but it has the weights file {loose}. {_ADVICE}" if loose else None


def _why_no_folder(root: Location) -> str | None:
    with contextlib.suppress(PermissionError):  # A role may be allowed only below the root.
        stat = root.find(Caching.REFRESH)
        if stat and not stat.is_directory:
            return f"{root} is a file, not a run of steps; if it is one checkpoint, load it"
        if stat is None and is_link(root):
            return f"{root} is a link to nothing, so its steps may be on a disk that is not mounted"
    return None


def _why_ours(root: Location, folder: str, inside: Collection[str]) -> str | None:
    if not folder or names.step_of(folder) is not None:  # The index decides about step folders.
        return None
    if names.INDEX in inside:
        return f"{root} has no step, but {root / folder} is a run; give that as the root"
    if manifest.NAME not in inside:
        return None
    if _PADDED_STEP.fullmatch(folder):
        return (
            f"{root} has no step, since {folder} is not named as one; to have the run take "
            "such folders on, drop their leading zeros before its first save"
        )
    return f"{root} has no step, but it has the checkpoint {root / folder}. {_ADVICE}"


def _why_theirs(root: Location, place: Location, inside: Collection[str]) -> str | None:
    for tool, pattern in _TOOLS.items():
        if found := next(filter(re.compile(pattern).fullmatch, sorted(inside)), None):
            return f"{root} has no step of ours, but {place / found} is from {tool}. {_ADVICE}"
    return None


def _weights_among(inside: dict[str, Stat], *, is_root: bool) -> str | None:
    """A file that training wrote. A root may also hold its data, and the model to start from."""
    is_pretrained = is_root and "config.json" in inside
    for name in sorted(inside):
        is_leftover = attempts.is_shard(name)
        if inside[name].is_directory or is_leftover or _INPUT.search(name):
            continue
        is_model = _MODEL.fullmatch(name) and not is_pretrained
        if _WEIGHTS.fullmatch(name) and (is_model or not is_root or _RESUME_FILE.fullmatch(name)):
            return name
        if _ARRAYS.fullmatch(name) and (is_model or _STEP_FILE.fullmatch(name)):
            return name
    return None
