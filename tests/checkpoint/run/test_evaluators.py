"""A second process that pins, scores and deletes a run's steps."""

import contextlib
import errno
import gzip
import io
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

import tensorkeep
from tensorkeep import CheckpointManager
from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults, SimulatedCrash
from tests.support.internals import collect, expiry, locate, main, pins
from tests.support.ranks import Threads, assert_all_raised
from tests.support.runs import filled, state_at, through, unused_files, whole_steps
from tests.support.stores import read_tree
from tests.support.trees import assert_same, flip_bit

BEST = {"keep_best": 1, "best_metric": "accuracy", "best_mode": "max"}
DAY = 86400


def stored(root):
    return json.loads(gzip.decompress(fs.read_bytes(f"{root}/tensorkeep.run")))


def save(trainer, *steps):
    for step in steps:
        trainer.save(step, state_at(step))


def die_holding_a_pin(root):
    code = (
        "import os, sys, tensorkeep as t\nwith t.CheckpointManager(sys.argv[1]).pin(1): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code, root], check=True)


@pytest.fixture
def clock(monkeypatch):
    """The steady clock of the host that the test is on, and that host's name."""
    clock = SimpleNamespace(seconds=0, host="first", monotonic_ns=lambda: clock.seconds * 10**9)
    clock.time_ns = lambda: time.time_ns()
    monkeypatch.setattr(expiry, "time", clock)
    monkeypatch.setattr(expiry, "_clock", lambda: clock.host)
    return clock


@pytest.mark.parametrize("options", [{}, {"deltas": True}], ids=str)
def test_a_pinned_step_outlasts_retention_and_gc_and_then_goes(root, options):
    trainer, reader = filled(root, [1], keep_last=1, **options), CheckpointManager(root)
    with reader.pin(1):
        with CheckpointManager(root).pin(1):
            save(trainer, 2, 3, 4)
        collect(locate(root), no_writers=True)
        assert whole_steps(root) == [1, 4]
    assert whole_steps(root) == [4]
    assert not unused_files(root)


def test_a_reader_retires_only_what_the_trainer_spared_for_it(memory_root):
    filled(memory_root, [1, 2], keep_last=2)
    reader = CheckpointManager(memory_root, keep_last=1)
    with reader.pin(1):
        reader.set_metrics(1, {"accuracy": 1})
    with reader.pin(1):
        filled(memory_root, [3], keep_last=1)
        filled(memory_root, [4])  # Its successor keeps all.
    assert whole_steps(memory_root) == [1, 3, 4]


def test_a_failing_block_gives_its_pin_up(memory_root):
    manager = filled(memory_root, [1])
    with pytest.raises(FileNotFoundError, match="data"), manager.pin(1):
        raise FileNotFoundError("data")
    assert "pins" not in stored(memory_root)


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("target", [2, 3])
def test_a_rewind_leaves_a_pinned_step_to_its_holder_alone(root, target, incremental):
    trainer, reader = filled(root, [1, 3], incremental=incremental), CheckpointManager(root)
    with reader.pin(3):
        trainer.save(target, state_at(target, author=1), rewind=True)
        assert trainer.restore().step == target
        if target == 2:
            trainer.save(3, state_at(3, author=1))
        collect(locate(root), no_writers=True)
        assert_same(reader.restore(step=3).state, state_at(3))
        reader.set_metrics(3, {"accuracy": 1})
    restored = reader.restore(step=3)
    assert (restored.state["author"], restored.metrics) == (1, {})
    assert not unused_files(root)


@pytest.mark.parametrize("incremental", [False, True])
def test_a_holder_keeps_to_one_save_though_a_rewind_began_before_its_pin(memory_root, incremental):
    def pin_and_read(call):
        block.enter_context(reader.pin(3))
        assert reader.restore(step=3).state["author"] == 0

    filled(memory_root, [3], incremental=incremental)
    reader, faults = CheckpointManager(memory_root), Faults()
    trainer = CheckpointManager(faults.mount(memory_root), keep_last=1, incremental=incremental)
    faults.before(pin_and_read, slot=["new_writable_file", "write_file"], path="*.manifest", nth=1)
    with contextlib.ExitStack() as block:
        for step in (3, 4):
            trainer.save(step, state_at(step, author=1), rewind=True)
            collect(locate(memory_root), no_writers=True)
            assert_same(reader.restore(step=3).state, state_at(3))
    assert whole_steps(memory_root) == [4] and not unused_files(memory_root)


def killed_rewind(root, moment):
    """Step 1 was the best, and a worse save was killed `moment` it replaced its manifest."""
    trainer = CheckpointManager(root, **BEST)
    for step, accuracy in ((1, 0.9), (2, 0.5)):
        trainer.save(step, state_at(step), metrics={"accuracy": accuracy})
    kill_rewind(root, 1, moment)
    return trainer


def kill_rewind(root, step, moment):
    faults = Faults()
    getattr(faults, moment)(faults.crash, slot="commit", path="*.manifest")
    with pytest.raises(SimulatedCrash):
        rewinder = CheckpointManager(through(faults, root), **BEST)
        rewinder.save(step, state_at(step, author=1), metrics={"accuracy": 0.1}, rewind=True)


@pytest.mark.parametrize(("moment", "best"), [("before", 1), ("after", 2)])
def test_a_killed_rewind_does_not_inherit_the_metrics_that_it_replaced(memory_root, moment, best):
    assert killed_rewind(memory_root, moment).best_step() == best


@pytest.mark.parametrize(("moment", "best"), [("before", 1), ("after", 3)])
def test_a_killed_rewind_never_costs_the_best_step(memory_root, moment, best):
    trainer = killed_rewind(memory_root, moment)
    for step, accuracy in ((3, 0.7), (4, 0.6)):
        trainer.save(step, state_at(step), metrics={"accuracy": accuracy})
    assert whole_steps(memory_root) == [1, 3, 4] and trainer.best_step() == best


def test_inspect_shows_the_metrics_that_a_killed_rewind_left(memory_root, capsys):
    killed_rewind(memory_root, "after")
    assert not main(["inspect", memory_root, "--json"])
    assert json.loads(capsys.readouterr().out)["steps"][0]["metrics"] == {"accuracy": 0.1}


def test_the_steps_of_killed_rewinds_stay_until_a_sure_one_is_better(memory_root):
    trainer = killed_rewind(memory_root, "after")
    kill_rewind(memory_root, 2, "before")
    trainer.save(3, state_at(3), metrics={"accuracy": 0.2})
    assert whole_steps(memory_root) == [1, 2, 3] and trainer.best_step() == 2
    trainer.save(4, state_at(4), metrics={"accuracy": 1})
    assert whole_steps(memory_root) == [4]


@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize(("moment", "accuracy"), [("before", 0.9), ("after", 0.1)])
def test_a_score_after_a_killed_rewind_counts(memory_root, moment, accuracy, is_pinned):
    trainer, reader = killed_rewind(memory_root, moment), CheckpointManager(memory_root)
    with reader.pin(1) if is_pinned else contextlib.nullcontext():
        reader.set_metrics(1, {"bleu": 2})
        assert reader.restore(step=1).metrics == {"accuracy": accuracy, "bleu": 2}
        reader.set_metrics(1, {"accuracy": 1})
    trainer.save(3, state_at(3), metrics={"accuracy": 0.95})
    assert trainer.best_step() == 1
    fs.remove(f"{memory_root}/tensorkeep.run")
    assert reader.restore(step=1).metrics == {"accuracy": 1, "bleu": 2}


def test_a_second_killed_rewind_does_not_inherit_the_firsts_score(memory_root):
    trainer = killed_rewind(memory_root, "after")
    trainer.set_metrics(1, {"accuracy": 1})
    kill_rewind(memory_root, 1, "after")
    assert (trainer.restore(step=1).metrics, trainer.best_step()) == ({"accuracy": 0.1}, 2)


@pytest.mark.parametrize("restores", [False, True])
def test_a_killed_rewind_takes_no_score_from_a_holder_of_the_save_it_replaced(
    memory_root, restores
):
    def pin_and_read(call):
        block.enter_context(reader.pin(1))
        state = reader.restore().state if restores else tensorkeep.load(f"{memory_root}/step_1")
        assert state["author"] == 0

    trainer = filled(memory_root, [1])
    reader, faults = CheckpointManager(memory_root), Faults()
    faults.before(pin_and_read, slot="commit", path="*.manifest")
    faults.after(faults.crash, slot="commit", path="*.manifest")
    with contextlib.ExitStack() as block:
        with pytest.raises(SimulatedCrash):
            rewinder = CheckpointManager(through(faults, memory_root))
            rewinder.save(1, state_at(1, author=1), rewind=True)
        reader.set_metrics(1, {"accuracy": 1})
    restored = trainer.restore()
    assert (restored.state["author"], restored.metrics) == (1, {})


@pytest.mark.parametrize("first_sync", ["before the rewind", "before the score", "after both"])
def test_a_mirror_has_the_metrics_of_the_save_that_it_holds(memory_root, tmp_path, first_sync):
    def sync_if(moment):
        assert first_sync != moment or not main(["sync", memory_root, str(tmp_path)])

    trainer = CheckpointManager(memory_root)
    trainer.save(1, state_at(1), metrics={"accuracy": 0.9})
    sync_if("before the rewind")
    kill_rewind(memory_root, 1, "after")
    sync_if("before the score")
    trainer.set_metrics(1, {"bleu": 2})
    sync_if(first_sync)
    restored = CheckpointManager(tmp_path).restore()
    is_old = first_sync == "before the rewind"
    assert restored.state["author"] == (0 if is_old else 1)
    assert restored.metrics == ({"accuracy": 0.9} if is_old else {"accuracy": 0.1, "bleu": 2})


def author_at(uri):
    return tensorkeep.load(uri)["author"]


def test_the_usual_name_of_a_step_leads_to_its_new_save_once_the_old_is_unpinned(root):
    trainer, reader = filled(root, [3, 30]), CheckpointManager(root)
    with reader.pin(3):
        uri = reader.restore(step=3).uri
        trainer.save(3, state_at(3, author=1), rewind=True)
        with pytest.warns(UserWarning, match=trainer.restore().uri.rpartition("/")[2]):
            assert author_at(uri) == 0
    with tensorkeep.open_checkpoint(f"{root}/step_3") as checkpoint:
        assert np.asarray(checkpoint["fast"])[0] == 31 and author_at(f"{root}/step_3") == 1
    assert not main(["verify", f"{root}/step_3"])
    with pytest.raises(FileNotFoundError):
        tensorkeep.load(f"{root}/step_30")


def test_the_usual_name_passes_over_an_undone_save_whose_collector_was_killed(memory_root):
    trainer, faults = filled(memory_root, [1, 3]), Faults()
    faults.before(faults.crash, slot="delete")
    with pytest.raises(SimulatedCrash):
        CheckpointManager(through(faults, memory_root)).delete(3)
    faults = Faults()
    faults.before(faults.crash, slot="delete")
    with pytest.raises(SimulatedCrash):
        CheckpointManager(through(faults, memory_root)).save(3, state_at(3, author=1))
    assert fs.exists(f"{memory_root}/step_3/tensorkeep.manifest")
    assert author_at(f"{memory_root}/step_3") == trainer.restore().state["author"] == 1


def test_a_dead_evaluators_pin_misleads_neither_its_successor_nor_a_later_reader(
    tmp_path, monkeypatch
):
    trainer, uri = filled(tmp_path, [1]), tmp_path / "step_1"
    die_holding_a_pin(tmp_path)
    trainer.save(1, state_at(1, author=1), rewind=True)
    with pytest.warns(UserWarning, match="pinned"):  # Its holder may be alive, for all we know.
        assert author_at(uri) == 0
    with CheckpointManager(tmp_path).pin(1):
        assert author_at(uri) == 1
    monkeypatch.setattr(expiry, "PIN_SECONDS", 0)
    assert author_at(uri) == 1


@pytest.mark.parametrize("host", ["first", "second"])
def test_all_hosts_take_a_dead_evaluators_pin_for_expired(tmp_path, clock, host):
    trainer = filled(tmp_path, [1])
    die_holding_a_pin(tmp_path)
    trainer.save(1, state_at(1, author=1), rewind=True)
    clock.host, clock.seconds, clock.time_ns = host, 400, lambda: time.time_ns() + 400 * 10**9
    assert author_at(tmp_path / "step_1") == 1


def test_a_holder_keeps_its_save_whatever_its_clock_says(memory_root, clock):
    trainer = filled(memory_root, [1])
    with CheckpointManager(memory_root).pin(1):
        trainer.save(1, state_at(1, author=1), rewind=True)
        clock.time_ns = lambda: time.time_ns() + 2 * DAY * 10**9
        with pytest.warns(UserWarning, match="pinned"):
            assert author_at(f"{memory_root}/step_1") == 0


@pytest.mark.parametrize("may_list", [False, True])
def test_a_role_that_may_read_only_a_steps_folder_loads_it(memory_root, may_list):
    def deny(call):
        if "/step_1/" not in call.path and not (may_list and call.slot == "list"):
            raise PermissionError(errno.EACCES, "Denied")

    trainer, faults = filled(memory_root, [1]), Faults()
    faults.before(deny)
    uri = f"{faults.mount(memory_root)}/step_1"
    assert author_at(uri) == 0
    with CheckpointManager(memory_root).pin(1):
        trainer.save(1, state_at(1, author=1), rewind=True)
        with pytest.warns(UserWarning, match="again") if may_list else contextlib.nullcontext():
            assert author_at(uri) == 0


def test_a_backup_under_a_steps_usual_name_is_read_as_it_is(tmp_path):
    root = tmp_path / "run"
    trainer = filled(root, [1])
    shutil.copytree(root / "step_1", tmp_path / "backup")
    with CheckpointManager(root).pin(1):
        trainer.save(1, state_at(1, author=1), rewind=True)
    shutil.copytree(tmp_path / "backup", root / "step_1")
    with pytest.warns(UserWarning, match="does not list"):
        assert author_at(root / "step_1") == 0


def test_missing_steps_are_refused_and_nothing_is_written(memory_root):
    reader = CheckpointManager(memory_root)
    for steps in ([], [1, 2]):
        filled(memory_root, steps, keep_last=1)
        before = read_tree(memory_root) if steps else None
        for call in (lambda n: reader.pin(n).__enter__(), reader.delete):
            with pytest.raises(FileNotFoundError, match=r"no step 1.*" + "retired" * bool(steps)):
                call(1)
        with pytest.raises(FileNotFoundError, match="no step 1"):
            reader.set_metrics(1, {"accuracy": 1})
        assert read_tree(memory_root) == before if steps else not fs.exists(memory_root)


def test_a_loop_goes_on_past_a_step_that_is_retired_just_before_its_pin(memory_root, caplog):
    trainer, reader = filled(memory_root, [1, 2], keep_last=2), CheckpointManager(memory_root)
    scored = []
    for step in reader.follow(timeout=0):
        if step == 1:
            save(trainer, 3)
        with reader.pin(step):
            scored.append(reader.restore(step=step).state["step"])
            reader.set_metrics(step, {"accuracy": step})
    assert scored == [2, 3]
    assert "Skipping step 1" in caplog.text


def test_a_loop_goes_on_past_a_step_that_is_swept_while_it_is_read_by_its_uri(memory_root):
    trainer, reader = filled(memory_root, [1], keep_last=1), CheckpointManager(memory_root)
    read = []
    for step in reader.follow(timeout=0):
        with tensorkeep.open_checkpoint(f"{memory_root}/step_{step}") as checkpoint:
            if step == 1:
                save(trainer, 2)
            with reader.pin(step):
                read.append(np.asarray(checkpoint["fast"])[0])
    assert read == [20]


def test_a_pin_expires_once_its_holder_is_dead(tmp_path, monkeypatch):
    trainer = filled(tmp_path, [1], keep_last=1)
    die_holding_a_pin(tmp_path)
    save(trainer, 2)
    assert whole_steps(tmp_path) == [1, 2]
    monkeypatch.setattr(expiry, "PIN_SECONDS", 0)
    collect(locate(tmp_path))
    assert whole_steps(tmp_path) == [2]
    assert not unused_files(tmp_path)


def test_a_pin_ages_by_each_hosts_own_clock(memory_root, clock, monkeypatch):
    trainer = filled(memory_root, [1], keep_last=1)
    with CheckpointManager(memory_root).pin(1):
        clock.host, clock.seconds = "second", 400 * DAY
        monkeypatch.setattr(time, "time_ns", lambda now=time.time_ns: now() + 400 * DAY * 10**9)
        save(trainer, 2)
        clock.seconds += 290
        save(trainer, 3)
        assert trainer.steps() == [1, 3]
        clock.seconds += 20
        save(trainer, 4)
        assert trainer.steps() == [4]


def test_a_collector_on_a_fresh_host_waits_a_day(memory_root, clock, monkeypatch):
    trainer, now = filled(memory_root, [1], keep_last=1), time.time_ns()
    with CheckpointManager(memory_root).pin(1):
        save(trainer, 2)
        for clock.host, days, left in [("second", 0.9, [1, 2]), ("third", 1.1, [2])]:
            monkeypatch.setattr(time, "time_ns", lambda days=days: now + int(days * DAY * 1e9))
            collect(locate(memory_root), min_age=0)
            assert trainer.steps() == left


def test_a_live_holder_renews_its_pin_past_a_failure(memory_root, clock, monkeypatch):
    monkeypatch.setattr(pins, "_RENEWAL_SECONDS", 0.01)
    trainer, faults = filled(memory_root, [1], keep_last=1), Faults()
    writes, errors = threading.Semaphore(0), []

    def fail(call):
        if errors:
            raise errors.pop()

    faults.before(fail, slot="commit")
    faults.after(lambda call: writes.release(), slot="commit")
    with CheckpointManager(through(faults, memory_root)).pin(1):
        errors.append(PermissionError("The token has expired"))
        for step in (2, 3, 4):
            clock.seconds += 200
            while writes.acquire(blocking=False):
                pass
            assert writes.acquire(timeout=60) and writes.acquire(timeout=60)
            save(trainer, step)
            assert trainer.steps() == [1, step]
    assert "pins" not in stored(memory_root)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_leaves_its_parents_pin_alone(tmp_path):
    with filled(tmp_path, [1]).pin(1):
        if child := os.fork():
            os.waitpid(child, 0)
            assert stored(tmp_path)["pins"]
    if not child:
        os._exit(0)


@pytest.mark.parametrize(("options", "version"), [({}, 1), ({"compress": True}, 2)])
def test_the_first_release_is_locked_out_only_while_there_are_pins(memory_root, options, version):
    manager = filled(memory_root, [1])
    with manager.pin(1):
        assert stored(memory_root)["writer_version"] == 2
        filled(memory_root, [2], **options)
    assert stored(memory_root).get("writer_version", 1) == version


def test_scores_count_for_the_trainers_keep_best(root):
    trainer, reader = filled(root, [1], keep_last=1, **BEST), CheckpointManager(root)
    assert reader.best_step() is None
    for step, accuracy, left in [(1, 0.5, [1, 2]), (2, 0.9, [1, 2, 3]), (3, 0.7, [2, 4])]:
        with reader.pin(step):
            save(trainer, step + 1)
            reader.set_metrics(step, {"accuracy": accuracy})
        assert whole_steps(root) == left
    save(trainer, 5)  # Step 4 has no score, and displaces none that has.
    assert (whole_steps(root), reader.best_step(), trainer.best_step()) == ([2, 5], 2, 2)


def test_scores_outlast_the_index(root):
    trainer, reader = filled(root, [1, 2], keep_last=2, **BEST), CheckpointManager(root)
    reader.set_metrics(2, {"accuracy": 0.5})
    flip_bit(f"{root}/tensorkeep.scores", 20)
    reader.set_metrics(1, {"accuracy": 0.9})
    fs.remove(f"{root}/tensorkeep.run")
    assert reader.restore().metrics == {"accuracy": 0.5}
    save(trainer, 3, 4)
    assert (whole_steps(root), reader.best_step()) == ([1, 3, 4], 1)


def test_a_slow_scorer_does_not_undo_the_copy_of_a_later_score(memory_root):
    manager, faults = filled(memory_root, [1, 2]), Faults()
    faults.before(
        lambda call: manager.set_metrics(1, {"loss": 1}), slot="commit", path="*.scores", nth=1
    )
    CheckpointManager(through(faults, memory_root)).set_metrics(2, {"loss": 2})
    fs.remove(f"{memory_root}/tensorkeep.run")
    assert [manager.restore(step=step).metrics for step in (1, 2)] == [{"loss": 1}, {"loss": 2}]


def test_scores_join_the_steps_own_metrics(memory_root):
    tensorkeep.save(f"{memory_root}/step_0", state_at(0))
    manager = CheckpointManager(memory_root)
    manager.save_async(1, state_at(1), metrics={"loss": 2, "rate": 3})
    manager.set_metrics(1, {"loss": 1, "accuracy": 0.5})
    manager.set_metrics(0, {"accuracy": 0.75})
    assert manager.restore().metrics == {"loss": 1, "rate": 3, "accuracy": 0.5}
    assert manager.restore(step=0).metrics == {"accuracy": 0.75}
    assert CheckpointManager(memory_root, best_metric="accuracy", best_mode="max").best_step() == 0
    with pytest.raises(ValueError, match="best_metric"):
        manager.best_step()
    with pytest.raises(TypeError, match="single numbers"):
        manager.set_metrics(1, {"accuracy": "high"})
    with pytest.raises(ValueError, match="keep_best"):
        CheckpointManager(memory_root, keep_last=1, best_metric="loss")


@pytest.mark.parametrize("options", [{}, {"deltas": True}], ids=str)
def test_deleting_frees_what_no_other_step_uses(root, options):
    trainer, reader = filled(root, [1, 2, 3], **options), CheckpointManager(root)
    with trainer.pin(1), pytest.raises(OSError, match="pinned") as refusal:
        reader.delete(1)
    assert refusal.value.errno == errno.EBUSY
    reader.delete(1)
    reader.delete(3)
    assert not unused_files(root)
    save(trainer, 3)
    assert whole_steps(root) == [2, 3]


def test_without_conditional_commits_only_the_trainer_changes_the_run(memory_root):
    root = through(Faults(), memory_root, conditional_commit=False)
    trainer, reader = filled(root, [1, 2]), CheckpointManager(root)
    for call in (lambda n: reader.pin(n).__enter__(), reader.delete):
        with pytest.raises(io.UnsupportedOperation, match="conditionally"):
            call(1)
    with pytest.raises(io.UnsupportedOperation, match="conditionally"):
        reader.set_metrics(1, {"loss": 1})
    trainer.set_metrics(2, {"loss": 1})
    trainer.delete(1)
    assert (reader.steps(), reader.restore().metrics) == ([2], {"loss": 1})


def test_ranks_share_one_pin_until_the_last_has_left(memory_root):
    trainer = filled(memory_root, [1, 2], keep_last=2)

    def evaluate(rank):
        reader, read = CheckpointManager(memory_root, collective=True), []
        for step in reader.follow(timeout=0):
            if (rank, step) == (0, 1):
                save(trainer, 3)
            with reader.pin(step):
                if (rank, step) == (0, 2):
                    save(trainer, 4)
                read.append(reader.restore(step=step).step)
                reader.set_metrics(step, {"rank": rank})
                assert len(stored(memory_root)["pins"]) == 1
        reader.delete(3)
        return read

    assert Threads(3).run(evaluate) == [[2, 3, 4]] * 3
    assert (whole_steps(memory_root), trainer.restore().metrics) == ([4], {"rank": 0})
    outcomes = Threads(2).outcomes(
        lambda rank: CheckpointManager(memory_root, collective=True).delete(1)
    )
    assert_all_raised(outcomes, FileNotFoundError, "no step 1")


def test_a_reader_leaves_the_trainers_trash_to_the_trainer(memory_root):
    reader = CheckpointManager(memory_root)
    with filled(memory_root, [1], keep_last=2) as trainer:
        with reader.pin(1):
            save(trainer, 2, 3, 4)  # It has yet to release its lock on step 2.
        reader.delete(3)
    assert "locks" not in stored(memory_root)
    assert whole_steps(memory_root) == [4]
    assert not unused_files(memory_root)
