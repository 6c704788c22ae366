"""Collecting from another host, through another scheme, from above, and on hostile disks."""

import contextlib
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tensorkeep
from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults, Pause, SimulatedCrash
from tests.support.internals import attempts, collect, locate, serve
from tests.support.killing import killed_for_real
from tests.support.mounts import denied
from tests.support.runs import files_in, filled, state_at, through, unused_files, whole_steps
from tests.support.stores import read_tree, write_tree
from tests.support.trees import assert_same, flip_bit, manifest_in

pytestmark = pytest.mark.filterwarnings("ignore:.*was never closed")

OPENS = ["new_writable_file", "write_file"]


def with_other_versions(root):
    """The same files, through a scheme that spells each version its own way."""
    location = locate(root)
    plugin = location.store.plugin

    def stat(store, path):
        found = plugin.stat(store, path)
        return replace(found, version=found.version and f"other {found.version}")

    def open_file(store, path, *, version):
        return plugin.new_random_access_file(store, path, version=None)

    table = replace(plugin, stat=stat, new_random_access_file=open_file)
    return serve(table, location)


@contextlib.contextmanager
def about_to_commit(root, state, **capabilities):
    faults, pause = Faults(), Pause()
    faults.before(pause, slot=OPENS, path="*.manifest", nth=1)
    future = tensorkeep.save_async(through(faults, root, **capabilities), state)
    with pause:
        yield
    future.result()


def killed(root, save, path="*.manifest", nth=1):
    """The files that `save` leaves if it dies as it commits the `nth` file that matches `path`."""
    faults, before = Faults(), files_in(root)
    faults.before(faults.crash, slot=["commit", "write_file"], path=path, nth=nth)
    with pytest.raises(SimulatedCrash):
        save(through(faults, root))
    return files_in(root) - before


def saving(step):
    return lambda uri: tensorkeep.save(uri, state_at(step))


@contextlib.contextmanager
def ids_of_the_first_release(base):
    """Those begin with a hash of the version to replace, or with zeros, and have no kind."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attempts, "new_id", lambda *_, **__: f"{base}-{os.urandom(10).hex()}")
        patch.setattr("tensorkeep.checkpoint.save.commit.Attempt._listed_shards", lambda _: {})
        yield


@pytest.mark.parametrize("bases", [None, ("00000000", "5ca1ab1e")], ids=["now", "first release"])
def test_another_spelling_of_versions_spares_a_live_save(memory_root, bases):
    first, second = (
        map(ids_of_the_first_release, bases) if bases else [contextlib.nullcontext()] * 2
    )
    with first:
        tensorkeep.save(memory_root, state_at(1))
    with second, about_to_commit(memory_root, state_at(2)):
        garbage = collect(locate(with_other_versions(memory_root)), min_age=0)
    assert garbage.spared and not garbage.files
    assert_same(tensorkeep.load(memory_root), state_at(2))


def test_a_dead_save_goes_through_any_scheme_however_many_followed(memory_root):
    left = killed(memory_root, saving(1))
    tensorkeep.save(memory_root, state_at(2))
    left |= killed(memory_root, saving(3))
    for step in (4, 5, 6):
        tensorkeep.save(memory_root, state_at(step))
    assert collect(locate(with_other_versions(memory_root))).files.keys() == left


def test_a_save_that_commits_unconditionally_is_never_dead(memory_root):
    tensorkeep.save(memory_root, state_at(1))
    with about_to_commit(memory_root, state_at(2), conditional_commit=False):
        tensorkeep.save(memory_root, state_at(3))
        assert not collect(locate(memory_root)).files
    assert_same(tensorkeep.load(memory_root), state_at(2))


def test_a_first_release_writer_that_saw_no_version_is_spared(memory_root):
    tensorkeep.save(memory_root, state_at(1))
    with ids_of_the_first_release("00000000"), about_to_commit(memory_root, state_at(2)):
        assert not collect(locate(memory_root)).files


def test_the_first_releases_leftovers_go_once_they_have_lost(memory_root):
    with ids_of_the_first_release("00000000"):
        lost = killed(memory_root, saving(1))
        tensorkeep.save(memory_root, state_at(2))
    with ids_of_the_first_release("5ca1ab1e"):
        lost |= killed(memory_root, saving(3))
        tensorkeep.save(memory_root, state_at(4))
    with ids_of_the_first_release("0ddba115"):
        undecided = killed(memory_root, saving(5))
    garbage = collect(locate(memory_root))
    assert (garbage.files.keys(), garbage.spared.keys()) == (lost, undecided)
    tensorkeep.save(memory_root, state_at(6))
    assert not files_in(memory_root) & undecided


def test_the_shards_of_a_damaged_manifest_go_once_it_is_replaced(memory_root):
    for step in (1, 2, 3):
        tensorkeep.save(memory_root, state_at(step))
    old = files_in(memory_root) - {"tensorkeep.manifest"}
    flip_bit(manifest_in(memory_root), 70)
    tensorkeep.save(memory_root, state_at(4))
    assert collect(locate(memory_root)).files.keys() == old


def test_an_old_manifest_out_of_a_cache_frees_nothing(memory_root):
    tensorkeep.save(memory_root, state_at(1))
    old = fs.read_bytes(manifest_in(memory_root))
    tensorkeep.save(memory_root, state_at(2))
    fs.write_bytes(manifest_in(memory_root), old)
    assert not collect(locate(memory_root), no_writers=True).files


def test_an_old_index_on_a_buckets_mount_frees_no_live_shard(memory_root):
    filled(memory_root, [1])
    old = fs.read_bytes(f"{memory_root}/tensorkeep.run")
    unclaimed = killed(memory_root, lambda uri: filled(uri, [2]))
    fs.write_bytes(f"{memory_root}/tensorkeep.run", old)
    mount = locate(through(Faults(), memory_root, conditional_commit=False))
    assert collect(mount).spared.keys() == unclaimed <= files_in(memory_root)
    assert collect(mount, min_age=0).files.keys() == unclaimed


def test_runs_and_checkpoints_below_are_collected(root):
    filled(f"{root}/a/run", [1])
    left = {f"a/run/{n}" for n in killed(f"{root}/a/run", lambda uri: filled(uri, [2]))}
    for folder in ("a/b/plain", "a/run/final"):
        left |= {f"{folder}/{name}" for name in killed(f"{root}/{folder}", saving(1))}
    undecided = collect(locate(root))
    assert not undecided.files and "a/run/step_2" in undecided.spared
    assert collect(locate(root), no_writers=True).files.keys() == left
    assert not unused_files(f"{root}/a/run") and not files_in(root) & left


def test_what_cannot_be_judged_is_named(tmp_path):
    run = str(tmp_path / "run")
    left = killed(run, lambda uri: filled(uri, [1])) - {"tensorkeep.run"}
    assert len(collect(locate(f"{run}/step_1"), no_writers=True).spared) == len(left)
    (tmp_path / "above").mkdir()
    (tmp_path / "above/link").symlink_to(run)
    assert collect(locate(tmp_path / "above"), no_writers=True).spared.keys() == {"link"}
    fs.remove(f"{run}/tensorkeep.run")
    garbage = collect(locate(tmp_path), no_writers=True)
    assert not garbage.files and garbage.spared.keys() >= {f"run/{name}" for name in left}


@pytest.mark.parametrize("mode", [0, 0o555])
def test_a_folder_that_is_denied_stops_no_other(local_root, mode):
    left = {name: killed(f"{local_root}/{name}", saving(1)) for name in "abc"}
    with denied(f"{local_root}/b", mode):
        garbage = collect(locate(local_root), no_writers=True)
    assert any(name.startswith("b") for name in garbage.failed)
    assert files_in(local_root) == {f"b/{name}" for name in left["b"]}
    assert not any(name.startswith("b") for name in garbage.files)


def test_evidence_is_no_garbage(memory_root):
    tensorkeep.save(f"{memory_root}/step_1", state_at(1))
    evidence = f"{memory_root}/step_1.damaged-run-{0:020}"
    fs.remove(manifest_in(f"{memory_root}/step_1"))
    write_tree(evidence, kept := read_tree(f"{memory_root}/step_1"))
    collect(locate(memory_root), no_writers=True)
    assert read_tree(evidence) == kept


@pytest.mark.parametrize("options", [{"min_age": 0}, {"no_writers": True}], ids=str)
def test_it_needs_no_free_byte(disk_of, options):
    disk = disk_of(1 << 20)
    run, state = f"{disk}/run", {name: np.ones(10_000) for name in "abc"}
    filled(run, [1])
    killed_for_real(run, lambda uri: tensorkeep.CheckpointManager(uri).save(2, state), nth=3)
    with pytest.raises(OSError, match="No space"):
        Path(disk, "filler").write_bytes(bytes(2 << 20))
    assert not collect(locate(run), **options).failed
    assert whole_steps(run) == [1] and not unused_files(run)


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("by", ["gc", "the next save"])
def test_a_save_that_was_killed_between_files_leaves_a_full_disk_too(disk_of, by, incremental):
    disk = disk_of(1 << 20)
    run, state = f"{disk}/run", {name: np.random.rand(10_000) for name in "abc"}

    def save(uri):
        tensorkeep.CheckpointManager(uri, incremental=incremental).save(2, state)

    filled(run, [1])
    killed_for_real(run, save, nth=1, slot="new_writable_file", path="*.manifest")
    with pytest.raises(OSError, match="No space"):
        Path(disk, "filler").write_bytes(bytes(2 << 20))
    if by == "gc":
        assert not collect(locate(run), min_age=0).failed
        assert whole_steps(run) == [1]
    else:
        save(run)
        assert_same(tensorkeep.CheckpointManager(run).restore().state, state)
    assert not unused_files(run) and not list(locate(run).uploads())


@pytest.mark.parametrize("first", [False, True], ids=["restored", "deleted"])
def test_a_save_fails_if_its_shards_went_before_what_it_replaces_came_back(tmp_path, first):
    folder, backup, faults, pause = tmp_path / "model", tmp_path / "backup", Faults(), Pause()
    if not first:
        tensorkeep.save(folder, state_at(1))
        shutil.copytree(folder, backup)
    faults.after(pause, slot="commit", path="*.safetensors", nth=1)
    slow = tensorkeep.save_async(faults.mount(folder), {"w": np.ones(3)})
    with pause:
        tensorkeep.save(folder, state_at(2))
        assert collect(locate(folder)).files
        if first:
            shutil.rmtree(folder)
        else:
            shutil.copytree(backup, folder, dirs_exist_ok=True)  # It keeps the files' times.
    assert isinstance(slow.exception(), tensorkeep.FileChangedError)
    if first:
        assert not (folder / "tensorkeep.manifest").exists()
    else:
        assert_same(tensorkeep.load(folder), state_at(1))
