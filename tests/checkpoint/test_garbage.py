"""Collecting leftovers, beside writers that are dead, slow or alive."""

import pytest

import tensorkeep
from tensorkeep import CheckpointManager
from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults, Pause, SimulatedCrash
from tests.support.internals import collect, locate
from tests.support.runs import (
    damage,
    files_in,
    filled,
    state_at,
    through,
    unused_files,
    whole_steps,
)
from tests.support.stores import read_tree, write_tree
from tests.support.trees import assert_same, flip_bit, manifest_in

WRITES = ["commit", "write_file"]


def die_in(root, save):
    """Crash with one shard stored and, where the store shows them, another unfinished."""
    faults = Faults()
    faults.before(faults.crash, slot=WRITES, path="*.safetensors", nth=2)
    with pytest.raises(SimulatedCrash):
        save(through(faults, root))


def test_a_dead_save_goes_once_another_has_committed(root):
    tensorkeep.save(root, state_at(1))
    write_tree(root, {"config.json": b"{}", "model.safetensors": b"mine"})
    before = files_in(root)
    die_in(root, lambda uri: tensorkeep.save(uri, state_at(2)))
    left = files_in(root) - before
    undecided = collect(locate(root))
    assert (undecided.files, undecided.spared.keys()) == ({}, left)

    tensorkeep.save(root, state_at(3))
    everything = files_in(root)
    planned = collect(locate(root), dry_run=True)
    assert (planned.files.keys(), files_in(root)) == (left, everything)
    assert collect(locate(root)) == planned
    assert files_in(root) == everything - left
    assert not list(locate(root).uploads())
    assert_same(tensorkeep.load(root), state_at(3))


def test_the_word_that_nobody_writes_clears_a_save_that_never_finished(local_root):
    die_in(local_root, lambda uri: tensorkeep.save(uri, state_at(1)))
    assert collect(locate(local_root)).uploads == []
    garbage = collect(locate(local_root), no_writers=True)
    assert (len(garbage.files), len(garbage.uploads)) == (1, 1)
    assert fs.listdir(local_root) == list(locate(local_root).uploads()) == []


def test_a_live_plain_save_keeps_its_shards_however_old(root):
    tensorkeep.save(root, state_at(1))
    faults, pause = Faults(), Pause()
    faults.before(pause, slot=["new_writable_file", "write_file"], path="*.manifest", nth=1)
    future = tensorkeep.save_async(through(faults, root), state_at(2))
    with pause:
        assert collect(locate(root), min_age=0).files == {}
    future.result()
    assert_same(tensorkeep.load(root), state_at(2))


def test_an_unreadable_manifest_blocks_collection(memory_root):
    tensorkeep.save(memory_root, state_at(1))
    flip_bit(manifest_in(memory_root), 70)
    garbage = collect(locate(memory_root), no_writers=True)
    assert not garbage.files
    assert "unreadable" in garbage.spared.popitem()[1]


@pytest.mark.parametrize("loses_index", [False, True])
def test_an_unreadable_step_keeps_its_pooled_shards(memory_root, loses_index):
    filled(memory_root, [1, 4], incremental=True)
    flip_bit(manifest_in(f"{memory_root}/step_1"), 70)
    if loses_index:
        fs.remove(f"{memory_root}/tensorkeep.run")
    filled(memory_root, [8], incremental=True)
    collect(locate(memory_root), no_writers=True)
    flip_bit(manifest_in(f"{memory_root}/step_1"), 70)
    assert whole_steps(memory_root) == [1, 4, 8]


@pytest.mark.parametrize("incremental", [False, True])
def test_a_runs_dead_writer_goes_by_age(root, incremental):
    filled(root, [1], incremental=incremental)
    die_in(root, lambda uri: filled(uri, [4], incremental=incremental))
    before = read_tree(root)
    assert collect(locate(root)).spared.keys() == {"step_4"}
    planned = collect(locate(root), min_age=0, dry_run=True)
    assert read_tree(root) == before
    assert planned.files and all(len(before[n]) == size for n, size in planned.files.items())
    assert collect(locate(root), min_age=0) == planned
    assert whole_steps(root) == [1]
    assert not unused_files(root)


def test_a_writer_that_sleeps_and_is_collected_fails(root):
    faults, pause = Faults(), Pause()
    sleeper = filled(through(faults, root), [1], keep_last=1, incremental=True)
    faults.after(pause, slot=WRITES, path="*.safetensors", nth=1)
    sleeper.save_async(4, state_at(4))
    with pause:
        assert collect(locate(root), min_age=0).files
    with pytest.raises(tensorkeep.FileChangedError, match="took it for dead"):
        sleeper.wait()
    assert whole_steps(root) == [1]
    assert not unused_files(root)


@pytest.mark.parametrize("name", ["*.safetensors", "*.manifest", "*.run"])
def test_a_writer_whose_upload_is_aborted_learns_why(local_root, name):
    faults = Faults()
    manager = filled(through(faults, local_root), [1])
    nth = 2 if name == "*.run" else 1  # The commit, which follows the claim.
    faults.before(
        lambda _: collect(locate(local_root), no_writers=True), slot="commit", path=name, nth=nth
    )
    with pytest.raises(tensorkeep.FileChangedError, match="took it for dead"):
        manager.save(2, state_at(2))
    assert whole_steps(local_root) == [1]


def test_a_store_without_conditions_has_no_writer_revoked(memory_root):
    faults, pause = Faults(), Pause()
    weak = through(faults, memory_root, conditional_commit=False)
    manager = filled(weak, [1])
    faults.after(pause, slot="commit", path="*.manifest", nth=1)
    manager.save_async(2, state_at(2))
    with pause:
        assert collect(locate(weak), min_age=0).files == {}
    manager.wait()
    assert whole_steps(memory_root) == [1, 2]


def test_a_step_from_a_backup_and_a_step_on_its_own_are_left_alone(memory_root):
    manager = filled(memory_root, [1], keep_last=1)
    backup = read_tree(f"{memory_root}/step_1")
    manager.save(2, state_at(2))
    write_tree(f"{memory_root}/step_1", backup)
    for uri in (memory_root, f"{memory_root}/step_2"):
        assert collect(locate(uri), no_writers=True).files == {}
    assert CheckpointManager(memory_root).restore().step == 2


@pytest.mark.parametrize("incremental", [False, True])
def test_a_manifest_that_arrived_after_its_step_was_retired_goes(memory_root, incremental):
    manager = filled(through(Faults(), memory_root), [1], keep_last=1, incremental=incremental)
    late = fs.read_bytes(manifest_in(f"{memory_root}/step_1"))
    manager.save(2, state_at(2))
    fs.write_bytes(manifest_in(f"{memory_root}/step_1"), late)
    assert collect(locate(memory_root), min_age=0).files == {}
    collect(locate(memory_root), no_writers=True)
    assert whole_steps(memory_root) == [2]
    assert not unused_files(memory_root)


def test_unreadable_evidence_holds_only_its_own_pooled_shards(memory_root):
    manager = filled(memory_root, [1, 2], incremental=True)
    flip_bit(manifest_in(f"{memory_root}/step_2"), 70)
    with pytest.warns(UserWarning, match="Passing over"):
        manager.restore()
    manager.save(2, state_at(2))
    stray = f"tensorkeep.pool/run-{'0' * 20}-00000.safetensors"
    write_tree(memory_root, {stray: b"dead"})
    assert collect(locate(memory_root)).files.keys() == {stray}


def test_retiring_a_step_spares_its_copy_in_a_dead_writers_folder(memory_root):
    manager = filled(memory_root, [1], keep_last=1)
    die_in(memory_root, lambda uri: filled(uri, [20]))
    write_tree(f"{memory_root}/step_20", read_tree(f"{memory_root}/step_1"))
    manager.save(21, state_at(21))
    assert manager.steps() == [21]
    assert_same(tensorkeep.load(f"{memory_root}/step_20"), state_at(1))


def with_a_damaged_step(root):
    """A manager whose next save sets step 2 aside, and that step's files from before the damage."""
    manager = filled(root, [1, 2])
    backup = read_tree(f"{root}/step_2")
    damage(root, 2)
    with pytest.warns(UserWarning, match="Passing over"):
        manager.restore()
    return manager, backup


@pytest.mark.parametrize("next_step", [2, 3])
def test_a_shard_that_arrived_after_its_step_was_set_aside_goes(root, next_step):
    manager, _ = with_a_damaged_step(root)
    moved = read_tree(f"{root}/step_2")
    manager.save(next_step, state_at(next_step))
    before = read_tree(root)
    write_tree(f"{root}/step_2", {n: data for n, data in moved.items() if "safetensors" in n})
    assert collect(locate(root), min_age=0).files == {}  # A backup may be on its way.
    collect(locate(root), no_writers=True)
    assert read_tree(root) | {"tensorkeep.run": b""} == before | {"tensorkeep.run": b""}


def test_a_backup_of_a_step_that_was_set_aside_stays(root):
    manager, backup = with_a_damaged_step(root)
    manager.save(3, state_at(3))
    write_tree(f"{root}/step_2", backup)
    write_tree(*fs.glob(f"{root}/step_2.damaged-*"), backup)  # So that no byte tells them apart.
    assert collect(locate(root), no_writers=True).files == {}
    assert_same(tensorkeep.load(f"{root}/step_2"), state_at(2))


@pytest.mark.parametrize("is_lacking", [False, True])
def test_a_sound_shard_stays_if_the_evidence_has_it_damaged_or_lacks_it(root, is_lacking):
    manager, backup = with_a_damaged_step(root)
    manager.save(3, state_at(3))
    if is_lacking:
        fs.remove(*fs.glob(f"{root}/step_2.damaged-*/*.safetensors"))
    write_tree(f"{root}/step_2", {n: data for n, data in backup.items() if "safetensors" in n})
    assert collect(locate(root), no_writers=True).files == {}


def test_a_shard_that_arrives_again_while_it_is_set_aside_is_moved_too(memory_root):
    faults = Faults()
    root = through(faults, memory_root)
    manager, backup = with_a_damaged_step(root)
    first = min(backup)
    faults.before(
        lambda _: write_tree(f"{memory_root}/step_2", {first: backup[first]}),
        slot="new_random_access_file",
        path=f"*/step_2/{first}",
        nth=1,
    )
    manager.save(3, state_at(3))
    [evidence] = fs.glob(f"{memory_root}/step_2.damaged-*")
    assert read_tree(evidence) == backup
    assert not unused_files(memory_root)


def test_what_is_no_folder_is_refused(root):
    with pytest.raises(FileNotFoundError):
        collect(locate(root))
    fs.write_bytes(f"{root}/file", b"")
    with pytest.raises(NotADirectoryError):
        collect(locate(f"{root}/file"))
