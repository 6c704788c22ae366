"""Runs on stores that hide files, refuse to delete them, or run out of room."""

import errno
import os
from dataclasses import replace
from fnmatch import fnmatch

import numpy as np
import pytest

import tensorkeep
from tensorkeep import CheckpointManager
from tensorkeep.testing import Faults, Pause
from tests.support.internals import collect, locate, serve
from tests.support.internals import load_versions as presence
from tests.support.killing import killed_for_real
from tests.support.mounts import denied
from tests.support.runs import damage, filled, state_at, through, unused_files, whole_steps
from tests.support.stores import read_tree
from tests.support.trees import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*was never closed")

FILES = ["*/step_2/*.manifest", "*/step_2/*.safetensors"]


class Mount:
    """A view of `root` that has cached some names as missing, in look-ups or in listings too."""

    def __init__(self, root):
        self.unfound = self.unlisted = ""
        location = locate(root)
        plugin = location.store.plugin

        def hiding(op):
            def look_up(store, path, **options):
                if fnmatch(path, self.unfound):
                    raise FileNotFoundError(path)
                return op(store, path, **options)

            return look_up

        def listing(*args, **options):
            return [e for e in plugin.list(*args, **options) if not fnmatch(e[0], self.unlisted)]

        stat, opener = hiding(plugin.stat), hiding(plugin.new_random_access_file)
        table = replace(plugin, stat=stat, new_random_access_file=opener, list=listing)
        self.uri = serve(table, location)


@pytest.fixture
def mount(local_root, monkeypatch):
    monkeypatch.setattr(presence, "sleep", lambda seconds: None)
    filled(local_root, [1, 2])
    return Mount(local_root)


@pytest.mark.parametrize("pattern", FILES)
def test_restore_waits_for_a_file_that_is_listed(mount, monkeypatch, pattern):
    mount.unfound = pattern
    monkeypatch.setattr(presence, "sleep", lambda seconds: setattr(mount, "unfound", ""))
    assert CheckpointManager(mount.uri).restore().step == 2


@pytest.mark.parametrize("pattern", FILES)
def test_a_listed_file_that_stays_hidden_is_no_damage(local_root, mount, pattern):
    mount.unfound, manager = pattern, CheckpointManager(mount.uri, keep_last=5)
    with pytest.raises(OSError, match="cached as missing"):
        manager.restore()
    manager.save(3, state_at(3))
    assert whole_steps(local_root) == [1, 2, 3]


@pytest.mark.parametrize("pattern", FILES)
def test_a_step_whose_file_turns_up_is_not_set_aside(local_root, mount, pattern):
    mount.unfound = mount.unlisted = pattern
    manager = CheckpointManager(mount.uri)
    with pytest.warns(UserWarning, match="Passing over step 2"):
        assert manager.restore().step == 1
    mount.unlisted = ""
    manager.save(3, state_at(3))
    assert whole_steps(local_root) == [1, 2, 3]


def test_a_folder_that_a_listing_omits_stays_a_step(local_root, mount):
    mount.unlisted = "*/step_2"
    filled(mount.uri, [3], keep_last=5)
    assert whole_steps(local_root) == [1, 2, 3]


def test_a_folder_that_was_wholly_out_of_sight_keeps_its_files(local_root, mount):
    mount.unfound = mount.unlisted = "*/step_2"
    filled(mount.uri, [3], keep_last=5)
    assert_same(tensorkeep.load(f"{local_root}/step_2"), state_at(2))


def test_a_collector_that_is_told_of_no_manifest_deletes_nothing(local_root, mount):
    tensorkeep.save(f"{local_root}/final", state_at(9))
    mount.unfound, before = "*/final/*.manifest", read_tree(local_root)
    assert "final" in collect(locate(mount.uri), no_writers=True).failed
    assert read_tree(local_root) == before


def test_a_second_host_that_looked_too_early_restores_the_latest(cached_share):
    filled(cached_share.server, [1])
    assert not os.path.exists(cached_share.second / "step_2")
    filled(cached_share.server, [2])
    manager = CheckpointManager(cached_share.second, keep_last=5)
    assert manager.restore().step == 2
    manager.save(3, state_at(3))
    assert whole_steps(str(cached_share.server)) == [1, 2, 3]


@pytest.mark.parametrize("mode", [0, 0o555])
@pytest.mark.parametrize("incremental", [False, True])
def test_retention_carries_on_past_a_step_that_is_protected(local_root, mode, incremental):
    manager = filled(local_root, [1, 2], keep_last=2, incremental=incremental)
    with denied(f"{local_root}/step_1", mode), pytest.warns(UserWarning, match="step_1"):
        for step in range(3, 7):
            manager.save(step, state_at(step))
    assert sorted(n for n in os.listdir(local_root) if "step" in n) == [
        "step_1",
        "step_5",
        "step_6",
    ]
    assert len(unused_files(local_root)) == 2
    assert_same(tensorkeep.load(f"{local_root}/step_1"), state_at(1))
    manager.save(7, state_at(7))
    assert not unused_files(local_root)


def test_retention_carries_on_past_one_pooled_shard(memory_root):
    faults = Faults()
    manager = filled(through(faults, memory_root), [1], keep_last=1, incremental=True)
    stuck = min(name for name in read_tree(memory_root) if "pool" in name)
    faults.before(PermissionError("held"), slot="delete", path=f"*/{stuck}")
    with pytest.warns(UserWarning, match="held"):
        for step in (2, 3):
            manager.save(step, {"w": np.full(9, step)})
    assert unused_files(memory_root) == {stuck}
    faults.reset()
    manager.save(4, state_at(4))
    assert not unused_files(memory_root)


def test_retention_and_gc_need_not_list_uploads(local_root):
    faults = Faults()
    uri = faults.mount(local_root)
    manager = filled(uri, [1], keep_last=1)
    faults.before(PermissionError("no ListBucketMultipartUploads"), slot="list_uploads")
    faults.before(OSError(errno.EIO, "once"), slot="commit", path="*.safetensors", nth=1)
    with pytest.warns(UserWarning, match="ListBucketMultipartUploads"), pytest.raises(OSError):
        manager.save(2, state_at(2))
    manager.save(3, state_at(3))
    assert whole_steps(local_root) == [3] and not unused_files(local_root)
    assert "ListBucketMultipartUploads" in str(collect(locate(uri)).failed)


def test_a_damaged_step_that_cannot_be_moved_stops_no_later_save(local_root):
    manager = filled(local_root, [1, 2])
    damage(local_root, 2)
    with pytest.warns(UserWarning, match="Passing over"):
        manager.restore()
    with denied(f"{local_root}/step_2", 0o555), pytest.warns(UserWarning, match="set aside"):
        manager.save(3, state_at(3))
    manager.save(4, state_at(4))
    assert whole_steps(local_root) == [1, 3, 4] and not unused_files(local_root)


def big(step):
    return {name: np.full(1 << 15, step * 10 + n) for n, name in enumerate("abcd")}  # 1 MiB


@pytest.mark.parametrize("next_step", [25, 30, 31])
@pytest.mark.parametrize("incremental", [False, True])
def test_room_for_one_more_step_is_enough_after_a_killed_save(disk_of, incremental, next_step):
    root = f"{disk_of(3500 << 10)}/run"
    options = {"keep_last": 2, "incremental": incremental}
    for step in (10, 20):
        CheckpointManager(root, **options).save(step, big(step))
    killed_for_real(root, lambda uri: CheckpointManager(uri, **options).save(30, big(30)), nth=4)
    manager, reports = CheckpointManager(root, **options), []
    manager.save(next_step, big(next_step), progress=lambda *report: reports.append(report))
    assert manager.steps() == [20, next_step] and not unused_files(root)
    assert_same(manager.restore().state, big(next_step))
    assert reports == sorted(reports) and reports[-1] == (1 << 20, 1 << 20)


def test_a_disk_that_is_simply_too_small_keeps_its_steps(disk_of):
    manager = CheckpointManager(root := f"{disk_of(1500 << 10)}/run", keep_last=1)
    manager.save(1, big(1))
    with pytest.raises(OSError, match="No space"):
        manager.save(2, big(2))
    assert manager.restore().step == 1 and not unused_files(root)


def test_an_overtaken_writer_on_a_full_disk_spares_its_successor(memory_root):
    old, new, old_pause, new_pause = Faults(), Faults(), Pause(), Pause()
    old.before(old_pause, slot="commit", path="*.safetensors", nth=1)
    old.before(OSError(errno.ENOSPC, "full"), slot="commit", path="*.safetensors")
    new.before(new_pause, slot="commit", path="*.manifest", nth=1)
    overtaken = CheckpointManager(old.mount(memory_root)).save_async(1, state_at(1))
    with old_pause:
        successor = CheckpointManager(new.mount(memory_root)).save_async(1, state_at(1, author=1))
        new_pause.__enter__()
    with new_pause:
        assert isinstance(overtaken.exception(), tensorkeep.FileChangedError)
    successor.result()
    assert tensorkeep.load(f"{memory_root}/step_1")["author"] == 1
