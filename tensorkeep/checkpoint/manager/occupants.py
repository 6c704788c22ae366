"""What a root without steps holds instead, which its owner may have hoped to resume from."""

import contextlib
import re
from collections import deque
from collections.abc import Collection

from ...filesystem import Stat
from ...filesystem.files import is_link
from ...filesystem.location import Location
from ...filesystem.store import Caching
from .. import attempts, manifest
from . import names

# By the names of their files and folders. A tool comes before those whose files it also writes.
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
_MODEL = r"model|weights|params|ckpt|checkpoint"
# Logs and data sets have the later suffixes too, so there the name has to speak of a model.
_WEIGHTS = re.compile(
    r".*\.(safetensors|pt|pth|pth\.tar|ckpt|keras|gguf)|checkpoint_[0-9]+"
    rf"|.*({_MODEL}).*\.(bin|h5|hdf5|msgpack|npy|npz|pkl|tar)",
    re.IGNORECASE,
)
# Only these are looked into, so that a root may also hold logs, data sets and a base model.
_CHECKPOINT_FOLDER = re.compile(
    r"[0-9]+|.*(checkpoint|ckpt|chkpt|snapshot).*|.*(step|epoch|iter|iteration|version)[-_=]?[0-9].*"
    r"|model[-_][0-9]+|lightning_logs|weights|default|best|last|latest|final",
    re.IGNORECASE,
)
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
    pending = deque([""])
    for _ in range(_MOST_FOLDERS):
        if not pending:
            break
        folder = pending.popleft()
        inside = dict((root / folder).children()) if folder else children
        place = root / folder if folder else root
        if reason := _why_ours(root, folder, inside) or _why_theirs(root, place, inside):
            return reason
        loose = loose or next((place / n for n in sorted(inside) if _is_loose(n, inside[n])), None)
        pending += [
            f"{folder}/{name}" if folder else name
            for name in sorted(inside, reverse=True)
            if inside[name].is_directory and _CHECKPOINT_FOLDER.fullmatch(name)
        ]
    return f"{root} has no step, but it has the weights file {loose}. {_ADVICE}" if loose else None


def _why_no_folder(root: Location) -> str | None:
    with contextlib.suppress(PermissionError):  # Access may begin only below a run.
        stat = root.find(Caching.REFRESH)
        if stat and not stat.is_directory:
            return f"{root} is a file, not a run of steps; if it is one checkpoint, load it"
        if stat is None and is_link(root):
            return f"{root} is a link to nothing, so its steps may be on a disk that is not mounted"
    return None


def _why_ours(root: Location, folder: str, inside: Collection[str]) -> str | None:
    if not folder or names.step_of(folder) is not None:  # The index has spoken for those.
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


def _is_loose(name: str, stat: Stat) -> bool:
    is_leftover = names.attempt_of(name) or attempts.attempt_of(name)
    return not (stat.is_directory or is_leftover) and bool(_WEIGHTS.fullmatch(name))
