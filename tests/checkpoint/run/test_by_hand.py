"""Runs whose folders somebody has deleted, copied in, replaced or linked."""

import os

import pytest

import tensorkeep
from tensorkeep import CheckpointManager
from tensorkeep import filesystem as fs
from tests.support.internals import collect, locate
from tests.support.runs import damage, filled, state_at, whole_steps
from tests.support.stores import read_tree
from tests.support.trees import assert_same, shards_in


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


@pytest.mark.parametrize("incremental", [False, True])
def test_a_copy_of_the_runs_own_step_is_never_overwritten(memory_root, incremental):
    manager = filled(memory_root, [1], incremental=incremental)
    fs.copy(f"{memory_root}/step_1", f"{memory_root}/step_20")
    with pytest.raises(FileExistsError, match="not one of the run's"):
        manager.save(20, state_at(20))
    assert_same(tensorkeep.load(f"{memory_root}/step_20"), state_at(1))


def test_steps_with_leading_zeros_are_pointed_out(root):
    tensorkeep.save(f"{root}/step_00100", state_at(100))
    with pytest.raises(ValueError, match=r"step_00100.*leading zeros"):
        CheckpointManager(root).restore()
    with pytest.raises(FileNotFoundError, match="such as 'step_00100'") as caught:
        tensorkeep.load(root)
    assert "CheckpointManager" not in str(caught.value)
    fs.rename(f"{root}/step_00100", f"{root}/step_100")
    assert CheckpointManager(root).restore().step == 100


def test_a_single_file_is_no_run(root):
    tensorkeep.save(f"{root}/model.safetensors", state_at(1))
    with pytest.raises(ValueError, match="is a file"):
        CheckpointManager(f"{root}/model.safetensors").restore()


@pytest.mark.filterwarnings("error")
def test_an_unlisted_manifest_without_its_shards_is_not_worth_a_word(run, backup):
    fs.copy(f"{backup}/step_30", f"{run}/step_30")
    fs.remove(shards_in(f"{run}/step_30")[0])
    assert CheckpointManager(run).restore().step == 20


def test_a_step_that_was_replaced_from_a_backup_outlives_a_collection(run, backup):
    fs.rmtree(f"{run}/step_20")
    fs.copy(f"{backup}/step_20", f"{run}/step_20")
    assert not collect(locate(run), no_writers=True).files
    assert whole_steps(run) == [10, 20]


def test_a_root_that_is_one_checkpoint_is_pointed_out(memory_root):
    tensorkeep.save(memory_root, state_at(1))
    with pytest.raises(ValueError, match="one checkpoint, not a run"):
        CheckpointManager(memory_root).restore()


def test_an_incremental_step_opens_through_a_link_from_outside_its_run(tmp_path):
    filled(tmp_path / "run", [1, 2], incremental=True)
    filled(tmp_path / "other", [1], incremental=True)
    for link in (tmp_path / "best", tmp_path / "other/best"):
        link.symlink_to(tmp_path / "run/step_2")
        assert_same(tensorkeep.load(link), state_at(2))


def test_an_incremental_step_may_be_moved_away_and_linked_back(tmp_path):
    manager = filled(tmp_path / "run", [1], incremental=True)
    os.symlink((tmp_path / "run/step_1").rename(tmp_path / "moved"), tmp_path / "run/step_1")
    assert_same(manager.restore().state, state_at(1))


def test_an_incremental_step_that_was_copied_out_says_what_it_lacks(memory_root):
    filled(f"{memory_root}/run", [1], incremental=True)
    fs.copy(f"{memory_root}/run/step_1", f"{memory_root}/alone")
    with pytest.raises(tensorkeep.CorruptCheckpointError, match="taken out of its run"):
        tensorkeep.load(f"{memory_root}/alone")


@pytest.mark.filterwarnings("ignore:Passing over")
@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_run_that_starts_from_a_link_leaves_the_other_runs_step_alone(tmp_path, is_damaged):
    first, fork = str(tmp_path / "first"), str(tmp_path / "fork")
    filled(first, [10])
    if is_damaged:
        damage(first, 10)
    before = read_tree(first)
    os.mkdir(fork)
    os.symlink(f"{first}/step_10", f"{fork}/step_10")
    manager = CheckpointManager(fork, keep_last=1)
    with pytest.raises(FileExistsError, match="remove the link"):
        manager.save(10, state_at(10, author=1), rewind=True)
    assert manager.steps() == [10]
    manager.save(20, state_at(20))
    manager.save(30, state_at(30))
    collect(locate(fork), no_writers=True)
    assert whole_steps(fork) == [30]
    assert read_tree(first) == before
