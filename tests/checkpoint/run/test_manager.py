"""Saving, listing, retention and rewinding."""

import io
import math
import uuid

import numpy as np
import pytest

import tensorkeep
from tensorkeep import CheckpointManager
from tensorkeep import filesystem as fs
from tensorkeep.testing import FakeGCS, Faults, Pause
from tests.support.internals import is_run, list_steps, locate
from tests.support.runs import files_in, filled, state_at, through, unused_files, whole_steps
from tests.support.stores import read_tree, write_tree
from tests.support.trees import assert_same


@pytest.mark.parametrize("incremental", [False, True])
def test_a_run_resumes_from_its_latest_step(root, incremental):
    with CheckpointManager(root, keep_last=2, incremental=incremental) as manager:
        assert (manager.restore(), manager.steps(), manager.latest_step()) == (None, [], None)
        assert not fs.exists(root)
        manager.save(0, state_at(0))
        manager.save_async(9, state_at(9))
        manager.save_async(np.int64(10), state_at(10), metrics={"loss": np.float32(0.5)})
    restored = CheckpointManager(root).restore()
    assert (restored.step, restored.metrics) == (10, {"loss": 0.5})
    assert_same(restored.state, state_at(10))
    assert_same(tensorkeep.load(f"{root}/step_9"), state_at(9))
    assert fs.listdir(root) == [
        "step_10",
        "step_9",
        *["tensorkeep.pool"] * incremental,
        "tensorkeep.run",
    ]
    assert not unused_files(root)


def test_restore_takes_a_step_and_the_options_of_load(memory_root):
    manager = filled(memory_root, [1])
    manager.save(2, state_at(2), metadata={"epoch": 3}, metrics={"loss": 1})
    latest = manager.restore()
    assert (latest.metadata, latest.metrics) == ({"epoch": 3}, {"loss": 1.0})
    with tensorkeep.open_checkpoint(latest.uri) as checkpoint:
        assert checkpoint.metadata == {"epoch": 3, "metrics": {"loss": 1.0}}
    restored = manager.restore(step=1, select="frozen", dtype="float16")
    assert_same(restored.state, {"frozen": np.arange(300, dtype=np.float16)})
    assert restored.uri == f"{memory_root}/step_1"
    with pytest.raises(FileNotFoundError, match=r"no step 7.*1, 2"):
        manager.restore(step=7)
    with pytest.raises(ValueError, match="does not fit"):  # Never a reason to fall back.
        manager.restore(into={"other": np.zeros(1)})


LOSSES = {1: 5.0, 2: 1.0, 3: math.nan, 4: 1.0, 5: math.inf, 6: None, 7: 3.0}


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep_last": 3}, [5, 6, 7]),
        ({"keep_every": 3}, [3, 6, 7]),
        ({"keep_best": 1, "best_metric": "loss"}, [2, 7]),
        ({"keep_best": 2, "best_metric": "loss", "best_mode": "max"}, [1, 5, 7]),
        ({"keep_last": 2, "keep_every": 4, "keep_best": 1, "best_metric": "loss"}, [2, 4, 6, 7]),
    ],
)
def test_retention_holds_across_restarts(memory_root, options, kept):
    for step, loss in LOSSES.items():
        metrics = None if loss is None else {"loss": loss}
        CheckpointManager(memory_root, **options).save(step, state_at(step), metrics=metrics)
    assert whole_steps(memory_root) == kept
    assert not unused_files(memory_root)


def test_the_best_step_and_a_misspelt_metric(memory_root):
    manager = CheckpointManager(memory_root, keep_best=2, best_metric="loss")
    assert manager.best_step() is None
    manager.save(1, {}, metrics={"loss": 1})
    manager.save(2, {}, metrics={"loss": 2})
    with pytest.warns(UserWarning, match="no 'loss'"):
        manager.save(3, {}, metrics={"los": 0})
    assert manager.best_step() == 1


def test_retiring_deletes_only_the_runs_own_files(root):
    manager = filled(root, [1], keep_last=1)
    shard = next(name for name in fs.listdir(f"{root}/step_1") if name.endswith(".safetensors"))
    mine = ["step_1/notes.txt", "step_1/model.safetensors", "step_1.log", f"step_1_copy/{shard}"]
    write_tree(root, dict.fromkeys(mine, b"mine"))
    tensorkeep.save(f"{root}/step_5", state_at(5))
    plain = {f"step_5/{name}" for name in files_in(f"{root}/step_5")}
    manager.save(10, state_at(10))
    assert manager.steps() == [10]
    assert unused_files(root) == {*mine, *plain}


def test_plain_checkpoints_are_resumed_from_but_never_deleted_or_overwritten(memory_root):
    tensorkeep.save(f"{memory_root}/step_1", state_at(1))
    manager = CheckpointManager(memory_root, keep_last=1)
    assert manager.restore().step == 1
    manager.save(2, state_at(2))
    tensorkeep.save(f"{memory_root}/step_3", state_at(3, 1))
    with pytest.raises(FileExistsError, match="not one of the run's"):
        manager.save(3, state_at(3))
    assert_same(tensorkeep.load(f"{memory_root}/step_1"), state_at(1))
    assert_same(tensorkeep.load(f"{memory_root}/step_3"), state_at(3, 1))


def test_a_step_that_was_deleted_by_hand_is_not_counted(root):
    manager = filled(root, [1, 2], keep_last=2)
    fs.rmtree(f"{root}/step_2")
    assert manager.steps() == [1]
    manager.save(3, state_at(3))
    assert whole_steps(root) == [1, 3]
    fs.rmtree(f"{root}/step_3")
    manager.save(3, state_at(3))
    assert fs.glob(f"{root}/step_*") == [f"{root}/step_1", f"{root}/step_3"]


@pytest.mark.parametrize("step", [110, 900, 1000])
def test_going_back_needs_rewind(memory_root, step):
    manager = filled(memory_root, [100, 900, 1000], keep_last=3)
    before = read_tree(memory_root)
    manager.restore(step=100)
    with pytest.raises(ValueError, match=r"latest step is 1000.*rewind=True"):
        manager.save(step, state_at(step, 1))
    assert read_tree(memory_root) == before
    manager.save(step, state_at(step, 1), rewind=True)
    assert whole_steps(memory_root) == [s for s in (100, 900) if s < step] + [step]
    assert manager.restore().state["author"] == 1
    manager.save(1001, state_at(1001))
    assert not unused_files(memory_root)


def test_a_late_writer_fails_and_retires_nothing(root):
    faults, pause = Faults(), Pause()
    late = filled(through(faults, root), [1, 2], keep_last=2)
    faults.before(pause, slot=["commit", "write_file"], path="*.safetensors", nth=2)
    future = late.save_async(3, state_at(3))
    with pause:
        filled(root, [4])
    assert isinstance(future.exception(), OSError)
    assert whole_steps(root) == [1, 2, 4]
    assert not unused_files(root)


def test_a_failure_to_delete_fails_no_save_and_is_made_good(memory_root):
    faults = Faults()
    manager = filled(through(faults, memory_root), [1], keep_last=1)
    faults.before(PermissionError("denied"), slot="delete")
    with pytest.warns(UserWarning, match="step_1.*denied"):
        manager.save(2, state_at(2))
    assert unused_files(memory_root)
    faults.reset()
    manager.save(3, state_at(3))
    assert not unused_files(memory_root)


def test_requests_per_save_do_not_grow_with_the_run(memory_root):
    faults = Faults()
    manager = CheckpointManager(faults.mount(memory_root), keep_every=1, incremental=True)
    counts = []
    for step in range(1, 160, 4):
        faults.reset()
        manager.save(step, state_at(step))
        counts.append(len(faults.calls))
    assert max(counts[20:]) <= max(counts[:5])


@pytest.mark.parametrize("atomic_commit", [True, False])
def test_a_store_without_conditions_serves_one_writer(memory_root, atomic_commit):
    weak = {"conditional_commit": False, "versioned_reads": False, "atomic_commit": atomic_commit}
    manager = filled(through(Faults(), memory_root, **weak), [1, 4, 5], keep_last=2)
    assert whole_steps(memory_root) == [4, 5]
    if atomic_commit:
        manager.save(5, state_at(5, 1), rewind=True)
    else:
        with pytest.raises(io.UnsupportedOperation, match="atomically"):
            manager.save(5, state_at(5, 1), rewind=True)
    assert manager.restore().state["author"] == atomic_commit
    assert not unused_files(memory_root)


def test_a_run_can_be_copied_and_described(memory_root, local_root):
    manager = filled(memory_root, [1], incremental=True)
    manager.save(2, state_at(2), metrics={"loss": 0.5})
    fs.copy(memory_root, local_root)
    assert whole_steps(local_root) == [1, 2]
    assert [info.metrics for info in list_steps(locate(local_root))] == [{}, {"loss": 0.5}]
    assert is_run(locate(local_root))
    assert not is_run(locate(f"{local_root}/step_1"))
    assert not is_run(locate(f"{local_root}/step_1/tensorkeep.manifest"))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"keep_last": 0}, ValueError),
        ({"keep_every": 2.5}, TypeError),
        ({"keep_best": 1}, ValueError),
        ({"best_mode": "low"}, ValueError),
    ],
)
def test_bad_options_are_refused(memory_root, options, error):
    with pytest.raises(error, match=next(iter(options))):
        CheckpointManager(memory_root, **options)


@pytest.mark.parametrize("method", ["save", "save_async"])
@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (-1, {}, "step is from 0"),
        (1.0, {}, "whole number"),
        (True, {}, "whole number"),
        (1, {"metrics": {"loss": "0.5"}}, "single numbers"),
        (1, {"metrics": {"loss": np.zeros(2)}}, "single numbers"),
        (1, {"metrics": {"a": 1}, "metadata": {"metrics": 1}}, "where the metrics go"),
        (1, {"metadata": {"metrics": {"a": 1}}}, "where the metrics go"),
    ],
)
def test_bad_saves_are_refused_at_once(memory_root, method, step, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(CheckpointManager(memory_root), method)(step, {}, **options)
    assert not files_in(memory_root)


def test_what_was_restored_can_be_saved_again(memory_root):
    manager = CheckpointManager(memory_root)
    manager.save(1, state_at(1), metadata={"epoch": 3}, metrics={"loss": 1})
    manager.save(2, state_at(2), metadata=manager.restore().metadata, metrics={"loss": 2})
    assert manager.restore().metadata == {"epoch": 3}


def test_a_missing_bucket_is_called_that():
    with FakeGCS(buckets=["other"]) as server:
        bucket = f"gs://{uuid.uuid4().hex}"  # Its settings outlive this test.
        tensorkeep.configure(bucket, endpoint=server.url, token="anon")
        manager = CheckpointManager(f"{bucket}/run")
        for call in (manager.restore, manager.steps, lambda: manager.save(1, state_at(1))):
            with pytest.raises(FileNotFoundError, match="No such bucket"):
                call()


@pytest.mark.parametrize("metric", ["loss", "val_loss", "eval/loss", "Loss/valid", "valLoss_epoch"])
def test_a_loss_needs_no_mode(memory_root, metric):
    manager = CheckpointManager(memory_root, keep_best=1, best_metric=metric)
    for step, value in enumerate([0.5, 0.1, 0.9]):
        manager.save(step, {}, metrics={metric: value})
    assert manager.best_step() == 1


@pytest.mark.parametrize(
    "metric", ["accuracy", "f1", "neg_log_loss", "-loss", "1-loss", "loss_scale", "gloss", ""]
)
def test_any_other_metric_needs_one(memory_root, metric):
    with pytest.raises(ValueError, match="best_mode"):
        CheckpointManager(memory_root, keep_best=1, best_metric=metric)
