"""What the disk tier carries from one process to the next: writes, versions and listings."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import pytest

import tensorkeep
from tensorkeep import filesystem as fs
from tensorkeep.testing import SimulatedCrash
from tests.support.hosts import DATA, assert_is_step, not_cached, state_at, stream
from tests.support.internals import Faults, caching, folder, locate, main

WORKER = """
import sys
from tensorkeep import filesystem as fs
assert all(fs.read_bytes(f"{sys.argv[1]}/{n}") == b"%d" % n for n in range(20))
"""


@pytest.mark.parametrize(
    "options", [{}, {"compress": True}, {"incremental": True}, {"deltas": True}]
)
def test_a_restarted_job_downloads_no_tensor_data_and_restores_offline(host, options):
    for step in range(3):  # After a restart, a save reads the base of its deltas from the store.
        host.restart(cache_writes=True)
        tensorkeep.CheckpointManager(host.root, keep_last=2, **options).save(step, state_at(step))
    host.restart()
    assert_is_step(tensorkeep.CheckpointManager(host.root).restore().state, 2)
    assert host.requests() and not host.shards_read()
    host.restart(offline=True)
    assert_is_step(tensorkeep.CheckpointManager(host.root).restore().state, 2)
    assert not host.requests()


@pytest.mark.parametrize("name", ["folder", "model.safetensors"])
def test_a_plain_save_is_kept(host, name):
    host.restart(cache_writes=True)
    for step in range(2):
        tensorkeep.save(f"{host.root}/{name}", state_at(step), overwrite=True)
    for offline in (False, True):
        host.restart(offline=offline)
        assert_is_step(tensorkeep.load(f"{host.root}/{name}"), 1)
        assert not host.requests(None if offline else "read")


@pytest.mark.parametrize("write", [stream, fs.write_bytes])
@pytest.mark.parametrize("size", [0, 1 << 20, len(DATA)])
def test_a_write_is_kept_whatever_its_size(host, write, size):
    host.restart(cache_writes=True)
    write(f"{host.root}/file", DATA[:size])
    host.restart(offline=True)
    assert fs.read_bytes(f"{host.root}/file") == DATA[:size]


def test_a_write_is_not_kept_under_the_version_of_a_rival_who_replaced_it(host):
    faults = Faults()
    faults.after(lambda call: host.rival("file", b"them"), slot="write_file")
    root = faults.mount(host.root, cache={"disk_dir": host.disk, "cache_writes": True})
    fs.write_bytes(f"{root}/file", b"ours")
    assert folder.usage(host.disk).blocks == 1 and fs.read_bytes(f"{root}/file") == b"them"
    tensorkeep.configure(root.partition(":")[0], cache=None)


def test_nor_of_one_who_appended_while_our_reply_was_lost(host, gcs_server):
    def append():
        with fs.open(uri, "ab") as file:
            file.write(b"theirs")

    host.restart(cache_writes=True)
    gcs_server.inject("lose_reply", on="upload", then=append)
    fs.write_bytes(uri := f"{host.root}/file", b"ours", overwrite=False)
    host.restart(max_staleness="1h")
    assert fs.read_bytes(uri) == b"ourstheirs"


def test_a_write_that_fails_leaves_nothing(host):
    host.restart(cache_writes=True)
    host.rival("file", b"theirs")
    with pytest.raises(FileExistsError):
        fs.write_bytes(f"{host.root}/file", DATA, overwrite=False)
    with pytest.raises(KeyError), fs.open(f"{host.root}/file", "wb") as file:
        file.write(DATA * 4)
        assert folder.usage(host.disk).blocks
        raise KeyError
    assert folder.usage(host.disk).blocks == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("call", ["ftruncate", "replace", "makedirs"])
def test_a_failing_disk_never_fails_a_save(host, monkeypatch, caplog, call):
    def fail(*args, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    host.restart(cache_writes=True)
    monkeypatch.setattr(os, call, fail)
    tensorkeep.save(host.root, state_at(1))
    assert_is_step(tensorkeep.load(host.root), 1)
    assert "No space left" in caplog.text


def test_keeping_a_write_holds_none_of_it_in_memory(register, tmp_path):
    sink = fs.WritableFileOps(
        append=lambda file, data: None,
        commit=lambda file: fs.Stat(version=1),
        abort=lambda file: None,
    )
    far = fs.Capabilities(versioned_reads=True)
    slots = {"capabilities": far, "writable_file": sink, "new_writable_file": lambda *a, **k: None}
    scheme = register(replace(fs.table("memory"), new_appendable_file=None, **slots))
    tensorkeep.configure(scheme, cache={"disk_dir": tmp_path, "cache_writes": True})
    fs.write_bytes(f"{scheme}://first", b"")
    tracemalloc.start()
    fs.write_bytes(f"{scheme}://file", DATA)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    tensorkeep.configure(scheme, cache=None)
    assert peak < 200_000 and folder.usage(tmp_path).bytes > len(DATA)


def test_old_steps_are_evicted_before_the_shards_that_the_latest_shares(host):
    size = 250_000  # A megabyte for each tensor.
    host.restart(cache_writes=True, disk_max_bytes="4MB")
    manager = tensorkeep.CheckpointManager(host.root, incremental=True)
    for step in range(6):
        manager.save(step, state_at(step, size))
    assert folder.totals(host.disk).evictions
    host.restart(disk_max_bytes="4MB")
    assert_is_step(tensorkeep.CheckpointManager(host.root).restore().state, 5, size)
    assert not host.shards_read()


def test_a_fresh_worker_trusts_the_versions_that_a_listing_gave(host):
    for number in range(20):
        host.rival(str(number), b"%d" % number)
    settings = {"TENSORKEEP_CACHE_DISK_DIR": str(host.disk), "TENSORKEEP_CACHE_MAX_STALENESS": "1h"}
    host.restart()
    fs.listdir(host.root)
    for reads in (20, 0):
        host.restart()
        subprocess.run(
            [sys.executable, "-c", WORKER, host.root], env=os.environ | settings, check=True
        )
        assert len(host.requests()) == len(host.requests("read")) == reads


def test_a_remembered_version_expires_and_gives_way_to_news(host):
    uri = f"{host.root}/file"
    for learn in (
        lambda: host.restart(max_staleness="1ms"),
        lambda: fs.listdir(host.root),
        lambda: fs.write_bytes(uri, b"new"),
    ):
        host.rival("file", b"old")
        host.restart()
        fs.listdir(host.root), fs.read_bytes(uri)
        host.rival("file", b"new")
        host.restart(max_staleness="1h")
        assert fs.read_bytes(uri) == b"old" and not host.requests()
        learn()
        assert fs.read_bytes(uri) == b"new"
        host.restart(max_staleness="1h")
        assert fs.read_bytes(uri) == b"new"


@pytest.mark.parametrize("size", [-1, 100])
def test_a_listed_version_that_is_gone_and_not_cached_gives_way(host, size):
    host.rival("file", b"old")
    host.restart(max_staleness="1h")
    fs.listdir(host.root)
    host.rival("file", b"longer")
    with fs.open(f"{host.root}/file", "rb") as file:
        assert file.read(size) == b"longer"


def test_a_listing_that_our_write_overtook_is_not_trusted(host):
    host.rival("a", b"old"), host.rival("b", b"old")
    host.restart(max_staleness="1h")
    for _ in locate(host.root).files():
        fs.write_bytes(f"{host.root}/b", b"longer")
    assert fs.stat(f"{host.root}/b").size == 6
    host.restart(max_staleness="1h")
    assert fs.read_bytes(f"{host.root}/b") == b"longer"


@pytest.mark.parametrize("news", ["time", "a listing", "our own save"])
def test_a_cached_step_loads_with_no_request_until_there_is_news(host, news):
    uri = f"{host.root}/step_1"
    tensorkeep.CheckpointManager(host.root).save(1, state_at(1))
    for _ in range(2):
        host.restart(max_staleness="1h")
        assert_is_step(tensorkeep.load(uri), 1)
    assert not host.requests()
    if news != "our own save":
        host.restart(disk_dir=None)
    with tensorkeep.CheckpointManager(host.root).pin(1):
        trainer = tensorkeep.CheckpointManager(host.root)
        trainer.save(1, state_at(2), rewind=True)
        if news != "our own save":
            host.restart(max_staleness="1ms" if news == "time" else "1h")
        if news == "a listing":
            fs.listdir(host.root)
        with pytest.warns(UserWarning, match="saved again"):
            tensorkeep.load(uri)


def test_a_run_never_goes_by_remembered_versions(host, gcs_server):
    host.restart(cache_writes=True, max_staleness="inf")
    tensorkeep.CheckpointManager(host.root).save(1, state_at(1))
    host.restart(disk_dir=None)  # Another host goes on, and a shard of step 1 is lost.
    tensorkeep.CheckpointManager(host.root).save(2, state_at(2))
    fs.remove(fs.glob(f"{host.root}/step_*1/*.safetensors")[0])
    host.restart(cache_writes=True, max_staleness="inf")
    manager = tensorkeep.CheckpointManager(host.root)
    assert list(manager.follow(timeout=0)) == [1, 2]
    with pytest.raises(tensorkeep.CorruptCheckpointError):
        manager.restore(step=1)


def test_offline_serves_a_prefetched_tree_and_owns_up_to_the_rest(host):
    tree, calls = f"{host.root}/tree", []
    for name, data in {"tree/big": DATA, "tree/in/empty": b"", "other": b"x"}.items():
        host.rival(name, data)
    host.restart()
    fs.prefetch(tree, progress=lambda *counts: calls.append(counts))
    assert calls[-1] == (len(DATA), len(DATA))
    fs.stat(f"{host.root}/other")
    host.restart(offline=True)
    assert list(fs.walk(tree)) == [(tree, ["in"], ["big"]), (f"{tree}/in", [], ["empty"])]
    assert (fs.read_bytes(f"{tree}/big"), fs.read_bytes(f"{tree}/in/empty")) == (DATA, b"")
    assert fs.isdir(f"{tree}/in") and not fs.exists(f"{tree}/missing")
    unknown = f"{host.root}/unknown"
    for call in (fs.exists, fs.isdir, fs.stat, fs.listdir, fs.open, tensorkeep.load):
        with not_cached():
            call(unknown)
    for call in (
        lambda: fs.read_bytes(f"{host.root}/other"),
        lambda: fs.glob(f"{unknown}/*"),
        lambda: list(fs.walk(unknown)),
        tensorkeep.CheckpointManager(unknown).restore,
    ):
        with not_cached():
            call()
    for write in (
        lambda: stream(unknown),
        lambda: fs.open(unknown, "x"),
        lambda: fs.remove(f"{tree}/big"),
        lambda: fs.rmtree(tree),
        lambda: tensorkeep.save(unknown, state_at(1)),
        lambda: tensorkeep.CheckpointManager(unknown).save(1, state_at(1)),
    ):
        with pytest.raises(OSError, match=f"Errno {errno.EROFS}.*offline"):
            write()
    assert fs.read_bytes(f"{tree}/big") == DATA and not host.requests()


@pytest.mark.parametrize("warm", [fs.prefetch, tensorkeep.load])
@pytest.mark.parametrize("format", ["tensorkeep", "safetensors", "huggingface"])
def test_offline_loads_what_was_prefetched_or_loaded(host, warm, format):
    tensorkeep.save(uri := f"{host.root}/model", state_at(1), format=format)
    host.restart()
    warm(uri)
    host.restart(offline=True)
    assert_is_step(tensorkeep.load(uri), 1)


def test_offline_loads_the_save_that_a_steps_usual_name_last_led_to(host):
    def collector_is_killed(change):
        faults = Faults()
        faults.before(faults.crash, slot=["delete", "delete_many"])
        with pytest.raises(SimulatedCrash):
            change(tensorkeep.CheckpointManager(faults.mount(host.root)))

    uri = f"{host.root}/step_1"
    tensorkeep.CheckpointManager(host.root).save(1, state_at(1))
    host.restart()
    assert_is_step(tensorkeep.load(uri), 1)
    collector_is_killed(lambda manager: manager.delete(1))
    collector_is_killed(lambda manager: manager.save(1, state_at(2)))
    for offline in (False, True):
        host.restart(offline=offline)
        assert_is_step(tensorkeep.load(uri), 2)


def test_offline_never_starts_over_or_falls_back_for_want_of_knowledge(host):
    def restore():
        return tensorkeep.CheckpointManager(host.root).restore()

    host.restart()
    assert restore() is None
    host.restart(offline=True)
    with not_cached():
        restore()
    host.restart(disk_dir=None)
    tensorkeep.CheckpointManager(host.root).save(1, state_at(1))
    host.restart()
    restore()
    host.restart(offline=True)
    assert restore().step == 1
    with pytest.raises(OSError, match="offline"):
        tensorkeep.CheckpointManager(host.root).save(2, state_at(2))
    host.restart(disk_dir=None)
    tensorkeep.CheckpointManager(host.root).save(2, state_at(2))
    host.restart()
    assert tensorkeep.CheckpointManager(host.root).latest_step() == 2
    host.restart(offline=True)
    with not_cached():
        restore()


def test_a_prefetched_file_outlives_the_listing_that_named_it(host):
    host.rival("file", b"data")
    host.restart()
    fs.prefetch(host.root)
    fs.write_bytes(f"{host.root}/log", b"")
    host.restart(offline=True)
    assert fs.read_bytes(f"{host.root}/file") == b"data"
    with not_cached():
        fs.listdir(host.root)


def test_a_prefetched_file_needs_no_listing_to_have_been_kept(host, monkeypatch):
    host.rival("a", b"a"), host.rival("b", b"b")
    monkeypatch.setattr(caching, "MOST_LISTED", 1)
    host.restart()
    fs.prefetch(host.root)
    host.restart(offline=True)
    assert (fs.read_bytes(f"{host.root}/a"), fs.read_bytes(f"{host.root}/b")) == (b"a", b"b")


@pytest.mark.parametrize("count", [1, 30])
def test_the_cap_that_prefetch_asks_for_holds_small_files(host, count):
    for number in range(count):
        host.rival(str(number), b"%d" % number)
    host.restart(disk_max_bytes="20kB")
    with pytest.raises(OSError, match="at least") as refusal:
        fs.prefetch(host.root)
    number, unit = re.search(r"at least ([\d.]+) (\w+)", str(refusal.value)).groups()
    host.restart(disk_max_bytes=(cap := f"{float(number) + 1}{unit}"))
    fs.prefetch(host.root)
    host.restart(disk_max_bytes=cap, offline=True)
    assert all(fs.read_bytes(f"{host.root}/{n}") == b"%d" % n for n in range(count))
    assert len(fs.listdir(host.root)) == count


def test_prefetch_catches_up_with_a_run_that_moves_on(host):
    trainer, faults = tensorkeep.CheckpointManager(host.root, keep_last=1), Faults()
    trainer.save(1, state_at(1))
    faults.before(lambda call: trainer.save(2, state_at(2)), slot="new_random_access_file", nth=1)
    root = faults.mount(host.root, cache={"disk_dir": host.disk})
    fs.prefetch(root)
    tensorkeep.configure(root.partition(":")[0], cache={"offline": True})
    assert_is_step(tensorkeep.CheckpointManager(root).restore().state, 2)


def test_prefetch_refuses_what_it_cannot_keep(host):
    host.rival("file", DATA)
    with pytest.raises(ValueError, match="disk_dir"):
        fs.prefetch(host.root)
    host.restart(disk_max_bytes="1MB")
    with pytest.raises(OSError, match="disk_max_bytes"):
        fs.prefetch(host.root)
    with pytest.raises(FileNotFoundError):
        fs.prefetch(f"{host.root}/missing")
    shutil.rmtree(host.disk), host.disk.write_text("")
    host.restart()
    with pytest.warns(RuntimeWarning), pytest.raises(OSError, match="cannot be written"):
        fs.prefetch(host.root)


def test_the_command_warms_and_shows_the_totals_of_all_processes(host):
    def command(*arguments):
        line = [sys.executable, "-m", "tensorkeep", "cache", *arguments, "--json"]
        settings = os.environ | {"TENSORKEEP_CACHE_DISK_DIR": str(host.disk)}
        return json.loads(subprocess.check_output(line, env=settings))["caches"][0]

    host.restart(cache_writes=True)
    host.rival("theirs", DATA), fs.write_bytes(f"{host.root}/ours", bytes(1000))
    totals = command("warm", host.root)
    assert (totals["hits"], totals["misses"], totals["blocks"]) == (1, 3, 4)
    assert (totals["bytes_fetched"], totals["bytes_from_writes"]) == (len(DATA), 1000)
    assert fs.read_bytes(f"{host.root}/theirs") == DATA
    assert folder.totals(host.disk).bytes_served == len(DATA) + 1000


@pytest.mark.parametrize("option", ["incremental", "deltas"])
def test_the_command_warms_the_files_that_a_step_shares(host, option):
    manager = tensorkeep.CheckpointManager(host.root, **{option: True})
    manager.save(1, state_at(1)), manager.save(2, state_at(2))
    uri = manager.restore().uri
    host.restart(disk_max_bytes="100kB")
    assert main(["cache", "warm", uri]) and not host.shards_read()
    host.restart()
    assert not main(["cache", "warm", uri])
    host.restart(offline=True)
    assert_is_step(tensorkeep.load(uri), 2)
