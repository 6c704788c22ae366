"""What the things in a run are called. Nothing that these patterns miss is ever deleted."""

import os
import re

INDEX = "tensorkeep.run"
MAX_STEP = 10**18

ATTEMPT = r"run-[0-9a-f]{20}"
STEP_FOLDER = re.compile(rf"step_(0|[1-9][0-9]{{0,17}})(\.{ATTEMPT})?")
EVIDENCE_FOLDER = re.compile(rf"step_(0|[1-9][0-9]{{0,17}})\.damaged-{ATTEMPT}")
NO_ATTEMPT = f"run-{'f' * 20}"
"""For an entry that owns no file."""
SHARD = re.compile(rf"({ATTEMPT})(-[0-9]+)+\.safetensors")


def new_attempt() -> str:
    return f"run-{os.urandom(10).hex()}"


def is_attempt(text: str) -> bool:
    """Whether a manager made this id, and not a plain save."""
    return re.fullmatch(ATTEMPT, text) is not None


def attempt_of(name: str) -> str | None:
    """The attempt that wrote the file `name`, if it is a run's shard."""
    match = SHARD.fullmatch(name)
    return match[1] if match else None


def step_of(folder: str) -> int | None:
    """The step that a folder is named for, as a step or as evidence."""
    match = STEP_FOLDER.fullmatch(folder) or EVIDENCE_FOLDER.fullmatch(folder)
    return int(match[1]) if match else None


def step_folder(step: int) -> str:
    return f"step_{step}"


def spare_folder(step: int, attempt: str) -> str:
    return f"step_{step}.{attempt}"


def evidence_folder(step: int, attempt: str) -> str:
    return f"step_{step}.damaged-{attempt}"
