import errno
import io
import math
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import tensorkeep
from benchmarks.meddler import meddling
from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults, Pause
from tests.support.internals import commit, locate, serve
from tests.support.stores import read_tree
from tests.support.trees import assert_same, shards_in

MANIFEST = "*tensorkeep.manifest"
COMMITS = ("commit", "write_file")


def version(number, size=1000):
    return {"a": np.full(size, number), "b": np.full(size, -number), "step": number}


def with_capabilities(uri, **capabilities):
    location = locate(uri)
    plugin = location.store.plugin
    changed = replace(plugin, capabilities=replace(plugin.capabilities, **capabilities))
    return serve(changed, location, cache={"block_size": 0})


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_a_crash_at_any_call_leaves_the_old_or_the_new(root, name):
    uri, faults, outcomes = f"{root}/{name}", Faults(), set()
    faulty = faults.mount(with_capabilities(uri, request_size=4096))
    tensorkeep.save(uri, version(1))
    for crash in faults.crash_everywhere(lambda: tensorkeep.save(faulty, version(2))):
        loaded = tensorkeep.load(uri)
        assert_same(loaded, version(loaded["step"]), crash)
        outcomes.add(loaded["step"])
        tensorkeep.save(uri, version(1))
    assert outcomes == {1, 2}


def test_a_killed_writer_loses_nothing_that_it_acknowledged(local_root):
    program = """if True:
        import itertools, sys, numpy as np, tensorkeep
        for step in itertools.count(int(sys.argv[2])):
            arrays = [np.full(700_000, step) for _ in range(3)]
            tensorkeep.save(sys.argv[1], {"arrays": arrays, "step": step})
            print(step, flush=True)
    """
    for first, delay in enumerate((0, 0.004, 0.015)):
        command = [sys.executable, "-c", program, local_root, str(first * 1000)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            acknowledged = int(writer.stdout.readline())
            threading.Event().wait(delay)  # Moves the kill to another phase of the next save.
            writer.kill()
            acknowledged = max([acknowledged, *map(int, writer.stdout)])
        assert writer.returncode == -signal.SIGKILL
        loaded = tensorkeep.load(local_root)
        assert loaded["step"] in (acknowledged, acknowledged + 1)
        assert_same(loaded["arrays"], [np.full(700_000, loaded["step"])] * 3)


def test_an_overwrite_deletes_its_old_shards_and_nothing_else(root):
    theirs = {"notes.txt": b"keep", "model.safetensors": b"keep", "logs/1.txt": b"keep"}
    for name, data in theirs.items():
        fs.write_bytes(f"{root}/{name}", data)
    tensorkeep.save(root, version(1))
    before = set(shards_in(root))
    tensorkeep.save(root, version(2))
    assert before & set(shards_in(root)) == {f"{root}/model.safetensors"}
    assert len(shards_in(root)) == len(before)
    assert {name: fs.read_bytes(f"{root}/{name}") for name in theirs} == theirs


def test_a_file_is_not_replaced_by_a_folder(root):
    fs.write_bytes(f"{root}/model.pt", b"precious")
    with pytest.raises(NotADirectoryError, match="This is a file"):
        tensorkeep.save(f"{root}/model.pt", version(1))
    assert fs.read_bytes(f"{root}/model.pt") == b"precious"


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_without_overwrite_exactly_one_rival_wins(root, name):
    uri, faults, at_commit = f"{root}/{name}", Faults(), threading.Barrier(4, timeout=60)
    faulty = faults.mount(uri)
    path = MANIFEST if name == "folder" else "*"
    faults.before(lambda call: at_commit.wait(), slot=COMMITS, path=path)
    with ThreadPoolExecutor(4) as pool:
        saves = [
            pool.submit(tensorkeep.save, faulty, version(n), overwrite=False) for n in range(4)
        ]
    [winner] = [n for n, save in enumerate(saves) if not save.exception()]
    assert sum(isinstance(save.exception(), FileExistsError) for save in saves) == 3
    assert_same(tensorkeep.load(uri), version(winner))
    assert len(shards_in(uri if name == "folder" else root)) == 1
    with pytest.raises(FileExistsError, match="overwrite=True"):
        tensorkeep.save(uri, version(9), overwrite=False)


def test_the_loser_of_an_overwrite_raises_and_leaves_no_shards(root):
    tensorkeep.save(root, version(1))
    faults, pause = Faults(), Pause()
    faults.before(pause, slot=COMMITS, path=MANIFEST)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(tensorkeep.save, faults.mount(root), version(2))
        with pause:
            tensorkeep.save(root, version(3))
    assert isinstance(slow.exception(), tensorkeep.FileChangedError)
    assert_same(tensorkeep.load(root), version(3))
    assert len(shards_in(root)) == 1


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_a_writer_recognises_its_commit_after_a_lost_reply(root, name):
    faults, path = Faults(), MANIFEST if name == "folder" else "*"
    faults.after(ConnectionError("reply lost"), slot=COMMITS, path=path, nth=1)
    tensorkeep.save(faults.mount(f"{root}/{name}"), version(1), overwrite=False)
    assert_same(tensorkeep.load(f"{root}/{name}"), version(1))


def test_a_resent_manifest_does_not_replace_its_successor(root):
    tensorkeep.save(root, version(1))

    def overtake(call):
        tensorkeep.save(root, version(3))
        raise ConnectionError("reply lost")

    faults = Faults()
    faults.after(overtake, slot=COMMITS, path=MANIFEST, nth=1)
    with pytest.raises(tensorkeep.FileChangedError):
        tensorkeep.save(faults.mount(root), version(2))
    assert_same(tensorkeep.load(root), version(3))


@pytest.mark.parametrize("error", [PermissionError("token expired"), FileExistsError("resent")])
def test_shards_stay_when_their_manifest_may_have_landed(memory_root, error):
    faults = Faults()
    faults.after(error, slot=COMMITS, path=MANIFEST)
    try:
        tensorkeep.save(faults.mount(memory_root), version(2))
    except PermissionError:
        assert isinstance(error, PermissionError)
    assert_same(tensorkeep.load(memory_root), version(2))


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_checkpoint_and_no_litter(local_root, failure):
    tensorkeep.save(local_root, version(1))
    before, faults = sorted(fs.listdir(local_root)), Faults()
    faults.before(failure, slot="append_many", nth=3)
    with pytest.raises(type(failure)):
        tensorkeep.save(faults.mount(local_root), version(2, size=1 << 20))
    assert sorted(fs.listdir(local_root)) == before
    assert_same(tensorkeep.load(local_root), version(1))


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_a_tensor_that_changes_mid_save_is_not_committed(root, name):
    uri, state, faults = f"{root}/{name}", version(2), Faults()
    tensorkeep.save(uri, version(1))
    faults.before(lambda call: state["b"].__iadd__(1), slot=("append", "append_many", "write_file"))
    with pytest.raises(RuntimeError, match="'b' changed"):
        tensorkeep.save(faults.mount(uri), state)
    assert_same(tensorkeep.load(uri), version(1))


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_an_overtaken_reader_gets_one_version_or_is_told(root, name):
    uri, faults, outcomes = f"{root}/{name}", Faults(), set()
    faulty = faults.mount(with_capabilities(uri, request_size=4096), cache={"block_size": 0})
    for nth in range(1, 16):
        tensorkeep.save(uri, version(1))
        faults.reset()
        faults.before(lambda call: tensorkeep.save(uri, version(2)), nth=nth)
        try:
            loaded = tensorkeep.load(faulty)
        except tensorkeep.FileChangedError:
            outcomes.add("changed")
        else:
            assert_same(loaded, version(loaded["step"]))
            outcomes.add(loaded["step"])
    assert outcomes == {1, 2, "changed"}


def test_guarantees_that_a_store_lacks_are_refused(memory_root):
    plain = with_capabilities(memory_root, atomic_commit=False, conditional_commit=False)
    with pytest.raises(io.UnsupportedOperation, match="conditionally"):
        tensorkeep.save(plain, version(1), overwrite=False)
    assert not fs.exists(memory_root)
    tensorkeep.save(plain, version(1))
    with pytest.raises(io.UnsupportedOperation, match="new URI"):
        tensorkeep.save(plain, version(2))
    assert_same(tensorkeep.load(plain), version(1))


@pytest.mark.parametrize("slot", ["stat", "read_many"])
def test_a_denial_is_neither_missing_nor_damage(local_root, slot):
    tensorkeep.save(local_root, version(1))
    faults = Faults()
    faults.before(PermissionError("denied"), slot=slot)
    with pytest.raises(PermissionError):
        tensorkeep.load(faults.mount(local_root))


def test_shards_without_a_manifest_are_no_model(root):
    tensorkeep.save(root, version(1))
    fs.remove(f"{root}/tensorkeep.manifest")
    with pytest.raises(FileNotFoundError, match="no save to this folder finished"):
        tensorkeep.load(root)
    with pytest.raises(ValueError, match="one shard of a checkpoint"):
        tensorkeep.load(shards_in(root)[0])


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_request_that_arrives_late_undoes_no_later_save(gcs_server, gcs_root, name, is_first):
    def hold(exchange):
        held.append(partial(exchange.forward, exchange.receive()))
        exchange.hang_up()

    uri, held = f"{gcs_root}/{name}", []
    if not is_first:
        tensorkeep.save(uri, version(0))
    with meddling(gcs_server.url) as proxy:
        tensorkeep.configure("gs", endpoint=proxy.endpoint)
        proxy.on("POST", "manifest" if name == "folder" else name, hold, times=1)
        tensorkeep.save(uri, version(1))
        tensorkeep.save(uri, version(2))
        held.pop()()
        assert_same(tensorkeep.load(uri), version(2))


@pytest.mark.parametrize("may_list", [True, False])
def test_a_slow_save_notices_that_its_shards_are_gone(s3_root, monkeypatch, may_list):
    """An ETag is a hash of the bytes, so a manifest that is restored has its old version again."""
    tensorkeep.save(s3_root, version(1))
    backup, faults = read_tree(s3_root), Faults()

    def overtake_and_restore(call):
        tensorkeep.save(s3_root, version(3))
        for name in read_tree(s3_root):
            fs.remove(f"{s3_root}/{name}")
        for name, data in backup.items():
            fs.write_bytes(f"{s3_root}/{name}", data)

    monkeypatch.setattr(commit, "_SLOW_SECONDS", 0)
    faults.after(overtake_and_restore, slot=COMMITS, path="*.safetensors", nth=1)
    if not may_list:
        faults.before(PermissionError(errno.EACCES, "denied"), slot="list")
    uri = faults.mount(s3_root)
    with pytest.raises(tensorkeep.FileChangedError if may_list else PermissionError):
        tensorkeep.save(uri, version(2))
    assert_same(tensorkeep.load(s3_root), version(1))
    tensorkeep.save(uri, version(4))
    assert_same(tensorkeep.load(s3_root), version(4))


def test_a_quick_save_to_a_bucket_does_not_look_for_its_shards(s3_root, monkeypatch):
    monkeypatch.setattr(commit, "_SLOW_SECONDS", math.inf)
    faults, looks = Faults(), []
    faults.before(looks.append, slot=("stat", "list"), path="*/00000001-*")
    uri = faults.mount(s3_root)
    tensorkeep.save(f"{uri}/quick", version(1))
    assert not looks
    monkeypatch.setattr(commit, "_SLOW_SECONDS", 0)
    tensorkeep.save(f"{uri}/slow", version(1))
    assert len(looks) == 1


def test_a_store_that_refuses_the_condition_keeps_no_shards(memory_root):
    faults = Faults()
    faults.before(io.UnsupportedOperation("conditions are ignored"), slot=COMMITS, path=MANIFEST)
    with pytest.raises(io.UnsupportedOperation):
        tensorkeep.save(faults.mount(memory_root), version(1))
    assert not read_tree(memory_root)


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_deleting_a_checkpoint_spares_other_files(root, name):
    tensorkeep.save(f"{root}/{name}", version(1))
    fs.write_bytes(f"{root}/folder/notes.txt", b"kept")
    for _ in range(2):
        commit.delete(locate(f"{root}/{name}"))
        assert read_tree(root) == {"folder/notes.txt": b"kept"}
