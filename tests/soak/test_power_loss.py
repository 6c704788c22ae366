"""A power cut between any two system calls leaves the old or the new, and the new once saved."""

import contextlib
import itertools
import tempfile
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import tensorkeep
from tests.support.internals import locate
from tests.support.trees import assert_same

from .contents import Contents
from .disk import Disk, reboot
from .syscalls import intercepted

CONTENTS = Contents(shared=True)


def number_of(state):
    assert_same(state, CONTENTS.state(state["number"]))
    return state["number"]


class Checkpoint:
    def __init__(self, name):
        self._name = name

    def write(self, root, number):
        tensorkeep.save(root / self._name, CONTENTS.state(number))

    def read(self, root):
        with contextlib.suppress(FileNotFoundError):
            return number_of(tensorkeep.load(root / self._name))


class Run:
    def __init__(self, **options):
        self._options = options

    def write(self, root, number):
        """Saves 10 and 11 go back to the steps of 0 and 1."""
        manager = tensorkeep.CheckpointManager(root / "run", keep_last=2, **self._options)
        manager.save(number % 10, CONTENTS.state(number), rewind=number >= 10)

    def read(self, root):
        manager = tensorkeep.CheckpointManager(root / "run")
        return [number_of(manager.restore(step=step).state) for step in manager.steps()]


FOLDER, FILE = Checkpoint("new/folder"), Checkpoint("new/file.safetensors")
# The subject, the saves before, the save under test, and what may be found: the last once saved.
CASES = {
    "first save": (FOLDER, [], 1, [None, 1]),
    "overwrite": (FOLDER, [1], 2, [1, 2]),
    "first file": (FILE, [], 1, [None, 1]),
    "file overwrite": (FILE, [1], 2, [1, 2]),
    "first step": (Run(), [], 1, [[], [1]]),
    "retiring step": (Run(), [1, 2], 3, [[1, 2], [2, 3]]),
    "incremental step": (Run(incremental=True), [1, 2], 3, [[1, 2], [2, 3]]),
    "rewind": (Run(), [1, 2], 11, [[1, 2], [11, 2], [11]]),
}
# The syncs that no checkpoint needs, all of directories. A plugin cannot tell them from the rest.
SPARE_SYNCS = {
    # The last shard's covers both.
    "first save": ["new/folder/"],
    "first file": [],
    # A claim only fences writers, and none outlives a power cut. A step's shards count only once
    # the index lists it, by when its manifest's sync has covered them. Trash can be emptied twice.
    "retiring step": ["run/", "run/step_3/", "run/step_3/", "run/"],
}


@pytest.fixture(autouse=True)
def several_shards_in_turn(tmp_path, monkeypatch):
    store = locate(tmp_path).store
    limits = replace(store.capabilities, request_size=8192, concurrency=1)
    monkeypatch.setattr(store, "capabilities", limits)


def found_in(tree, subject, scratch):
    with tempfile.TemporaryDirectory(dir=scratch) as place, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        reboot(tree, root := Path(place, "root"))
        try:
            return subject.read(root)
        except (tensorkeep.CorruptCheckpointError, UserWarning) as error:
            return error


def record(case, scratch, *, skipped_sync=None, prepare=lambda root: None):
    """Returns the disk, and the trees that could be left once the save has returned."""
    subject, earlier, number, _ = CASES[case]
    root = Path(tempfile.mkdtemp(dir=scratch))
    for old in earlier:
        subject.write(root, old)
    with contextlib.closing(Disk(root, skipped_sync=skipped_sync)) as disk:
        prepare(root)
        with intercepted(disk.handle):
            subject.write(root, number)
        return disk, disk.after_power_cut()


def losses(case, scratch, disk, finally_left):
    subject, *_, allowed = CASES[case]
    find = partial(found_in, subject=subject, scratch=scratch)
    return itertools.chain(
        (found for found in map(find, finally_left) if found != allowed[-1]),
        (found for found in map(find, disk.survivors - finally_left) if found not in allowed),
    )


@pytest.mark.parametrize("case", CASES)
def test_a_power_cut_leaves_the_old_or_the_new(case, tmp_path):
    subject, *_, allowed = CASES[case]
    disk, finally_left = record(case, tmp_path)
    found = [found_in(tree, subject, tmp_path) for tree in disk.survivors]
    assert set(map(str, found)) == set(map(str, allowed))
    assert all(found_in(tree, subject, tmp_path) == allowed[-1] for tree in finally_left)


@pytest.mark.parametrize("case", ["first save", "first file"])
def test_a_folder_that_somebody_else_has_just_made_lasts_too(case, tmp_path):
    recording = record(
        case, tmp_path, prepare=lambda root: (root / "new/folder").mkdir(parents=True)
    )
    assert not list(losses(case, tmp_path, *recording))


@pytest.mark.parametrize("case", SPARE_SYNCS)
def test_without_any_other_sync_a_checkpoint_is_lost(case, tmp_path):
    def is_spare(number):
        recording = record(case, tmp_path, skipped_sync=number)
        return not list(itertools.islice(losses(case, tmp_path, *recording), 1))

    disk, _ = record(case, tmp_path)
    assert [path for n, path in enumerate(disk.syncs) if is_spare(n)] == SPARE_SYNCS[case]
