"""The names of a run's index and folders. No folder with another kind of name is ever touched."""

import re

from ..format import attempts

INDEX = "tensorkeep.run"
SCORES = "tensorkeep.scores"
MAX_STEP = 10**18

STEP_FOLDER = re.compile(rf"step_(0|[1-9][0-9]{{0,17}})(\.{attempts.RUN_ID})?")
EVIDENCE_FOLDER = re.compile(rf"step_(0|[1-9][0-9]{{0,17}})\.damaged-{attempts.RUN_ID}")
SPARE_MARK = ".run-"
"""What follows `step_N` in the name of each of its spare folders."""
NO_ATTEMPT = f"run-{'f' * 20}"
"""The attempt id of an entry that owns no file."""


def step_of(folder: str) -> int | None:
    """The step that a folder is named for, as a step or as evidence."""
    match = STEP_FOLDER.fullmatch(folder) or EVIDENCE_FOLDER.fullmatch(folder)
    return int(match[1]) if match else None


def step_folder(step: int) -> str:
    return f"step_{step}"


def spare_folder(step: int, attempt: str) -> str:
    """Used while `step_N` is locked, since a collector may still delete the manifest there."""
    return f"step_{step}.{attempt}"


def evidence_folder(step: int, attempt: str) -> str:
    return f"step_{step}.damaged-{attempt}"
