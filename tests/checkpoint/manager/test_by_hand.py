"""Runs whose folders somebody has deleted, copied in or replaced."""

import pytest

import tensorkeep
from tensorkeep import CheckpointManager
from tensorkeep import filesystem as fs
from tensorkeep.checkpoint.garbage import collect
from tensorkeep.filesystem.location import locate
from tests.support.runs import filled, state_at, whole_steps
from tests.support.stores import read_tree


@pytest.fixture
def run(memory_root):
    filled(f"{memory_root}/run", [10, 20])
    return f"{memory_root}/run"


@pytest.fixture
def backup(memory_root):
    filled(f"{memory_root}/backup", [20, 30])
    return f"{memory_root}/backup"


def test_a_deleted_step_is_gone_and_not_damaged(run):
    manager = CheckpointManager(run)
    fs.rmtree(f"{run}/step_20")
    with pytest.raises(FileNotFoundError, match="no step 20 here; the latest are 10"):
        manager.restore(step=20)
    with pytest.warns(UserWarning, match="step_20 was deleted"):
        assert manager.restore().step == 10
    fs.rmtree(f"{run}/step_10")
    with pytest.warns(UserWarning, match="was deleted"):
        assert manager.restore() is None
    manager.save(1, state_at(1))
    assert whole_steps(run) == [1]
    assert manager.restore().step == 1


def test_a_step_that_was_copied_in_is_pointed_out_and_never_overwritten(run, backup):
    fs.copy(f"{backup}/step_30", f"{run}/step_30")
    manager = CheckpointManager(run)
    with pytest.warns(UserWarning, match="does not list step_30") as caught:
        assert manager.restore().step == 20
    assert caught[0].filename == __file__
    with pytest.raises(FileNotFoundError, match="does not list step_30"):
        manager.restore(step=30)
    with pytest.raises(FileExistsError, match="not one of the run's"):
        manager.save(30, state_at(30, author=1))
    assert read_tree(f"{run}/step_30") == read_tree(f"{backup}/step_30")
    fs.remove(f"{run}/tensorkeep.run")
    assert manager.restore().step == 30


def test_a_step_that_was_replaced_from_a_backup_outlives_a_collection(run, backup):
    fs.rmtree(f"{run}/step_20")
    fs.copy(f"{backup}/step_20", f"{run}/step_20")
    assert not collect(locate(run), no_writers=True).files
    assert whole_steps(run) == [10, 20]


def test_a_root_that_is_one_checkpoint_is_pointed_out(memory_root):
    tensorkeep.save(memory_root, state_at(1))
    with pytest.warns(UserWarning, match="one checkpoint, not a run"):
        assert CheckpointManager(memory_root).restore() is None
