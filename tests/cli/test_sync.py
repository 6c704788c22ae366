"""`sync`, of checkpoints and of runs."""

import contextlib
import errno
import gzip
import json
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tensorkeep
from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults, SimulatedCrash
from tests.support.internals import collect, locate, main, mirroring, mirroring_runs
from tests.support.runs import (
    damage,
    files_in,
    filled,
    state_at,
    through,
    unused_files,
    whole_steps,
)
from tests.support.trees import assert_same, flip_bit, shards_in

SAMPLES = Path(__file__).parents[1] / "samples"
READS = {"stat", "list", "list_uploads", "new_random_access_file", "read"}
STYLES = [{}, {"incremental": True}, {"deltas": True}]
each_style = pytest.mark.parametrize("style", STYLES, ids=lambda style: next(iter(style), "plain"))
each_place = pytest.mark.parametrize("style", STYLES[:2], ids=["in the folder", "in the pool"])


@pytest.fixture
def src(tmp_path):
    return str(tmp_path / "src")


@pytest.fixture
def dst(memory_root):
    return f"{memory_root}/dst"


def contents(root):
    return {name: fs.read_bytes(f"{root}/{name}") for name in files_in(root)}


def put_back(root, files):
    if fs.exists(root):
        fs.rmtree(root)
    for name, data in files.items():
        fs.write_bytes(f"{root}/{name}", data)


def authors(root):
    return {
        step: tensorkeep.CheckpointManager(root).restore(step=step).state["author"]
        for step in whole_steps(root)
    }


def kills(faults, work):
    """Kill `work` after each of its writes in turn, between two runs to its end.

    A kill at any other moment leaves the same bytes as one of those.
    """
    work()
    slots = {call.slot for call in faults.calls} - READS
    writes = [call for call in faults.calls if call.slot in slots]
    faults.reset()
    yield "no kill"
    for nth, call in enumerate(writes, 1):
        faults.reset()
        faults.after(faults.crash, slot=list(slots), nth=nth)
        with pytest.raises(SimulatedCrash):
            work()
        faults.reset()
        yield f"a kill after write {nth}, {call}"
    work()


def model_folder(folder, value):
    """As another tool would write it, without checksums."""
    Path(folder).mkdir(exist_ok=True)
    homes = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate("ab", 1)}
    for name, file in homes.items():
        save_file({name: np.full(50, value, np.float32)}, f"{folder}/{file}")
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    Path(folder, "config.json").write_text(f'{{"value": {value}}}')


@each_style
def test_a_mirror_has_the_runs_files_and_a_trainer_goes_on_from_it(cli, src, dst, style):
    with tensorkeep.CheckpointManager(src, **style) as manager:
        for step in (1, 2, 3):
            manager.save(step, state_at(step), metrics={"loss": step}, files={"a.json": b"{}"})
    before = contents(src)
    assert cli("sync", src, dst, "--json").json["copied"] == [1, 2, 3]
    assert contents(src) == before
    assert contents(dst) | {"tensorkeep.run": b""} == before | {"tensorkeep.run": b""}
    steps = [cli("inspect", root, "--json").json["steps"] for root in (src, dst)]
    assert [s | {"uri": ""} for s in steps[0]] == [s | {"uri": ""} for s in steps[1]]
    faults = Faults()
    again = cli("sync", src, faults.mount(dst), "--json").json
    assert (again["present"], again["copied"], again["bytes"]) == ([1, 2, 3], [], 0)
    assert not [call for call in faults.calls if "writ" in call.slot or ".safet" in call.path]
    filled(dst, [4, 5], keep_last=2, **style)
    assert whole_steps(dst) == [4, 5] and not unused_files(dst)


@each_style
def test_retired_steps_stay_in_the_mirror_until_told(cli, src, dst, style):
    manager = filled(src, [1, 2], keep_last=2, **style)
    cli("sync", src, dst)
    for step in (3, 4, 5):
        manager.save(step, state_at(step))
    assert "Kept steps 1, 2" in cli("sync", src, dst).out
    assert whole_steps(dst) == [1, 2, 4, 5]
    assert "Deleted steps 1, 2" in cli("sync", src, dst, "--delete").out
    assert whole_steps(dst) == [4, 5] and not unused_files(dst)


def test_shared_shards_are_neither_sent_nor_read_again(cli, src, dst):
    faults = Faults()
    manager = filled(through(Faults(), src), [1], incremental=True)
    cli("sync", src, dst)
    old = {name.rpartition("/")[2] for name in files_in(dst) if "pool" in name}
    manager.save(2, state_at(2))
    assert cli("sync", src, faults.mount(dst), "--json").json["file_count"] == 2
    assert {c.slot for c in faults.calls if c.path.rpartition("/")[2] in old} <= {
        "stat",
        "new_random_access_file",
    }


@pytest.mark.parametrize(
    ("style", "event"),
    [(STYLES[0], "first")]
    + [
        pytest.param(style, event, marks=pytest.mark.interop)
        for style in STYLES
        for event in ("later", "rewind")
    ],
)
def test_a_killed_sync_leaves_a_whole_mirror_and_resumes(cli, memory_root, dst, style, event):
    src = f"{memory_root}/src"
    manager = filled(src, [1] if event == "first" else [1, 2], keep_last=2, **style)
    if event != "first":
        cli("sync", src, dst)
        manager.save(
            3 if event == "later" else 1, state_at(3 if event == "later" else 1, 1), rewind=True
        )
    start, wanted, faults = contents(dst), authors(src), Faults()
    faulty = through(faults, dst)
    for point in kills(faults, lambda: cli("sync", src, faulty, "--delete")):
        assert whole_steps(dst) or event == "first", point
        there = {name for name in files_in(dst) if name.endswith(".safetensors")}
        cli("sync", src, faulty, "--delete")
        written = {call.path for call in faults.calls if "writ" in call.slot}
        assert not [name for name in there for path in written if path.endswith(name)], point
        assert authors(dst) == wanted and not unused_files(dst), point
        put_back(dst, start)


@pytest.mark.interop
@each_style
def test_a_trainer_that_retires_steps_at_any_moment_of_a_sync(cli, memory_root, dst, style):
    src, faults = f"{memory_root}/src", Faults()
    manager, watched = filled(src, [0, 1], keep_last=2, **style), through(faults, src)

    def train(call):
        for step in (manager.latest_step() + 1, manager.latest_step() + 2):
            manager.save(step, state_at(step))

    for nth in range(1, 1000):
        faults.reset()
        faults.before(train, nth=nth)
        latest = manager.latest_step()
        cli("sync", watched, dst, "--delete")
        assert whole_steps(dst)[-1] >= latest and not unused_files(dst)
        if len(faults.calls) < nth:
            break
        train(None)
    assert nth > 20


@each_style
def test_damage_in_the_source_is_named_and_retires_nothing(cli, src, dst, style):
    manager = filled(src, [1], keep_last=2, **style)
    cli("sync", src, dst)
    manager.save(2, state_at(2))
    old = files_in(src)
    manager.save(3, state_at(3))
    [shard, *_] = (f"{src}/{n}" for n in files_in(src) - old if n.endswith(".safetensors"))
    flip_bit(shard, -1)
    for _ in range(2):
        report = cli("sync", src, dst, "--delete", "--json", status=1)
        assert shard in report.err and report.json["damaged"] == [3]
        assert whole_steps(dst) == [1, 2]
    flip_bit(shard, -1)
    cli("sync", src, dst, "--delete")
    assert whole_steps(dst) == [2, 3] and not unused_files(dst)


def test_a_good_copy_outlives_the_damage_of_its_source(cli, src, dst):
    filled(src, [1, 2])
    cli("sync", src, dst)
    damage(src, 2)
    cli("sync", src, dst, "--recheck", "--delete")
    with pytest.warns(UserWarning, match="damaged"):
        (manager := tensorkeep.CheckpointManager(src)).restore()
    manager.save(3, state_at(3))
    assert cli("sync", src, dst, "--delete", "--json").json["kept"] == [2]
    assert whole_steps(dst) == [1, 2, 3]


def test_a_mirror_is_mended(cli, src, dst):
    filled(src, [1, 2, 3])
    cli("sync", src, dst)
    fs.rmtree(f"{dst}/step_1")
    fs.remove(shards_in(f"{dst}/step_2")[0])
    damage(dst, 3)
    assert cli("sync", src, dst, "--json").json["copied"] == [1, 2]
    assert cli("sync", src, dst, "--recheck", "--json").json["copied"] == [3]
    assert whole_steps(dst) == [1, 2, 3]


@pytest.mark.parametrize("name", ["run", "folder", "file.safetensors"])
def test_bytes_that_are_garbled_on_the_way_are_never_published(cli, tmp_path, dst, name):
    source, faults = tmp_path / name, Faults()
    filled(source, [1]) if name == "run" else tensorkeep.save(source, state_at(1))
    target = f"{dst}/{name}"
    faults.after(
        lambda call: flip_bit(f"memory://{call.path}", -1),
        slot=["write_file", "commit"],
        path="*.safetensors",
    )
    assert "not published" in cli("sync", source, faults.mount(target), status=2).err
    assert not [n for n in files_in(dst) if n.endswith("manifest") or n == name]
    cli("sync", source, target)
    cli("verify", target)


def test_one_garbled_write_is_no_failure_after_another_syncs(cli, src, dst):
    filled(src, [1])
    [shard] = shards_in(f"{src}/step_1")
    fs.copy(shard, copy := str(shard).replace(src, dst))
    flip_bit(copy, -1)
    faults, writes = Faults(), {"slot": ["write_file", "commit"], "path": "*.safetensors"}
    faults.after(lambda call: flip_bit(copy, -1), nth=1, **writes)
    cli("sync", src, faults.mount(dst))
    cli("verify", dst)


@pytest.mark.parametrize("found", ["nothing", "a damaged shard"])
@pytest.mark.parametrize("name", ["run", "folder"])
def test_a_slow_sync_never_replaces_a_shard_that_another_has_checked(cli, src, dst, name, found):
    filled(src, [1]) if name == "run" else tensorkeep.save(src, state_at(1))
    [shard] = shards_in(f"{src}/step_1" if name == "run" else src)
    if found == "a damaged shard":
        fs.copy(shard, copy := str(shard).replace(src, dst))
        flip_bit(copy, -1)
    faults, writes = Faults(), {"slot": ["write_file", "commit"], "path": "*.safetensors"}

    def garble_and_die(call):
        flip_bit(f"memory://{call.path}", -1)
        faults.crash(call)

    faults.before(lambda call: cli("sync", src, dst), nth=1, **writes)
    faults.after(garble_and_die, **writes)
    with contextlib.suppress(SimulatedCrash):
        main(["sync", src, faults.mount(dst)])
    cli("verify", dst)


def test_a_broken_link_in_the_place_of_a_shard_is_named(cli, src, tmp_path):
    tensorkeep.save(src, state_at(1))
    [shard] = shards_in(src)
    (dst := tmp_path / "dst").mkdir()
    (link := dst / Path(shard).name).symlink_to(tmp_path / "nowhere")
    assert "broken symbolic link" in cli("sync", src, dst, status=2).err
    link.unlink()
    cli("sync", src, dst)
    cli("verify", dst)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_copy_within_one_store_is_repeated(cli, tmp_path, when):
    tensorkeep.save(tmp_path / "src", state_at(1))
    root = (faults := Faults()).mount(str(tmp_path))
    getattr(faults, when)(ConnectionError("lost"), slot="copy", nth=1)
    cli("sync", f"{root}/src", f"{root}/dst")
    assert any(call.slot == "copy" for call in faults.calls)
    assert_same(tensorkeep.load(tmp_path / "dst"), state_at(1))


@each_place
def test_a_copy_that_is_collected_twice_is_not_taken_for_garbled(cli, src, dst, style):
    filled(src, [1], **style)
    faults, freed = Faults(), []

    def collect_it(call):
        freed.append(collect(locate(dst), min_age=0).files)

    for nth in (1, 2):
        faults.after(collect_it, slot=["write_file", "commit"], path="*.safetensors", nth=nth)
    cli("sync", src, faults.mount(dst))
    assert len(freed) == 2 and all(freed)
    assert whole_steps(dst) == [1] and not unused_files(dst)


@each_style
@pytest.mark.parametrize("step", [15, 20])
def test_a_rewind_is_followed_aloud(cli, src, dst, style, step):
    manager = filled(src, [10, 20, 30], **style)
    cli("sync", src, dst)
    manager.save(step, state_at(step, 1), rewind=True)
    manager.save(40, state_at(40, 1))
    assert "Removed steps 20, 30" in cli("sync", src, dst).out
    assert authors(dst) == {10: 0, step: 1, 40: 1} and not unused_files(dst)


@pytest.mark.parametrize("first", ["the undone step", "the rewind"])
def test_syncs_on_either_side_of_a_rewind_leave_no_undone_step(cli, src, dst, first):
    manager = filled(src, [1])
    cli("sync", src, dst)
    manager.save(3, state_at(3))
    planned, rewound = threading.Event(), threading.Event()
    old, new = Faults(), Faults()
    writes = ["write_file", "commit"]

    def finish_old(call=None):
        rewound.set()
        copying.result()

    def sync(uri):
        return mirroring_runs.sync_run(mirroring.Sync(), locate(src), locate(uri))

    def wait(call):
        planned.set()
        rewound.wait()

    def claim_and_copy(call):
        """The old sync claims only once the new one has read the mirror."""
        nonlocal copying
        copying = pool.submit(sync, old.mount(dst))
        planned.wait()
        manager.save(2, state_at(2, 1), rewind=True)

    copying = None
    old.after(wait, slot=writes, path="*step_3/*manifest", nth=1)
    new.after(claim_and_copy, slot="list", nth=1)
    around_commit = new.before if first == "the undone step" else new.after
    around_commit(finish_old, slot=writes, path="*tensorkeep.run", nth=2)
    with ThreadPoolExecutor(1) as pool:
        try:
            sync(new.mount(dst))
        finally:
            finish_old()

    assert authors(dst) == {1: 0, 2: 1}
    cli("sync", src, dst)
    assert not unused_files(dst)


@pytest.mark.parametrize("case", ["another run", "a new run in its place", "trained on", "behind"])
def test_what_conflicts_at_the_mirror_needs_overwrite(cli, src, dst, case):
    manager = filled(src, [1])
    old = contents(src)
    manager.save(2, state_at(2))
    filled(dst, [1]) if case == "another run" else cli("sync", src, dst)
    if case == "a new run in its place":
        shutil.rmtree(src)
        filled(src, [5])
    elif case == "trained on":
        tensorkeep.CheckpointManager(dst).save(3, state_at(3, 1))
        manager.save(3, state_at(3))
    elif case == "behind":
        put_back(src, old)
    before = contents(dst)
    assert "--overwrite" in cli("sync", src, dst, "--delete", status=2).err
    assert contents(dst) == before
    assert cli("sync", src, dst, "--overwrite", "--json").json["undone"]
    assert authors(dst) == authors(src) and not unused_files(dst)
    cli("sync", src, dst)


def as_the_first_release_writes(root):
    index = json.loads(gzip.decompress(fs.read_bytes(f"{root}/tensorkeep.run")))
    index = {name: value for name, value in index.items() if name not in ("run_id", "retention")}
    fs.write_bytes(f"{root}/tensorkeep.run", gzip.compress(json.dumps(index).encode()))


def test_a_run_without_an_id_is_known_by_its_place(cli, src, dst):
    for step in (1, 2):
        filled(src, [step], keep_last=1)
        as_the_first_release_writes(src)
        cli("sync", src, dst)
    filled(src, [3], keep_last=1)
    cli("sync", src, dst)
    assert whole_steps(dst) == [1, 2, 3]


def test_a_new_run_without_an_id_does_not_pass_for_a_rewind(cli, src, dst):
    for steps, status in ([1, 2], 0), ([1], 2):
        shutil.rmtree(src, ignore_errors=True)
        filled(src, steps)
        as_the_first_release_writes(src)
        cli("sync", src, dst, status=status)
    assert whole_steps(dst) == [1, 2]


def test_no_pin_stops_a_trainer_of_the_first_release(cli, src, dst):
    manager, reader, faults = filled(src, [0], keep_last=1), Faults(), Faults()

    def train(call):
        manager.save(1, state_at(1))
        as_the_first_release_writes(src)

    faults.before(train, path="*.safetensors", nth=1)
    assert cli("sync", reader.mount(src), through(faults, dst), "--json").json["missed"] == [0]
    assert not [call for call in reader.calls if "writ" in call.slot]


@each_place
@pytest.mark.parametrize("way", ["prune", "delete", "gc", "gc of a copy by hand"])
def test_a_stalled_collector_deletes_nothing_that_is_copied_again(cli, src, dst, way, style):
    def sync(call):
        assert not main(["sync", src, dst])

    filled(through(Faults(), src), [1, 2], **style)
    faults, watched = Faults(), Faults()
    if way == "gc of a copy by hand":
        put_back(dst, contents(src))
        index = json.loads(gzip.decompress(fs.read_bytes(f"{dst}/tensorkeep.run")))
        index |= {"steps": index["steps"][1:], "step_count": 1}
        fs.write_bytes(f"{dst}/tensorkeep.run", gzip.compress(json.dumps(index).encode()))
        fs.remove(f"{dst}/step_1/tensorkeep.manifest")
    else:
        if way == "gc":
            faults.before(PermissionError(), slot="commit", path="*step_1/tensorkeep.manifest")
        cli("sync", src, through(faults, dst), status=2 if way == "gc" else 0)
    mirror = through(watched, dst)
    watched.before(sync, slot="delete", path="*.safetensors", nth=1)
    if way == "delete":
        tensorkeep.CheckpointManager(mirror).delete(1)
    else:
        assert not main(
            [way.split()[0], mirror, "--delete", "1" if way == "prune" else "--min-age=0"]
        )
    assert whole_steps(dst) == [1, 2] and not unused_files(dst)


def test_a_stalled_collector_spares_a_later_copy_in_a_folder_that_it_cannot_lock(cli, src, dst):
    def sync(call):
        assert not main(["sync", src, dst])

    manager, faults = filled(src, [1]), Faults()
    cli("sync", src, dst)
    manager.save(1, state_at(1, author=1), rewind=True)
    faults.after(faults.crash, slot="commit", path="*.safetensors")
    with pytest.raises(SimulatedCrash):
        main(["sync", src, through(faults, dst)])
    faults.reset()
    faults.after(sync, slot="commit", path="*tensorkeep.run", nth=1)
    cli("gc", through(faults, dst), "--delete", "--min-age=0")
    assert authors(dst) == {1: 1} and not unused_files(dst)


def test_a_first_copy_that_a_reader_finished_shows_when_it_was_saved(src, dst, capsys):
    def times(root):
        assert not main(["inspect", root, "--json"])
        return [step["time"] for step in json.loads(capsys.readouterr().out)["steps"]]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: 10**18)
        filled(src, [1])
    faults = Faults()
    faults.after(faults.crash, slot="commit", path="*.manifest")
    with pytest.raises(SimulatedCrash):
        main(["sync", src, through(faults, dst)])
    capsys.readouterr()
    assert times(dst) == times(src)


@pytest.mark.parametrize("nth", range(1, 9))
def test_a_mirror_knows_a_run_that_began_while_it_was_first_read(cli, src, dst, nth):
    faults, manager = Faults(), tensorkeep.CheckpointManager(src)
    faults.before(lambda _: manager.save(1, state_at(1)), slot=("stat", "list"), nth=nth)
    mirroring_runs.sync_run(mirroring.Sync(), locate(through(faults, src)), locate(dst))
    manager.save(1, state_at(1, author=1), rewind=True)
    cli("sync", src, dst)
    assert authors(dst) == {1: 1}


def test_gc_on_a_full_disk_deletes_no_shard_that_is_copied_again(cli, src, dst):
    def save(step, value):
        manager.save(step, {"w": np.full(9, value), "step": step}, rewind=True)

    manager, faults = tensorkeep.CheckpointManager(src, incremental=True), Faults()
    save(3, 0)
    # Step 5 is undone before step 3 arrives, which leaves the shard that they share in the trash.
    for step, value in ((5, 0), (4, 1)):
        save(step, value)
        faults.before(faults.crash, path="*step_3/*")
        with pytest.raises(SimulatedCrash):
            main(["sync", through(faults, src), dst])
        faults.reset()
    faults.before(OSError(errno.ENOSPC, "full"), slot="commit", path="*tensorkeep.run", nth=1)
    faults.before(lambda _: main(["sync", src, dst]), slot="delete", path="*pool/*", nth=1)
    cli("gc", through(faults, dst), "--delete")
    assert tensorkeep.CheckpointManager(dst).restore(step=3).state["step"] == 3
    assert not unused_files(dst)


@each_style
def test_a_mirror_that_was_pruned_still_resumes_shares_and_is_mended(cli, src, dst, style):
    manager, faults = filled(through(Faults(), src), [1, 2], **style), Faults()
    cli("sync", src, dst)
    cli("prune", dst, 1, 2, "--delete")
    faults.before(faults.crash, slot="commit", path="*.manifest")
    with pytest.raises(SimulatedCrash):
        main(["sync", src, through(faults, dst)])
    shards = {name for name in files_in(dst) if name.endswith(".safetensors")}
    manager.save(3, state_at(3))
    cli("sync", src, dst)
    assert shards < files_in(dst) and len(files_in(dst)) == len(files_in(src))
    before = files_in(dst)
    fs.remove(f"{dst}/tensorkeep.run")
    fs.remove(f"{dst}/{min(shards)}")
    cli("sync", src, dst)
    cli("gc", dst, "--delete", "--no-writers")
    assert files_in(dst) == before and whole_steps(dst) == [1, 2, 3]
    cli("sync", dst, second := f"{dst}2")
    assert files_in(second) == before
    assert cli("sync", dst, src, "--json", "--recheck").json["bytes"] == 0


@each_place
def test_gc_spares_a_step_that_was_put_back_by_hand_under_its_first_names(cli, src, dst, style):
    filled(src, [1], **style)
    for command in (["sync", src, dst], ["prune", dst, 1, "--delete"], ["sync", src, dst]):
        cli(*command)
    put_back(dst, contents(src) | {"tensorkeep.run": contents(dst)["tensorkeep.run"]})
    cli("gc", dst, "--delete")
    assert whole_steps(dst) == [1]


@each_place
@pytest.mark.parametrize("path", ["*.safetensors", "*.manifest"])
def test_a_sync_whose_claim_was_revoked_does_not_commit_under_a_later_one(
    cli, src, dst, style, path
):
    def revoke_and_claim_again(call):
        assert not main(["gc", dst, "--delete", "--min-age=0"])
        with pytest.raises(SimulatedCrash):
            main(["sync", src, through(later, dst)])

    filled(through(Faults(), src), [1], **style)
    first, later = Faults(), Faults()
    later.before(later.crash, path="*.safetensors")
    first.before(revoke_and_claim_again, slot="new_writable_file", path=path, nth=1)
    cli("sync", src, through(first, dst))
    cli("gc", dst, "--delete")
    assert whole_steps(dst) == [1] and not unused_files(dst)


def test_a_stalled_sync_deletes_no_shard_that_another_copies_again(cli, src, dst):
    def save(step, value):
        manager.save(step, {"w": np.full(9, value), "step": step}, rewind=True)

    manager, faults = tensorkeep.CheckpointManager(src, incremental=True), Faults()
    save(3, 0)
    save(5, 0)
    cli("sync", src, dst)
    cli("prune", dst, 3, "--delete")
    save(4, 1)
    # Step 5 is undone before step 3 comes back, so for now nothing at the mirror holds their shard.
    faults.before(faults.crash, path="*step_3/*")
    with pytest.raises(SimulatedCrash):
        main(["sync", through(faults, src), dst])
    faults.reset()
    faults.before(lambda _: main(["sync", src, dst]), slot="delete", path="*pool/*", nth=1)
    faults.after(faults.crash, slot="delete", path="*pool/*")
    with contextlib.suppress(SimulatedCrash):
        main(["sync", src, through(faults, dst)])
    assert tensorkeep.CheckpointManager(dst).restore(step=3).state["step"] == 3
    assert not unused_files(dst)


def test_a_rewind_that_began_before_a_stopped_first_sync_is_followed(cli, src, dst):
    def sync_up_to_the_manifest(call):
        with pytest.raises(SimulatedCrash):
            main(["sync", src, through(mirror, dst)])

    filled(src, [1])
    trainer, mirror = Faults(), Faults()
    mirror.after(mirror.crash, slot="commit", path="*.manifest")
    trainer.before(sync_up_to_the_manifest, path="*.safetensors", nth=1)
    tensorkeep.CheckpointManager(through(trainer, src)).save(1, state_at(1, 1), rewind=True)
    assert cli("sync", src, dst, "--json").json["undone"] == [1]
    assert authors(dst) == {1: 1} and not unused_files(dst)


def test_a_clock_that_was_ahead_makes_no_rewind(cli, src, dst, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda now=time.time_ns: now() + 3600 * 10**9)
        filled(src, [1])
    manager = filled(src, [2, 3])
    cli("sync", src, dst)
    cli("prune", dst, 1, "--delete")
    manager.delete(2)
    assert cli("sync", src, dst, "--json").json["kept"] == [2]
    assert whole_steps(dst) == [1, 2, 3]


def test_gc_can_free_what_a_stopped_sync_of_one_step_has_left(cli, src, dst):
    filled(src, [1, 2])
    (faults := Faults()).before(faults.crash, slot="commit", path="*.manifest")
    with pytest.raises(SimulatedCrash):
        main(["sync", f"{src}/step_1", through(faults, dst)])
    cli("sync", f"{src}/step_2", dst)
    assert "--no-writers" in cli("gc", dst, "--delete").out
    cli("gc", dst, "--delete", "--no-writers")
    assert contents(dst) == contents(f"{src}/step_2")


def test_gc_spares_a_copy_that_looks_older_than_what_it_replaces(cli, src, dst):
    tensorkeep.save(src, state_at(2))
    tensorkeep.save(dst, state_at(1))
    faults = Faults()
    faults.before(lambda _: main(["gc", dst, "--delete"]), slot="commit", path="*.manifest")
    cli("sync", src, through(faults, dst), "--overwrite")
    assert_same(tensorkeep.load(dst), state_at(2))
    assert len(files_in(dst)) == len(files_in(src))
    assert "up to date" in cli("sync", src, dst).out


@pytest.mark.parametrize("rival", [1, 2], ids=["the step before", "one that shares with it"])
def test_a_sync_into_a_folder_deletes_nothing_that_another_has_brought(cli, src, dst, rival):
    def sync(call):
        assert not main(["sync", f"{src}/step_{rival}", dst, "--overwrite"])

    filled(through(Faults(), src), [1, 2, 4], incremental=True)
    cli("sync", f"{src}/step_1", dst)
    (faults := Faults()).before(sync, slot="delete", path="*.safetensors", nth=1)
    cli("sync", f"{src}/step_4", through(faults, dst), "--overwrite")
    assert_same(tensorkeep.load(dst), state_at(rival))
    assert len(files_in(dst)) == 4


def test_a_stopped_sync_over_another_step_sends_no_shard_twice(cli, src, dst):
    filled(through(Faults(), src), [1, 2], incremental=True)
    assert cli("sync", f"{src}/step_1", dst, "--json").json["file_count"] == 4
    (faults := Faults()).before(faults.crash, slot="commit", path="*.manifest")
    with pytest.raises(SimulatedCrash):
        main(["sync", f"{src}/step_2", through(faults, dst), "--overwrite"])
    assert len(files_in(dst)) == 5
    assert cli("sync", f"{src}/step_2", dst, "--overwrite", "--json").json["file_count"] == 1
    assert_same(tensorkeep.load(dst), state_at(2))


def test_a_model_with_other_names_is_replaced_without_a_gap_or_leftovers(cli, src, dst, tmp_path):
    model_folder(src, 1)
    cli("sync", src, dst)
    shutil.copytree(src, new := tmp_path / "new", ignore=shutil.ignore_patterns("model*"))
    save_file({"a": np.ones(3), "b": np.ones(3)}, new / "model.safetensors")
    faults = Faults()
    faults.before(lambda _: tensorkeep.load(dst))
    cli("sync", new, through(faults, dst), "--overwrite")
    assert contents(dst) == contents(str(new))


@pytest.mark.interop
@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_a_checkpoint_is_replaced_only_when_told_and_in_one_step(cli, tmp_path, dst, name):
    source, target, faults = tmp_path / name, f"{dst}/{name}", Faults()
    tensorkeep.save(source, state_at(1), files={"a.json": b"{}"})
    cli("sync", source, target)
    assert "up to date" in cli("sync", source, target).out
    tensorkeep.save(source, state_at(2), overwrite=True)
    start, faulty = contents(dst), through(faults, target)
    assert "--overwrite" in cli("sync", source, target, status=2).err
    for point in kills(faults, lambda: cli("sync", source, faulty, "--overwrite")):
        state = tensorkeep.load(target)
        assert_same(state, state_at(state["step"]))
        cli("sync", source, target, "--overwrite")
        assert tensorkeep.load(target)["step"] == 2, point
        put_back(dst, start)
    assert contents(dst) == contents(str(tmp_path))


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_a_damaged_checkpoint_replaces_nothing(cli, tmp_path, dst, name):
    source, target = tmp_path / name, f"{dst}/{name}"
    tensorkeep.save(target, state_at(1))
    tensorkeep.save(source, state_at(2))
    flip_bit(file := str(source) if source.is_file() else shards_in(source)[0], -1)
    assert file in cli("sync", source, target, "--overwrite", status=1).err
    assert_same(tensorkeep.load(target), state_at(1))


@each_style
def test_one_step_becomes_a_checkpoint_that_stands_alone(cli, src, dst, style):
    filled(src, [1, 2], **style)
    cli("sync", f"{src}/step_2", f"{dst}/best")
    assert cli("sync", f"{src}/step_2", f"{dst}/best", "--json").json["bytes"] == 0
    assert all(name.startswith("best/") for name in files_in(dst))
    assert_same(tensorkeep.load(f"{dst}/best"), state_at(2))
    cli("verify", f"{dst}/best")


@pytest.mark.interop
def test_a_model_folder_is_never_a_mix_of_two(cli, src, dst, tmp_path):
    model_folder(src, 1)
    cli("sync", src, dst)
    start = contents(src)
    assert contents(dst) == start
    assert cli("sync", src, dst, "--json").json["file_count"] == 0
    model_folder(src, 2)
    cli("sync", src, dst, status=2)
    faulty = through(faults := Faults(), dst)
    for point in kills(faults, lambda: cli("sync", src, faulty, "--overwrite")):
        visible = {name: data for name, data in contents(dst).items() if name[0] != "."}
        assert visible in (start, contents(src)) or not any("index" in n for n in visible), point
        cli("sync", src, dst, "--overwrite")
        assert contents(dst) == contents(src), point
        put_back(dst, start)
    cli("sync", dst, tmp_path / "back")
    assert load_file(tmp_path / "back" / "model-00002-of-00002.safetensors")["b"][0] == 2


@pytest.mark.parametrize("rival", ["has staged a file", "has finished"])
def test_two_syncs_of_different_models_never_publish_a_mix(src, dst, tmp_path, rival):
    def sync_another(call):
        with contextlib.suppress(SimulatedCrash):
            main(["sync", other, through(second, dst)])

    def at_the_last_look(call):
        source.before(sync_another, slot="stat", path="*/config.json", nth=1)

    model_folder(src, 1)
    model_folder(other := str(tmp_path / "other"), 2)
    source, first, second = Faults(), Faults(), Faults()
    if rival == "has finished":
        first.before(sync_another, slot="stat", path="*-sync.*", nth=1)
    else:
        second.after(second.crash, slot="commit", path="*-00002-of-*")
        first.after(at_the_last_look, slot="commit", path="*-sync.*", nth=4)
    assert main(["sync", source.mount(src), through(first, dst)]) == 2
    published = {name: data for name, data in contents(dst).items() if "-sync." not in name}
    assert published == (contents(other) if rival == "has finished" else {})


def test_a_sync_that_stalls_among_its_renames_publishes_no_file_of_anothers(src, dst, tmp_path):
    def stage_another(call):
        with pytest.raises(SimulatedCrash):
            main(["sync", other, through(second, dst), "--overwrite"])

    model_folder(src, 1)
    model_folder(other := str(tmp_path / "other"), 2)
    first, second = Faults(), Faults()
    first.after(stage_another, slot=["rename", "delete"], path="*-sync.*-00001-of-*", nth=1)
    second.after(second.crash, slot="commit", path="*-00002-of-*")
    assert main(["sync", src, through(first, dst)]) == 2
    assert not fs.exists(f"{dst}/model.safetensors.index.json")
    assert not main(["sync", other, dst, "--overwrite"]) and contents(dst) == contents(other)


def test_another_tools_checksums_are_checked(cli, tmp_path, dst):
    np.savez(file := tmp_path / "a.npz", w=np.zeros(1000))
    flip_bit(str(file), 4000)
    cli("sync", file, f"{dst}/a.npz", status=1)
    assert not files_in(dst)


def test_ends_that_do_not_fit_are_refused(cli, tmp_path):
    run, folder, model = (tmp_path / name for name in ("run", "folder", "model"))
    filled(run, [1])
    tensorkeep.save(folder, state_at(1))
    model_folder(model, 1)
    before = contents(str(tmp_path))
    for source, target in [
        (run, folder),
        (folder, run),
        (model, run),
        (folder, run / "step_1"),
        (run, run / "backup"),
        (model / "model.safetensors.index.json", tmp_path / "new"),
        (tmp_path / "missing", tmp_path / "new"),
    ]:
        cli("sync", source, target, "--overwrite", status=2)
    assert contents(str(tmp_path)) == before


def test_a_stored_name_never_leads_out_of_the_mirror(cli, gcs_root, tmp_path):
    model_folder(model := tmp_path / "model", 1)
    cli("sync", model, gcs_root)
    fs.write_bytes(f"{gcs_root}/../../out.json", b"{}")
    assert "out.json" in str(files_in(gcs_root))
    cli("sync", gcs_root, tmp_path / "a/b/mirror", status=2)
    assert not list(tmp_path.rglob("*out.json"))


def test_a_sync_leaves_a_save_at_the_mirror_alone(cli, src, dst):
    manager, faults = filled(src, [1]), Faults()
    cli("sync", src, dst)
    manager.save(2, state_at(2))
    faults.before(lambda _: cli("sync", src, dst, status=2), path="*step_2/*.safetensors", nth=1)
    tensorkeep.CheckpointManager(through(faults, dst)).save(2, state_at(2, 1))
    assert authors(dst) == {1: 0, 2: 1}


@pytest.mark.interop
def test_a_second_sync_at_any_moment_of_the_first(cli, memory_root, dst):
    src, faults = f"{memory_root}/src", Faults()
    manager, watched = filled(src, [0], keep_last=1, incremental=True), through(faults, dst)

    def train():
        manager.save(step := manager.latest_step() + 1, state_at(step))

    def overtake(call):
        train()
        cli("sync", src, dst, "--delete")

    for nth in range(1, 1000):
        train()
        faults.reset()
        faults.before(overtake, nth=nth)
        cli("sync", src, watched, "--delete")
        assert whole_steps(dst) == manager.steps()
        if len(faults.calls) < nth:
            break


TRAINER = """
import itertools, sys, tensorkeep
from tests.support.runs import state_at
manager = tensorkeep.CheckpointManager(sys.argv[1], keep_last=2, deltas=True)
for step in itertools.count():
    manager.save(step, state_at(step))
    print(step, flush=True)
"""


@pytest.mark.interop
def test_beside_a_trainer_that_never_pauses(cli, src, dst):
    with subprocess.Popen([sys.executable, "-c", TRAINER, src], stdout=subprocess.PIPE) as trainer:
        try:
            for _ in range(10):
                saved = int(trainer.stdout.readline())
                cli("sync", src, dst, "--delete")
                assert whole_steps(dst)[-1] >= saved
        finally:
            trainer.kill()
    cli("sync", src, dst, "--delete")
    assert whole_steps(dst) == whole_steps(src) and not unused_files(dst)


@pytest.mark.parametrize("sample", ["v1/run", "v1/ranks", "v1/huggingface", "v2/delta_run"])
def test_what_earlier_releases_stored_goes_to_any_store_and_back(cli, root, tmp_path, sample):
    there, back = f"{root}/there", tmp_path / "back"
    cli("sync", SAMPLES / sample, there)
    assert cli("sync", SAMPLES / sample, there, "--json").json["bytes"] == 0
    cli("sync", there, back)
    ends = [cli("verify", end, "--json").json["checked"] for end in (SAMPLES / sample, back)]
    assert [found | {"uri": ""} for found in ends[0]] == [found | {"uri": ""} for found in ends[1]]


def test_a_run_in_a_bucket_is_mirrored_within_it(cli, gcs_root):
    src, dst = f"{gcs_root}/src", f"{gcs_root}/dst"
    manager = filled(src, [1, 2], keep_last=2, deltas=True)
    cli("sync", src, dst)
    manager.save(3, state_at(3))
    cli("sync", src, dst, "--delete")
    assert whole_steps(dst) == [2, 3] and not unused_files(dst)
    assert cli("du", gcs_root, "--json").json["bytes"] == sum(map(len, contents(gcs_root).values()))


@pytest.mark.interop
@each_style
def test_a_trainer_that_is_always_faster_than_the_copy(cli, src, dst, style):
    manager, faults = filled(through(Faults(), src), [0], keep_last=1, **style), Faults()
    lock = threading.Lock()

    def train(call):
        with lock:
            manager.save(step := manager.latest_step() + 1, state_at(step))

    faults.before(train, path="*.safetensors")
    reader = Faults()
    reader.before(PermissionError(), slot=["new_writable_file", "write_file", "delete"])
    cli("sync", reader.mount(src), faults.mount(dst), "--delete")
    assert whole_steps(dst) and not unused_files(dst)


def test_a_pin_lets_the_copy_of_a_bucket_outlast_a_faster_trainer(cli, gcs_root, dst):
    manager, faults = filled(gcs_root, [0], keep_last=1), Faults()

    def train(call):
        manager.save(step := manager.latest_step() + 1, state_at(step))

    faults.before(train, slot="stat", path="*.safetensors")
    assert cli("sync", gcs_root, through(faults, dst), "--json").json["missed"] == [0]
    assert whole_steps(dst) and not unused_files(dst)
    assert len(manager.steps()) == 1 and not unused_files(gcs_root)


def test_a_mirror_takes_over_scores_and_keeps_a_pinned_step(cli, src, dst):
    manager = filled(src, [1, 2], keep_last=2)
    cli("sync", src, dst)
    manager.save(3, state_at(3))
    manager.set_metrics(2, {"score": 0.5})
    tensorkeep.CheckpointManager(dst).set_metrics(2, {"here": 1})
    with tensorkeep.CheckpointManager(dst).pin(1):
        assert cli("sync", src, dst, "--delete", "--json").json["kept"] == [1]
    assert cli("inspect", dst, "--json").json["steps"][1]["metrics"] == {"score": 0.5, "here": 1}
    manager.set_metrics(3, {"score": 0.7})
    cli("sync", src, dst)
    fs.remove(f"{dst}/tensorkeep.run")
    assert tensorkeep.CheckpointManager(dst).restore().metrics == {"score": 0.7}


@pytest.mark.parametrize("retired", [False, True], ids=["its step stays", "its step is retired"])
def test_a_replica_that_follows_a_mirror_goes_back_only_with_a_rewind(cli, src, dst, retired):
    manager = filled(src, [1, 2, 3])
    faults, steps = Faults(), tensorkeep.CheckpointManager(dst).follow(timeout=0)
    faults.before(faults.crash, path="*step_2*")
    with pytest.raises(SimulatedCrash):
        main(["sync", src, through(faults, dst)])
    assert next(steps) == 3
    filled(src, [4])
    if retired:
        manager.delete(3)
    cli("sync", src, dst, "--delete")
    assert next(steps) == 4
    manager.save(2, state_at(2, 1), rewind=True)
    cli("sync", src, dst)
    assert list(steps) == [2]
