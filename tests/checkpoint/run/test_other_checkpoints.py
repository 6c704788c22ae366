"""A run beside what is not its own: unlisted steps, plain saves, and other tools' files."""

import errno
import warnings

import numpy as np
import pytest

import tensorkeep
from tensorkeep import CheckpointManager
from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults
from tests.support.internals import collect, locate
from tests.support.runs import filled, state_at, through, whole_steps
from tests.support.stores import read_tree, write_tree
from tests.support.trees import assert_same, shards_in


def with_an_old_index(root, **options):
    """Steps 1 to 4, under the index as it was after step 2."""
    uri = through(Faults(), root)
    filled(uri, [1, 2], **options)
    old = fs.read_bytes(f"{root}/tensorkeep.run")
    filled(uri, [3, 4], **options)
    fs.write_bytes(f"{root}/tensorkeep.run", old)


@pytest.mark.parametrize("incremental", [False, True])
def test_unlisted_steps_are_not_overwritten_and_lose_no_shard(root, incremental):
    with_an_old_index(root, incremental=incremental)
    manager = CheckpointManager(root, keep_last=1, incremental=incremental)
    with pytest.raises(FileExistsError, match=r"tensorkeep\.run"):
        manager.save(3, state_at(3, author=1))
    manager.save(5, {"shares nothing": np.ones(3)})
    collect(locate(root), no_writers=True)
    for step in (3, 4):
        assert_same(tensorkeep.load(f"{root}/step_{step}"), state_at(step))


@pytest.mark.filterwarnings("ignore:Passing over")
@pytest.mark.parametrize("incremental", [False, True])
def test_an_unlisted_step_is_no_first_run(memory_root, incremental):
    with_an_old_index(memory_root, keep_last=1, incremental=incremental)
    with pytest.raises(ValueError, match="does not list step_4"):
        CheckpointManager(memory_root).restore()
    fs.remove(f"{memory_root}/tensorkeep.run")
    assert CheckpointManager(memory_root).restore().step == 4


@pytest.mark.parametrize(
    ("tool", "files"),
    [
        ("Hugging Face Trainer", "checkpoint-5/trainer_state.json checkpoint-5/global_step5/a.pt"),
        ("Lightning", "lightning_logs/version_0/checkpoints/epoch=1-step=8.ckpt"),
        ("Lightning", "last.ckpt"),
        ("Orbax", "100/_CHECKPOINT_METADATA 100/default/_METADATA"),
        ("DCP", "step_100/.metadata step_100/__0_0.distcp"),
        ("TensorFlow", "checkpoint ckpt-3.index ckpt-3.data-00000-of-00001"),
        ("DeepSpeed", "latest global_step10/mp_rank_00_model_states.pt"),
        ("Accelerate", "checkpoints/checkpoint_0/random_states_0.pkl"),
        ("Megatron", "iter_0001000/mp_rank_00/model_optim_rng.pt"),
        ("model_5.pt", "model_5.pt"),
        ("model.safetensors", "step_7/model.safetensors"),
        ("model.pt", "model.pt"),
        ("ckpt.pt", "config.json ckpt.pt"),
        ("model_5.pt", "config.json model_5.pt"),
        ("pytorch_model.bin", "checkpoint-5/config.json checkpoint-5/pytorch_model.bin"),
        ("epoch_3.h5", "epoch_3.h5"),
        ("Orbax", "policy_100/_CHECKPOINT_METADATA"),
        ("is a run", "checkpoints/tensorkeep.run"),
    ],
)
def test_another_tools_steps_are_no_first_run(memory_root, tool, files):
    write_tree(memory_root, dict.fromkeys(files.split(), b"theirs"))
    manager = CheckpointManager(memory_root)
    with pytest.raises(ValueError, match=tool):
        manager.restore()
    manager.save(1000, state_at(1000))
    assert manager.restore().step == 1000


def test_logs_settings_and_data_are_a_first_run(root):
    files = "config.yaml train.log events.out.tfevents.1 training_args.bin losses.npy data/train.pt"
    files += " lightning_logs/version_0/hparams.yaml wandb/run-1/files/output.log step_1/notes.txt"
    write_tree(root, dict.fromkeys(files.split(), b"text"))
    assert CheckpointManager(root).restore() is None


@pytest.mark.parametrize(
    "files",
    [
        "config.json model.safetensors",
        "config.json pytorch_model-00001-of-00002.bin",
        "base_checkpoint/model.safetensors pretrained_model.pt resnet50.pth init.safetensors",
        "hparams.pkl model_args.pkl train.pt",
        "best/tensorkeep.manifest final/model.safetensors seed_1/tensorkeep.run",
    ],
)
def test_a_model_to_start_from_or_an_export_is_a_first_run(memory_root, files):
    write_tree(memory_root, dict.fromkeys(files.split(), b"ours"))
    assert CheckpointManager(memory_root).restore() is None


@pytest.mark.filterwarnings("ignore:Passing over")
def with_an_index_from_the_middle_of_a_save(root, before, **options):
    """Step 2 is whole, and the index has only its claim and the retired steps `before`."""
    manager, copies = filled(root, before, keep_last=1, **options), []

    def copy_index(*_):
        copies.append(fs.read_bytes(f"{root}/tensorkeep.run"))

    manager.save(2, state_at(2), metrics={"loss": 0.5}, progress=copy_index)
    fs.write_bytes(f"{root}/tensorkeep.run", copies[0])


@pytest.mark.parametrize("before", [[], [1]], ids=["first save", "later save"])
@pytest.mark.parametrize("incremental", [False, True])
def test_an_index_from_the_middle_of_a_save_is_no_first_run(root, before, incremental):
    with_an_index_from_the_middle_of_a_save(root, before, incremental=incremental)
    files, manager = read_tree(root), CheckpointManager(root, incremental=incremental)
    assert whole_steps(root) == [2] and read_tree(root) == files  # Tools write nothing.
    assert (manager.steps(), manager.latest_step()) == ([2], 2)
    restored = manager.restore()
    assert (restored.step, restored.metrics) == (2, {"loss": 0.5})
    assert_same(restored.state, state_at(2))
    manager.save(3, state_at(3))
    assert whole_steps(root) == [2, 3]


@pytest.mark.parametrize("no_writers", [False, True])
def test_a_collector_keeps_the_only_step_though_it_is_merely_claimed(memory_root, no_writers):
    with_an_index_from_the_middle_of_a_save(memory_root, [], incremental=True)
    assert not collect(locate(memory_root), min_age=0, no_writers=no_writers).files
    assert whole_steps(memory_root) == [2]


def test_a_reader_that_may_not_write_resumes_from_a_claimed_step(memory_root):
    with_an_index_from_the_middle_of_a_save(memory_root, [])
    faults = Faults()
    faults.before(PermissionError(errno.EACCES, "Denied"), slot="commit")
    assert CheckpointManager(faults.mount(memory_root)).restore().step == 2


def test_a_first_step_that_was_listed_outlives_the_failure_of_its_save(memory_root):
    faults, seen = Faults(), []

    def list_and_fail(call):
        seen.extend(CheckpointManager(memory_root).steps())
        raise OSError(errno.EIO, "Lost")

    faults.after(list_and_fail, slot="commit", path="*.manifest")
    with pytest.raises(OSError, match="Lost"):
        filled(faults.mount(memory_root), [1])
    assert seen == whole_steps(memory_root) == [1]


@pytest.mark.parametrize("question", ["steps", "restore"])
def test_a_dead_claim_in_an_old_index_hides_no_later_save_of_its_step(memory_root, question):
    index, copies = f"{memory_root}/tensorkeep.run", []

    def copy_index_and_fail(*_):
        copies.append(fs.read_bytes(index))
        raise RuntimeError("Killed")

    with pytest.raises(RuntimeError, match="Killed"):
        CheckpointManager(memory_root).save(2, state_at(2), progress=copy_index_and_fail)
    filled(memory_root, [2])
    fs.write_bytes(index, copies[0])
    with pytest.raises(ValueError, match="step_2"):
        getattr(CheckpointManager(memory_root), question)()


@pytest.mark.parametrize("question", ["steps", "restore"])
def test_an_index_from_the_middle_of_a_rewind_hides_no_step(memory_root, question):
    index, copies = f"{memory_root}/tensorkeep.run", []
    manager = filled(memory_root, [9])
    manager.save(
        2, state_at(2), rewind=True, progress=lambda *_: copies.append(fs.read_bytes(index))
    )
    fs.write_bytes(index, copies[0])
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="step_2"):
        getattr(CheckpointManager(memory_root), question)()


def test_a_claimed_step_that_lacks_a_shard_is_no_step(memory_root):
    with_an_index_from_the_middle_of_a_save(memory_root, [])
    fs.remove(shards_in(f"{memory_root}/step_2")[0])
    manager = CheckpointManager(memory_root)
    assert manager.latest_step() is None and manager.restore() is None


@pytest.mark.parametrize("question", ["steps", "latest_step", "best_step", "restore"])
def test_no_question_is_answered_with_nothing_beside_an_unlisted_step(memory_root, question):
    manager = filled(memory_root, [1], keep_last=1)
    old_index = fs.read_bytes(f"{memory_root}/tensorkeep.run")
    manager.save(2, state_at(2))
    fs.write_bytes(f"{memory_root}/tensorkeep.run", old_index)
    resumed = CheckpointManager(memory_root, keep_best=1, best_metric="loss")
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="step_2"):
        getattr(resumed, question)()


def test_asking_for_steps_at_any_moment_of_a_first_save_never_raises(memory_root):
    faults, seen = Faults(), []
    uri = through(faults, memory_root)
    faults.after(lambda _: seen.append(CheckpointManager(memory_root).steps()), slot="commit")
    filled(uri, [1])
    assert seen == sorted(seen) and (seen[0], seen[-1]) == ([], [1])


def test_a_link_to_a_disk_that_is_away_is_no_first_run(tmp_path):
    (tmp_path / "run").symlink_to(tmp_path / "unmounted/run")
    with pytest.raises(ValueError, match="link to nothing"):
        CheckpointManager(tmp_path / "run").restore()


@pytest.mark.parametrize("format", ["tensorkeep", "safetensors", "huggingface"])
@pytest.mark.parametrize("part", ["", "/step_1", "/tensorkeep.pool", "/tensorkeep.run"])
def test_a_plain_save_takes_no_name_of_a_run(root, format, part):
    filled(root, [1], incremental=True)
    before = read_tree(root)
    with pytest.raises(FileExistsError, match="run"):
        tensorkeep.save(root + part, {"w": np.ones(2)}, format=format)
    assert read_tree(root) == before


def test_a_plain_save_knows_a_run_by_a_link_or_without_its_index(tmp_path):
    filled(tmp_path / "run", [1])
    (tmp_path / "best").symlink_to(tmp_path / "run/step_1")
    with pytest.raises(FileExistsError, match="part of the run"):
        tensorkeep.save(tmp_path / "best", state_at(2))
    (tmp_path / "run/tensorkeep.run").unlink()
    with pytest.raises(FileExistsError, match="root of a run"):
        tensorkeep.save(tmp_path / "run", state_at(2))


def test_plain_saves_may_lie_beside_steps_and_be_named_like_them(root):
    filled(f"{root}/run", [1])
    for name in ("run/final", "run/step_1/ema", "run/a.safetensors", "x/step_1", "x/step_1", "x"):
        tensorkeep.save(f"{root}/{name}", state_at(2))
        assert tensorkeep.load(f"{root}/{name}")["step"] == 2


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_a_run_does_not_begin_in_a_checkpoint(root, name):
    tensorkeep.save(f"{root}/{name}", state_at(1))
    before = read_tree(root)
    with pytest.raises(FileExistsError, match="root of its own"):
        filled(f"{root}/{name}", [1])
    assert read_tree(root) == before
