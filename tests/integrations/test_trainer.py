"""A Trainer that is interrupted and resumed must end with the bits of a stock one that was not."""

import contextlib
import gc
import json
import random
import re
import shutil
import signal
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest

import tensorkeep
from benchmarks.launch import on_torch
from tensorkeep import CheckpointManager, filesystem
from tests.support.doomed import kill_before_commit

pytestmark = [
    pytest.mark.interop,
    pytest.mark.filterwarnings(
        "ignore:Taking over the run",
        "ignore:Resuming from",
        "error:.*(into=|exclude=|may differ|may repeat)",
    ),
]

BEST = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
# The loss falls and then rises on other data, so the best step is an early one.
EARLY_BEST = BEST | {"learning_rate": 0.1}
PERSISTENT = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}


@pytest.fixture(scope="module")
def t():
    from tests.integrations import trainers

    trainers.lora()
    gc.freeze()  # Every `train` collects garbage, which among these imports takes most of its time.
    yield trainers
    gc.unfreeze()


@pytest.fixture
def machines(tmp_path):
    """Each call gives an empty `output_dir`."""
    numbers = iter(range(1000))
    return lambda: tmp_path / f"machine-{next(numbers)}"


def crashed(t, output_dir, uri, step, callbacks=(), **arguments):
    with pytest.raises(t.Crash):
        t.trained(output_dir, uri, callbacks=[*callbacks, t.At(step)], **arguments)


def damage(file):
    data = bytearray(file.read_bytes())
    data[len(data) * 2 // 3 :] = bytes(len(data) - len(data) * 2 // 3)
    file.write_bytes(data)


def setups(t):
    import transformers

    return {
        "full": {},
        "lora": {"model": t.lora},
        "random collator": {"parts": {"data_collator": t.masking}},
        "random collator, no accumulation": {
            "parts": {"data_collator": t.masking},
            "gradient_accumulation_steps": 1,
            "max_steps": 7,
        },
        "random collator in workers": {
            "parts": {"data_collator": t.masking, "train_dataset": t.samples(18)},
            "dataloader_num_workers": 3,
            "max_steps": 7,
        },
        "random collator in persistent workers": PERSISTENT
        | {
            "parts": {"data_collator": t.masking},
            "gradient_accumulation_steps": 3,
            "max_steps": 5,
        },
        "persistent workers, grouped by length": PERSISTENT
        | {"train_sampling_strategy": "group_by_length", "dataloader_num_workers": 1},
        "persistent workers that evaluate": PERSISTENT
        | {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 5, "dataloader_num_workers": 1},
        "epochs cut short": {"parts": {"data_collator": t.masking}, "kind": t.ShortEpochs},
        "a sampler's own generator": {"kind": t.OwnOrder, "max_steps": 5},
        "a loader's own generator": {
            "kind": t.OwnLoader,
            "accelerator_config": {"use_seedable_sampler": False},
            "max_steps": 5,
        },
        "a subclass that looks at the resumed loader": {"kind": t.Inspecting, "max_steps": 4},
        "a loader's own set_epoch": {"kind": t.OwnSetEpoch, "max_steps": 5},
        "a prepared loader's own set_epoch": {"kind": t.OwnSetEpochPrepared, "max_steps": 5},
        "deltas": {"options": {"deltas": True, "compress": True}, "save_total_limit": 1},
        "incremental": {"options": {"incremental": True}, "model": t.lora, "max_steps": 3},
        "overlapped": {"model": lambda: t.gpt2(n_embd=256), "max_steps": 3},
        "greedy": BEST | {"lr_scheduler_type": "greedy", "max_steps": 3},
        "prompt tuning": {"model": t.prompted, "max_steps": 3},
        "add_adapter": {"model": t.with_adapter, "max_steps": 3},
        "a plain module": {"model": t.Plain, "max_steps": 3},
        "grouped by length": {"train_sampling_strategy": "group_by_length"},
        "a stream, twice over": {"parts": {"train_dataset": t.Stream()}, "max_steps": 5},
        "evaluation by epoch": {"eval_strategy": "epoch", "eval_on_start": True, "max_steps": 5},
        "plateau": BEST
        | {
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "learning_rate": 0.1,
            "lr_scheduler_kwargs": {"patience": 0},
        },
        "model_init": {"model": None, "parts": {"model_init": lambda: t.gpt2()}},
        "seq2seq": {"kind": transformers.Seq2SeqTrainer, "optim": "adafactor"},
        "compiled": {"torch_compile": True, "torch_compile_backend": "eager", "max_steps": 2},
    }


@pytest.mark.parametrize(
    "setup",
    [
        "full",
        "lora",
        "random collator",
        "random collator, no accumulation",
        "random collator in workers",
        "random collator in persistent workers",
        "persistent workers, grouped by length",
        "persistent workers that evaluate",
        "epochs cut short",
        "a sampler's own generator",
        "a loader's own generator",
        "a subclass that looks at the resumed loader",
        "a loader's own set_epoch",
        "a prepared loader's own set_epoch",
        "deltas",
        "incremental",
        "overlapped",
        "greedy",
        "prompt tuning",
        "add_adapter",
        "a plain module",
        "grouped by length",
        "a stream, twice over",
        "evaluation by epoch",
        "plateau",
        "model_init",
        "seq2seq",
        "compiled",
    ],
)
def test_a_crash_after_every_step(t, machines, gcs_root, memory_root, setup):
    arguments, root = setups(t)[setup], gcs_root if setup in ("full", "lora") else memory_root
    oracle = t.trained(machines(), **arguments)
    last = oracle.state.global_step
    for step in range(1, last + 1):
        with pytest.raises(t.Crash):
            t.trained(machines(), root, callbacks=[t.At(step, event="on_save")], **arguments)
        assert CheckpointManager(root).latest_step() == step

    for _ in range(2):
        resumed = t.trained(machines(), root, **arguments)
        assert t.steps_taken(resumed) == []
        t.assert_same_end(resumed, oracle)


def with_own_generators(t, case):
    """Made anew for each run, as a new process would make them."""
    import numpy as np

    masks, seeded = {"data_collator": t.every_kind_of_masks()}, {"data_collator": t.seeded_masks()}
    evaluating, workers = {"eval_strategy": "steps", "eval_steps": 1}, {"dataloader_num_workers": 2}
    lazy = {"train_dataset": t.LazilyNoisy(14)}
    return {
        "every kind": evaluating
        | {"parts": masks | {"train_dataset": t.Noisy(), "eval_dataset": t.Noisy(4)}},
        "made on first use": {"parts": seeded | lazy, "eval_strategy": "epoch"},
        "saved by epoch": {"parts": seeded | lazy, "save_strategy": "epoch"},
        "evaluation first": evaluating | {"parts": seeded, "eval_on_start": True},
        "no accumulation": {"parts": seeded, "gradient_accumulation_steps": 1, "max_steps": 7},
        "a stream": evaluating
        | {
            "parts": seeded | {"train_dataset": t.Shuffled(np.random.default_rng(0))},
            "max_steps": 6,
        },
        "seeded by a callback": {
            "parts": {"train_dataset": t.Noisy()},
            "callbacks": [t.Reseeding()],
            "save_strategy": "epoch",
        },
        "a sampler": {"kind": t.OwnPicks},
        "a sampler that keeps its order": {"kind": t.sampling(t.Permuting()), "max_steps": 7},
        "a list shuffled in place": {
            "kind": t.sampling(t.InPlace(random.Random(0))),
            "max_steps": 8,
        },
        "an array shuffled in place, by epoch": {
            "kind": t.sampling(t.InPlace(np.random.default_rng(0), np.arange(10))),
            "dataloader_num_workers": 1,
            "save_strategy": "epoch",
            "num_train_epochs": 3,
        },
        "shuffled in place by set_epoch": {"kind": t.sampling(t.InSetEpoch(random.Random(0)))},
        "resampled by set_epoch": {"parts": {"train_dataset": t.Resampled()}},
        "seeded by set_epoch": {"parts": {"train_dataset": t.SeededByEpoch()}},
        "seeded by set_epoch, for workers": {
            "parts": {"train_dataset": t.SeededByEpoch()},
            "dataloader_num_workers": 3,
            "max_steps": 5,
        },
        "a sampler ahead of workers": workers
        | {"kind": t.OwnPicks, "parts": {"train_dataset": t.samples(22)}, "max_steps": 7},
        "in workers": workers | {"parts": masks | lazy, "max_steps": 6},
        "seeded in workers": workers | {"parts": seeded, "eval_strategy": "epoch"},
        "in persistent workers": PERSISTENT | {"parts": seeded | lazy},
    }[case]


@pytest.mark.parametrize(
    "case",
    [
        "every kind",
        "made on first use",
        "saved by epoch",
        "evaluation first",
        "no accumulation",
        "a stream",
        "seeded by a callback",
        "a sampler",
        "a sampler that keeps its order",
        "a list shuffled in place",
        "an array shuffled in place, by epoch",
        "shuffled in place by set_epoch",
        "resampled by set_epoch",
        "seeded by set_epoch",
        "seeded by set_epoch, for workers",
        "a sampler ahead of workers",
        "in workers",
        "seeded in workers",
        "in persistent workers",
    ],
)
def test_the_datas_own_generators_resume_at_every_save(t, machines, memory_root, case):
    oracle = t.trained(stock := machines(), **with_own_generators(t, case))
    for step in sorted(int(folder.name.partition("-")[2]) for folder in stock.iterdir()):
        arguments = with_own_generators(t, case)
        arguments.setdefault("callbacks", []).append(t.At(step, event="on_save"))
        with pytest.raises(t.Crash):
            t.trained(machines(), memory_root, **arguments)

    resumed = t.trained(machines(), memory_root, **with_own_generators(t, case))

    assert t.steps_taken(resumed) == []
    t.assert_same_end(resumed, oracle)


@pytest.mark.parametrize("data", ["global generators", "own generators", "a stream", "workers"])
def test_a_subclass_that_draws_around_super_resumes_exactly(t, machines, memory_root, data):
    def run(uri, *callbacks):
        shuffled = {"train_sampling_strategy": "group_by_length"}  # By the global generator.
        masking = {"data_collator": t.masking}
        arguments = {
            "global generators": shuffled | {"parts": masking},
            "own generators": {"parts": {"train_dataset": t.Noisy()}},
            "a stream": {"parts": masking | {"train_dataset": t.Shuffled(random.Random(0))}},
            "workers": shuffled | {"parts": masking, "dataloader_num_workers": 3},
        }[data]
        return t.trained(
            machines(), uri, kind=t.DrawingAround, callbacks=callbacks, max_steps=6, **arguments
        )

    for step in (1, 2, 4, 5):
        with pytest.raises(t.Crash):
            run(memory_root, t.At(step))

    t.assert_same_end(run(memory_root), run(None))


@pytest.mark.parametrize(
    ("kind", "data", "step", "is_exact"),
    [
        ("OwnSkipping", "no draws", 2, True),
        ("OwnSkipping", "global generators", 2, False),
        ("SkippingByAccelerate", "no draws", 2, True),
        ("SkippingByAccelerate", "own generators", 2, False),
        ("SkippingLazily", "no draws", 2, True),
        ("Wrapping", "no draws", 2, True),
        ("Wrapping", "global generators", 2, False),
        ("Remaking", "no draws", 2, True),
        ("Discarding", "no draws", 2, True),
        ("Unprepared", "no draws", 2, True),
        ("Seeking", "no draws", 2, True),
        ("Seeking", "global generators", 1, False),
        ("Seeking", "global generators", 2, False),
        ("Seeking", "own generators", 2, False),
        ("SeekingNear", "no draws", 1, True),
        ("SeekingNear", "no draws", 2, True),
        ("SeekingNear", "global generators", 2, False),
        ("ReadingAll", "no draws", 2, True),
        ("ReadingAll", "global generators", 1, False),
        ("Peeking", "global generators", 1, False),
        ("OwnSkipping", "workers", 2, False),
        ("Reloading", "workers", 2, False),
        ("Rebuilding", "a drawn order", 2, True),
    ],
)
def test_skipping_that_cannot_be_followed_warns(
    t, machines, memory_root, kind, data, step, is_exact
):
    def arguments():
        masking = {"parts": {"data_collator": t.masking}}
        return {"kind": getattr(t, kind)} | {
            "no draws": {},
            "a drawn order": {"train_sampling_strategy": "group_by_length"},
            "global generators": masking,
            "own generators": {"parts": {"train_dataset": t.Noisy()}},
            "workers": masking | {"dataloader_num_workers": 2},
        }[data]

    oracle = t.trained(machines(), **arguments())
    crashed(t, machines(), memory_root, step, **arguments())

    with pytest.warns(UserWarning, match="may differ.*get_resumed_dataloader"):
        resumed = t.trained(machines(), memory_root, **arguments())
    with contextlib.nullcontext() if is_exact else pytest.raises(AssertionError):
        t.assert_same_end(resumed, oracle)


@pytest.mark.parametrize("data", ["shuffled in place", "persistent workers"])
def test_a_subclass_that_returns_supers_loader_leaves_no_trace(t, machines, memory_root, data):
    def arguments():
        if data == "shuffled in place":
            return {"kind": t.Inspecting, "parts": {"train_dataset": t.Reshuffled()}}
        return {"kind": t.Looking, "parts": {"data_collator": t.masking}} | PERSISTENT

    oracle = t.trained(machines(), max_steps=3, **arguments())
    crashed(t, machines(), memory_root, 2, max_steps=3, **arguments())

    t.assert_same_end(t.trained(machines(), memory_root, max_steps=3, **arguments()), oracle)


def test_a_subclass_that_skips_for_itself_keeps_the_epochs_seed(t, machines, memory_root):
    arguments = {"kind": t.OwnSetEpochAndSkipping, "max_steps": 5}
    oracle = t.trained(machines(), **arguments)
    crashed(t, machines(), memory_root, 4, **arguments)

    with pytest.warns(UserWarning, match="may differ"):
        resumed = t.trained(machines(), memory_root, **arguments)

    t.assert_same_end(resumed, oracle)


@pytest.mark.parametrize("kind", ["OwnSkipping", "Patched", "FallingBack"])
def test_own_skipping_of_plain_data_is_exact_after_every_step(t, machines, memory_root, kind):
    arguments = {"kind": getattr(t, kind), "max_steps": 5}
    oracle = t.trained(machines(), **arguments)

    with pytest.warns(UserWarning, match="may differ.*get_resumed_dataloader"):
        for step in range(1, 6):
            with pytest.raises(t.Crash):
                crash = t.At(step, event="on_save")
                t.trained(machines(), memory_root, callbacks=[crash], **arguments)
            assert CheckpointManager(memory_root).latest_step() == step

    for _ in range(2):
        resumed = t.trained(machines(), memory_root, **arguments)
        assert t.steps_taken(resumed) == []
        t.assert_same_end(resumed, oracle)


@pytest.mark.parametrize(
    ("kind", "dataset"),
    [("SkippingAtOnce", "SeededByEpoch"), ("Inspecting", "Resampled")],
)
@pytest.mark.parametrize("step", [4, 5])
def test_own_skipping_keeps_what_set_epoch_drew(t, machines, memory_root, kind, dataset, step):
    def arguments():
        parts = {"train_dataset": getattr(t, dataset)()}
        return {"kind": getattr(t, kind), "parts": parts, "train_sampling_strategy": "sequential"}

    oracle = t.trained(machines(), **arguments())
    crashed(t, machines(), memory_root, step, **arguments())

    warning = pytest.warns(UserWarning, match="may differ")
    with warning if kind == "SkippingAtOnce" else contextlib.nullcontext():
        resumed = t.trained(machines(), memory_root, **arguments())

    t.assert_same_end(resumed, oracle)


def test_a_loader_that_cannot_skip_resumes_at_an_epochs_end(t, machines, memory_root):
    oracle = t.trained(machines(), kind=t.Listing)
    with pytest.raises(t.Crash):
        t.trained(machines(), memory_root, kind=t.Listing, callbacks=[t.At(3, event="on_save")])

    for _ in range(2):
        t.assert_same_end(t.trained(machines(), memory_root, kind=t.Listing), oracle)


def test_a_sampler_that_the_program_resumes_is_not_replayed(t, machines, memory_root):
    oracle = t.trained(machines(), kind=t.sampling(t.Counting()))
    crashed(t, machines(), memory_root, 4, kind=t.sampling(t.Counting()))

    t.assert_same_end(t.trained(machines(), memory_root, kind=t.sampling(t.Counting(1))), oracle)


@pytest.mark.parametrize("held", ["a dead proxy", "a record", "a lazy dict", "a trie"])
def test_what_a_data_set_holds_is_left_alone(t, machines, memory_root, held):
    class Record:
        __slots__ = ()

        def __getattr__(self, name):
            raise KeyError(name)

    class Lazy(dict):
        def items(self):
            raise AssertionError("This loads every shard")

        values = items

    def trie(depth):
        """Its far end would be named in a warning, if a search went through all of it."""
        return {letter: trie(depth - 1) for letter in range(26)} if depth else unrestorable

    def parts():
        dataset = t.Noisy()
        dataset.extras = {"held": value}
        return {"train_dataset": dataset}

    unrestorable = random.SystemRandom()
    value = {
        "a dead proxy": weakref.proxy(Lazy()),
        "a record": Record(),
        "a lazy dict": Lazy(shard=None),
        "a trie": trie(3),
    }[held]
    oracle = t.trained(machines(), parts=parts(), max_steps=2)
    crashed(t, machines(), memory_root, 1, parts=parts(), max_steps=2)

    t.assert_same_end(t.trained(machines(), memory_root, parts=parts(), max_steps=2), oracle)


def test_a_stock_checkpoint_has_no_state_for_the_datas_own_generators(t, machines, memory_root):
    crashed(t, output_dir := machines(), None, 2, parts={"data_collator": t.seeded_masks()})

    with pytest.warns(UserWarning, match="may differ.*collate_fn"):
        t.trained(output_dir, memory_root, parts={"data_collator": t.seeded_masks()})


@pytest.mark.parametrize("is_cut_short", [False, True])
def test_persistent_workers_draw_on_from_epoch_to_epoch(t, machines, memory_root, is_cut_short):
    arguments = PERSISTENT | {"parts": {"data_collator": t.masking}, "num_train_epochs": 4}
    arguments |= {"save_strategy": "epoch"} | ({"kind": t.ShortEpochs} if is_cut_short else {})
    oracle = t.trained(machines(), **arguments)
    crashed(t, machines(), memory_root, 7, **arguments)

    t.assert_same_end(t.trained(machines(), memory_root, **arguments), oracle)


@pytest.mark.parametrize(
    ("case", "step", "source"),
    [
        ("a stream's lazy generator", 4, "dataset.generator"),
        ("the system's entropy", 4, "collate_fn.*generator"),
        ("a stream shuffled in place", 3, None),
        ("a stream shuffled in place", 4, "dataset.rows"),
        ("reordered by a callback", 4, "dataset.rows"),
        ("shuffled in place by the global generator", 7, "sampler.indices"),
        ("evaluating with own masks", 4, "workers that evaluate"),
        ("streaming with own masks", 4, "workers that train"),
        ("evaluating", 4, "workers that evaluate"),
        ("streaming", 4, "workers that train"),
        ("streaming no draws", 4, None),
        ("cut short", 2, "workers that train"),
        ("other batches", 4, "may repeat"),
    ],
)
def test_a_resume_is_exact_or_says_why_not(t, machines, memory_root, case, step, source):
    def arguments():
        masking, stream = {"data_collator": t.masking}, {"train_dataset": t.Stream()}
        own = {"data_collator": t.OwnMasks()}
        return {"max_steps": 5} | {
            "a stream's lazy generator": {"parts": {"train_dataset": t.Shuffled()}},
            "the system's entropy": {"parts": {"data_collator": t.OwnMasks(random.SystemRandom())}},
            "a stream shuffled in place": {"parts": {"train_dataset": t.ShuffledInPlace()}},
            "reordered by a callback": {
                "parts": {"train_dataset": t.Noisy()},
                "callbacks": [t.Reordering()],
            },
            "shuffled in place by the global generator": {
                "kind": t.sampling(t.InPlace(random)),
                "parts": masking,
                "max_steps": 8,
            },
            "evaluating with own masks": PERSISTENT | {"parts": own, "eval_strategy": "epoch"},
            "streaming with own masks": PERSISTENT
            | {"parts": own | stream, "dataloader_num_workers": 1},
            "evaluating": PERSISTENT | {"parts": masking, "eval_strategy": "epoch"},
            "streaming": PERSISTENT | {"parts": masking | stream, "dataloader_num_workers": 1},
            "streaming no draws": PERSISTENT | {"parts": stream, "dataloader_num_workers": 1},
            "cut short": PERSISTENT | {"parts": masking, "kind": t.ShortEpochs},
        }.get(case, {})

    oracle = t.trained(machines(), **arguments())
    crashed(t, machines(), memory_root, step, **arguments())
    other = {"per_device_train_batch_size": 1} if case == "other batches" else {}

    with pytest.warns(UserWarning, match=source) if source else contextlib.nullcontext():
        resumed = t.trained(machines(), memory_root, **arguments() | other)
    with pytest.raises(AssertionError) if source else contextlib.nullcontext():
        t.assert_same_end(resumed, oracle)


@pytest.mark.parametrize("strategy", ["epoch", "best"])
def test_other_save_strategies(t, machines, memory_root, strategy):
    arguments = {"save_strategy": strategy, "eval_strategy": "epoch", "max_steps": 8}
    arguments |= {"metric_for_best_model": "loss", "greater_is_better": True}
    oracle = t.trained(stock := machines(), **arguments)
    crashed(t, machines(), memory_root, 4, **arguments)

    resumed = t.trained(machines(), memory_root, **arguments)

    assert t.steps_taken(resumed) == [4, 5, 6, 7, 8]
    t.assert_same_end(resumed, oracle)
    assert {f"checkpoint-{n}" for n in resumed.manager.steps()} == {p.name for p in stock.iterdir()}


def test_a_step_has_the_stock_files_and_output_dir_stays_empty(t, machines, memory_root):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a")
    arguments = {"parts": {"processing_class": tokenizer}, "max_steps": 2}
    t.trained(stock := machines(), **arguments)

    t.trained(ours := machines(), memory_root, **arguments)

    assert list(ours.iterdir()) == []
    with tensorkeep.open_checkpoint(f"{memory_root}/step_2") as step:
        for file in (stock / "checkpoint-2").glob("*.json"):
            assert json.loads(step.files[file.name]) == json.loads(file.read_bytes()), file.name


def test_a_peft_run_stores_only_what_trains(t, machines, memory_root):
    import safetensors.torch
    import torch

    oracle = t.trained(stock := machines(), model=t.lora, max_steps=1)
    t.trained(machines(), memory_root, model=t.lora, max_steps=1)

    step = tensorkeep.load(f"{memory_root}/step_1")
    assert set(step["trained"]) == {
        n for n, p in oracle.model.named_parameters() if p.requires_grad
    }
    theirs = safetensors.torch.load_file(stock / "checkpoint-1/adapter_model.safetensors")
    torch.testing.assert_close(step["model"], theirs, rtol=0, atol=0)
    with tensorkeep.open_checkpoint(f"{memory_root}/step_1") as opened:
        config = json.loads(opened.files["adapter_config.json"])
    expected = json.loads((stock / "checkpoint-1/adapter_config.json").read_bytes())
    assert config | {"base_model_name_or_path": None} == expected | {
        "base_model_name_or_path": None
    }


@pytest.mark.parametrize("model", ["full", "lora on a resized base"])
def test_a_step_serves_from_pretrained(t, machines, memory_root, model):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    from tensorkeep.integrations import from_pretrained, save_pretrained

    def base():
        loaded = from_pretrained(AutoModelForCausalLM, f"{memory_root}/base")
        loaded.resize_token_embeddings(t.VOCABULARY + 8)
        return loaded

    def adapted():
        config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(base(), config)

    save_pretrained(f"{memory_root}/base", t.gpt2())
    make, step = t.gpt2 if model == "full" else adapted, f"{memory_root}/run/step_3"
    trainer = t.trained(machines(), f"{memory_root}/run", model=make, max_steps=3)

    if model == "full":
        loaded = from_pretrained(AutoModelForCausalLM, step)
    else:
        loaded = from_pretrained(peft.PeftModel, step, base())
    ids = torch.arange(6)[None]
    assert torch.equal(loaded(input_ids=ids).logits, trainer.model.eval()(input_ids=ids).logits)


def test_only_saves_that_a_later_one_follows_are_overlapped(t, machines, memory_root, monkeypatch):
    def overlaps(**arguments):
        trainer, seen = t.make(machines(), memory_root, **arguments), []
        save = trainer.manager.save_async

        def recording(*args, **options):
            seen.append(options["overlap"])
            return save(*args, **options)

        monkeypatch.setattr(trainer.manager, "save_async", recording)
        trainer.train()
        return seen

    preempted = {"callbacks": [t.At(1, t.sigterm)], "options": {"handle_sigterm": True}}
    assert overlaps(**preempted) == [True, False]
    assert overlaps(max_steps=4) == [True, False]
    stranger = type("Averaging", (t.TrainerCallback,), {})()  # It might write to the weights.
    assert overlaps(max_steps=6, callbacks=[stranger]) == [False, False]


def test_the_scaler_resumes(t, machines, memory_root):
    import torch

    def scaled(uri, **arguments):
        trainer = t.make(machines(), uri, **arguments)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=1)
        trainer.train()
        return trainer.accelerator.scaler.get_scale()

    with pytest.raises(t.Crash):
        scaled(memory_root, callbacks=[t.At(4)])
    assert scaled(memory_root) == scaled(None) == 4 * 2**6


@pytest.mark.parametrize("part", ["weights", "optimizer", "side files", "a lost shard"])
def test_damage_is_passed_over(t, machines, tmp_path, part):
    root, arguments = tmp_path / "run", {"neftune_noise_alpha": 5}
    crashed(t, machines(), root, 5, **arguments)
    step = tensorkeep.load(root / "step_5", framework="numpy")
    wanted = {
        "optimizer": next(iter(step["optimizer"]["state"].values()))["exp_avg"].tobytes(),
        "side files": b'"architectures"',
    }.get(part, step["model"]["transformer.wpe.weight"].tobytes())
    (file,) = (file for file in (root / "step_5").iterdir() if wanted in file.read_bytes())
    file.write_bytes(file.read_bytes().replace(wanted, bytes(len(wanted))))
    if part == "a lost shard":
        file.unlink()

    with pytest.warns(UserWarning, match="step 5"):
        resumed = t.trained(machines(), root, **arguments)

    assert t.steps_taken(resumed) == [5, 6]
    t.assert_same_end(resumed, t.trained(machines(), **arguments))


@pytest.mark.parametrize(
    "schedule",
    [
        {"eval_strategy": "epoch", "num_train_epochs": 3},
        {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 2},
    ],
)
def test_the_stock_best_step_stays_when_evaluations_and_saves_differ(
    t, machines, memory_root, schedule
):
    def run(uri, *callbacks):
        scores = {1: 9, 2: 5, 3: 1, 4: 3}
        parts = {"compute_metrics": lambda _: {"error": scores.get(trainer.state.global_step, 9)}}
        best = {"metric_for_best_model": "error", "greater_is_better": False, "save_total_limit": 1}
        trainer = t.make(machines(), uri, parts=parts, callbacks=callbacks, **best, **schedule)
        trainer.train()
        return trainer

    oracle = run(None)
    best = int(oracle.state.best_model_checkpoint.rpartition("-")[2])
    with pytest.raises(t.Crash):
        run(memory_root, t.At(4))
    resumed = run(memory_root)

    t.assert_same_end(resumed, oracle)
    assert resumed.manager.steps() == [best, oracle.state.global_step]
    assert resumed.state.best_model_checkpoint == f"{memory_root}/step_{best}"


@pytest.mark.parametrize(("limit", "model"), [(1, "gpt2"), (2, "lora")])
def test_the_best_step_is_kept_and_loaded(t, machines, memory_root, limit, model):
    arguments = EARLY_BEST | {"save_total_limit": limit, "model": t.gpt2}
    if model == "lora":  # The stock Trainer's best model lacks the layer that was unfrozen by hand.
        arguments |= {"model": lambda: t.lora(unfreeze=False), "greater_is_better": True}
    oracle = t.trained(machines(), **arguments)
    best = oracle.state.best_global_step
    assert best < 5
    crashed(t, machines(), memory_root, 5, **arguments)

    resumed = t.trained(machines(), memory_root, **arguments)

    t.assert_same_end(resumed, oracle)
    assert resumed.manager.steps() == [best, *range(7 - limit, 7)]
    assert resumed.state.best_model_checkpoint == f"{memory_root}/step_{best}"


def test_the_best_step_stays_when_a_better_evaluation_was_not_saved(t, machines, memory_root):
    def run(uri):
        scores = iter([9, 5, 1, 3, 9, 9])
        parts = {"compute_metrics": lambda _: {"error": next(scores)}}
        best = {"metric_for_best_model": "error", "greater_is_better": False}
        return t.trained(
            machines(), uri, parts=parts, save_steps=2, save_total_limit=1, **BEST, **best
        )

    t.assert_same_end(run(memory_root), run(None))


@pytest.mark.parametrize("way", ["deleted", "deleted before a resume", "outscored"])
def test_a_best_step_that_another_process_retired_gives_way_to_the_next(
    t, machines, memory_root, way
):
    import torch
    from transformers import GPT2LMHeadModel

    def meddle():
        trainer.manager.wait()
        if way == "outscored":
            CheckpointManager(memory_root).set_metrics(4, {"eval_error": 0})
        else:
            CheckpointManager(memory_root).delete(2)

    def make(*callbacks):
        scores = {1: 9, 2: 1, 3: 8, 4: 2, 5: 7, 6: 7}
        parts = {"compute_metrics": lambda _: {"error": scores[trainer.state.global_step]}}
        best = BEST | {"metric_for_best_model": "error", "greater_is_better": False}
        best["save_total_limit"] = 1
        return t.make(machines(), memory_root, parts=parts, callbacks=callbacks, **best)

    t.trained(stock := machines(), **BEST)
    if way == "deleted before a resume":
        with pytest.raises(t.Crash):
            (trainer := make(t.At(4, meddle), t.At(5))).train()
        trainer = make()
    else:
        trainer = make(t.At(4, meddle))
    with pytest.warns(UserWarning, match="best step") as said:
        trainer.train()

    assert "step 4" in str(said[-1].message)
    assert trainer.state.best_model_checkpoint == f"{memory_root}/step_4"
    expected = GPT2LMHeadModel.from_pretrained(stock / "checkpoint-4").state_dict()
    torch.testing.assert_close(trainer.model.state_dict(), expected, rtol=0, atol=0)


def test_a_best_step_that_was_saved_again_under_a_pin(t, machines, memory_root):
    from transformers import GPT2LMHeadModel

    from tensorkeep.integrations import from_pretrained

    arguments = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    oracle = t.trained(machines(), **arguments)
    best = oracle.state.best_global_step
    with pytest.raises(SystemExit):  # The step is saved before its evaluation, and again after it.
        t.trained(machines(), memory_root, callbacks=[t.At(best - 1, t.sigterm)], **arguments)

    with contextlib.ExitStack() as evaluator:
        evaluator.enter_context(CheckpointManager(memory_root).pin(best))
        resumed = t.make(machines(), memory_root, **arguments)
        leave = t.At(best, lambda: (resumed.manager.wait(), evaluator.close()), "on_save")
        resumed.add_callback(leave)
        resumed.train()

    assert f"step_{best}" not in filesystem.listdir(memory_root)
    t.assert_same_end(resumed, oracle)
    resumed.model = from_pretrained(GPT2LMHeadModel, resumed.state.best_model_checkpoint)
    t.assert_same_end(resumed, oracle)


def test_early_stopping_keeps_its_count_and_stays_stopped(t, machines, memory_root):
    from transformers import EarlyStoppingCallback

    def run(uri, patience=3, more=()):
        callbacks = [EarlyStoppingCallback(patience), *more]
        return t.trained(machines(), uri, callbacks=callbacks, num_train_epochs=4, **EARLY_BEST)

    oracle = run(None)
    last = oracle.state.global_step
    assert last < 12
    with pytest.raises(t.Crash):
        run(memory_root, more=[t.At(last - 1)])

    for taken in ([last], []):
        t.assert_same_end(resumed := run(memory_root), oracle)
        assert t.steps_taken(resumed) == taken
    assert t.steps_taken(run(memory_root, patience=4))[0] == last + 1


def test_callbacks_get_their_own_state_back(t, machines, memory_root):
    from transformers.trainer_callback import ExportableState, TrainerCallback

    class Counter(TrainerCallback, ExportableState):
        def __init__(self, stride, total=0):
            self.stride, self.total, self.calls = stride, total, 0

        def on_step_end(self, *args, **kwargs):
            self.total, self.calls = self.total + self.stride, self.calls + 1

        def state(self):
            arguments = {"stride": self.stride, "total": self.total}
            return {"args": arguments, "attributes": {"calls": self.calls}}

    crashed(t, machines(), memory_root, 4, callbacks=[Counter(1), Counter(10)])
    t.trained(machines(), memory_root, callbacks=(counters := [Counter(1), Counter(10)]))

    assert [(counter.total, counter.calls) for counter in counters] == [(6, 6), (60, 6)]


def test_a_subclass_gets_its_own_files_back(t, machines, memory_root):
    from transformers import Trainer

    class Averaging(Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}", "ema")
            folder.mkdir()
            (folder / "step.txt").write_text(str(self.state.global_step))

        def train(self):
            return super().train()

        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            Path(output_dir, "card.md").write_text("card")

        def _load_from_checkpoint(self, folder, model=None):
            super()._load_from_checkpoint(folder, model)
            self.found = [Path(folder, name).read_text() for name in ("ema/step.txt", "card.md")]

    crashed(t, machines(), memory_root, 4, kind=Averaging)
    resumed = t.trained(output_dir := machines(), memory_root, kind=Averaging)
    resumed.save_model()

    assert isinstance(resumed, Averaging)
    assert resumed.found == ["4", "card"]
    assert (output_dir / "model.safetensors").exists()


def test_what_on_save_writes_stays_and_misleads_no_resume(t, machines, memory_root):
    from transformers.trainer_utils import get_last_checkpoint

    output_dir = machines()
    note = t.At(2, lambda: (output_dir / "checkpoint-2/note").write_text("hello"), "on_save")
    crashed(t, output_dir, memory_root, 4, callbacks=[note])

    resumed = t.trained(output_dir, memory_root, resume=get_last_checkpoint(output_dir))

    assert t.steps_taken(resumed) == [5, 6]
    assert [path.name for path in output_dir.rglob("*")] == ["checkpoint-2", "note"]


@pytest.mark.parametrize(
    ("spelling", "model"),
    [("none", "gpt2"), ("true", "lora"), ("folder", "gpt2"), ("in place", "gpt2")],
)
def test_taking_over_a_stock_run(t, machines, memory_root, spelling, model):
    arguments = EARLY_BEST | {"save_total_limit": 2}
    if model == "lora":
        arguments |= {"model": lambda: t.lora(unfreeze=False), "greater_is_better": True}
    oracle = t.trained(machines(), **arguments)
    crashed(t, stock := machines(), None, 4, **arguments)
    before = {path: path.read_bytes() for path in stock.rglob("*") if path.is_file()}
    root = stock if spelling == "in place" else memory_root
    resume = {"true": True, "folder": str(stock / "checkpoint-4")}.get(spelling)

    crashed(t, stock, root, 5, resume=resume, **arguments)
    assert {path: path.read_bytes() for path in before} == before
    for folder in stock.glob("checkpoint-*"):
        shutil.rmtree(folder)
    resumed = t.trained(machines(), root, resume=resume, **arguments)

    assert oracle.state.best_global_step < 5
    assert t.steps_taken(resumed) == [6]
    t.assert_same_end(resumed, oracle)


@pytest.mark.parametrize(
    "file", ["trainer_state.json", "optimizer.pt", "scheduler.pt", "model.safetensors"]
)
def test_a_torn_stock_checkpoint_is_passed_over(t, machines, memory_root, file):
    crashed(t, stock := machines(), None, 5)
    torn = stock / "checkpoint-5" / file
    torn.write_bytes(torn.read_bytes()[:-100])

    with pytest.warns(UserWarning, match="checkpoint-5"):
        resumed = t.trained(stock, memory_root)

    assert t.steps_taken(resumed) == [5, 6]
    t.assert_same_end(resumed, t.trained(machines()))
    assert list(stock.glob(f"replaced-*/checkpoint-5/{file}"))


@pytest.mark.parametrize(
    ("spelling", "lost"),
    [("in place", "optimizer.pt"), ("the mirror", "rng_state.pth"), ("a folder", "scheduler.pt")],
)
def test_taking_over_a_mirror_in_a_bucket(t, machines, gcs_root, spelling, lost):
    crashed(t, stock := machines(), None, 5, **EARLY_BEST)
    (stock / "checkpoint-5" / lost).unlink()
    filesystem.copy(stock, mirror := f"{gcs_root}/mirror")
    root = mirror if spelling == "in place" else f"{gcs_root}/run"
    resume = {"the mirror": mirror, "a folder": f"{mirror}/checkpoint-4"}.get(spelling)

    with warnings.catch_warnings(record=True, action="always") as caught:
        resumed = t.trained(machines(), root, resume=resume, **EARLY_BEST)

    said = " ".join(str(warning.message) for warning in caught)
    assert ("checkpoint-5" in said) == (spelling != "a folder")
    assert ("Taking over" in said) == (spelling == "in place")
    assert t.steps_taken(resumed) == [5, 6]
    assert resumed.state.best_global_step < 4
    t.assert_same_end(resumed, t.trained(machines(), **EARLY_BEST))


def test_a_stock_checkpoint_that_lacks_a_shard_is_passed_over(t, machines, memory_root):
    from transformers import AutoModelForCausalLM

    crashed(t, stock := machines(), None, 5)
    for folder in (stock / "checkpoint-4", stock / "checkpoint-5"):
        model = AutoModelForCausalLM.from_pretrained(folder)
        (folder / "model.safetensors").unlink()
        model.save_pretrained(folder, max_shard_size=2000)
    next(folder.glob("model-00002-*")).unlink()

    with pytest.warns(UserWarning, match="checkpoint-5"):
        resumed = t.trained(stock, memory_root)

    assert t.steps_taken(resumed) == [5, 6]
    t.assert_same_end(resumed, t.trained(machines()))


def test_taking_over_weights_that_saving_renamed(t, machines, memory_root):
    crashed(t, stock := machines(), None, 2, model=t.mixture)
    with pytest.raises(ValueError, match="other names"):
        t.trained(stock, memory_root, model=t.Plain)

    resumed = t.trained(stock, memory_root, model=t.mixture)

    t.assert_same_end(resumed, t.trained(machines(), model=t.mixture))


@pytest.mark.parametrize("part", ["state", "position"])
def test_side_files_that_no_trainer_wrote_are_named(t, machines, memory_root, part):
    import msgspec

    t.trained(machines(), memory_root, max_steps=1)
    with tensorkeep.open_checkpoint(step := f"{memory_root}/step_1") as opened:
        files = dict(opened.files)
    if part == "state":
        files["trainer_state.json"] = b'{"global_step": "one"}'
    else:
        position = msgspec.msgpack.decode(files["data_position.msgpack"])
        position["at_start"]["numpy"][2] = 1 << 30
        files["data_position.msgpack"] = msgspec.msgpack.encode(position)
    manager = CheckpointManager(memory_root)
    saved = manager.restore()
    manager.save(1, saved.state, metadata=saved.metadata, files=files, rewind=True)

    with pytest.raises(tensorkeep.CorruptCheckpointError, match=step):
        t.trained(machines(), memory_root)


@pytest.mark.parametrize(
    ("kind", "place", "old", "new"),
    [
        ("RandomState", "own_at_save", rb'"pos": \d+', b'"pos": 1073741824'),  # NumPy trusts it.
        ("Generator", "at_start", b"PCG64", b"PCG65"),
        ("Random", "own_at_save", rb"\d+\]", b"625]"),
        ("Random", "at_start", b"null", b"[]"),
        ("torch", "own_at_save", rb"(?s).\Z", b""),
    ],
)
def test_a_malformed_state_of_the_datas_generator_is_damage(
    t, machines, memory_root, kind, place, old, new
):
    import msgspec
    import numpy as np
    import torch

    generator = {
        "RandomState": np.random.RandomState(0),
        "Generator": np.random.default_rng(0),
        "Random": random.Random(0),
        "torch": torch.Generator(),
    }[kind]
    parts = {"data_collator": t.OwnMasks(generator)}
    crashed(t, machines(), memory_root, 1, parts=parts)
    with tensorkeep.open_checkpoint(step := f"{memory_root}/step_1") as opened:
        files = dict(opened.files)
    position = msgspec.msgpack.decode(files["data_position.msgpack"])
    states = position[place].get("own", position[place])
    ((path, state),) = states.items()
    states[path] = re.sub(old, new, state)
    files["data_position.msgpack"] = msgspec.msgpack.encode(position)
    manager = CheckpointManager(memory_root)
    saved = manager.restore()
    manager.save(1, saved.state, metadata=saved.metadata, files=files, rewind=True)

    with pytest.raises(tensorkeep.CorruptCheckpointError, match=f"{step}.*{path}"):
        t.trained(machines(), memory_root, parts=parts)


@pytest.mark.parametrize("kind", ["its own state", "its own bits", "another kind"])
def test_a_state_that_only_does_not_fit_is_no_damage(t, machines, memory_root, kind):
    import numpy as np

    class Counter(random.Random):
        def getstate(self):
            return 1

    class Bits(np.random.PCG64):
        pass

    before, after = {
        "its own state": (Counter(), Counter()),
        "its own bits": (np.random.RandomState(Bits()), np.random.RandomState(Bits())),
        "another kind": (random.Random(), np.random.default_rng()),
    }[kind]
    crashed(t, machines(), memory_root, 1, parts={"data_collator": t.OwnMasks(before)})

    with pytest.warns(UserWarning, match="may differ.*generator"):
        t.trained(machines(), memory_root, parts={"data_collator": t.OwnMasks(after)})


def test_the_state_of_an_accelerators_generator_resumes(t, machines, memory_root):
    import torch

    class OnGpu(torch.Generator):
        """Its state is a seed and an offset, which a CPU's generator would refuse."""

        device = torch.device("cuda")

        def get_state(self):
            return self.state

        def set_state(self, state):
            self.state = state

    def parts(state):
        dataset = t.Noisy()
        dataset.other = OnGpu()
        dataset.other.set_state(state)
        return {"train_dataset": dataset}

    crashed(t, machines(), memory_root, 1, parts=parts(saved := torch.arange(16).byte()))
    resumed = t.trained(machines(), memory_root, parts=parts(torch.zeros(16).byte()))

    assert torch.equal(resumed.train_dataset.other.state, saved)


def test_a_stock_checkpoint_runs_no_code(t, machines, memory_root, tmp_path):
    import torch

    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    crashed(t, stock := machines(), None, 1)
    torch.save(Touch(), stock / "checkpoint-1/scheduler.pt")

    with pytest.raises(Exception, match=r"[Ww]eights.only"):
        t.trained(stock, memory_root)
    assert not (tmp_path / "ran").exists()


def test_the_spellings_of_resume(t, machines, memory_root):
    root, other = f"{memory_root}/run", f"{memory_root}/other"
    oracle = t.trained(machines())
    with pytest.raises(ValueError, match="no checkpoint"):
        t.trained(machines(), root, resume=True)
    crashed(t, machines(), root, 4, resume=False)
    with pytest.raises(ValueError, match="step 4"):
        t.trained(machines(), root, resume=False)
    with pytest.raises(FileNotFoundError):
        t.trained(machines(), root, resume=str(machines() / "checkpoint-9"))

    forked = t.trained(machines(), other, resume=f"{root}/step_2")
    assert forked.manager.steps() == t.steps_taken(forked) == [3, 4, 5, 6]
    t.assert_same_end(forked, oracle)
    with pytest.raises(ValueError, match="reached step 6"):
        t.trained(machines(), other, resume=root)
    t.assert_same_end(t.trained(machines(), root, resume=f"{root}/"), oracle)


@pytest.mark.parametrize("verb", ["sync", "convert"])
def test_a_copy_of_one_step_resumes(t, machines, tmp_path, verb):
    crashed(t, machines(), tmp_path / "run", 4, options={"deltas": True})
    copy = tmp_path / "kept"
    command = [sys.executable, "-m", "tensorkeep", verb, tmp_path / "run/step_4", copy]
    subprocess.run(command, check=True)

    resumed = t.trained(machines(), tmp_path / "new", resume=copy)

    assert t.steps_taken(resumed) == [5, 6]
    t.assert_same_end(resumed, t.trained(machines()))


def test_naming_a_step_of_the_run_deletes_no_later_one(t, machines, tmp_path):
    root, output_dir = tmp_path / "run", machines()
    crashed(t, output_dir, root, 4)
    for name in (root / "step_2", output_dir / "checkpoint-2"):
        with pytest.raises(ValueError, match="delete the steps after 2"):
            t.trained(output_dir, root, resume=name)
    assert CheckpointManager(root).steps() == [1, 2, 3, 4]

    for step in (3, 4):
        shutil.rmtree(root / f"step_{step}")
    crashed(t, output_dir, root, 5, resume=root / "step_2")
    with pytest.warns(UserWarning, match="Resuming from .*step_5"):
        restarted = t.trained(output_dir, root, resume=root / "step_2")

    assert t.steps_taken(restarted) == [6]
    t.assert_same_end(restarted, t.trained(machines()))


def test_an_evaluator_follows_the_run(t, machines, gcs_root):
    import torch
    from transformers import AutoModelForCausalLM

    from tensorkeep.integrations import from_pretrained

    t.trained(stock := machines(), max_steps=3)
    trainer, seen = t.make(machines(), gcs_root, max_steps=3, options={"deltas": True}), []
    with ThreadPoolExecutor(1) as pool:
        followed = pool.submit(lambda: [*islice(CheckpointManager(gcs_root).follow(None, 60), 3)])
        trainer.train()

    for step in followed.result():
        ours = from_pretrained(AutoModelForCausalLM, f"{gcs_root}/step_{step}")
        theirs = AutoModelForCausalLM.from_pretrained(stock / f"checkpoint-{step}")
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
        seen.append(step)
    assert seen == [1, 2, 3]


def test_a_second_call_goes_on_from_the_first(t, machines, memory_root):
    arguments = {"lr_scheduler_type": "constant"}
    trainer = t.trained(machines(), memory_root, max_steps=4, **arguments)
    trainer.train()
    trainer.args.max_steps = 6
    trainer.train()

    assert t.steps_taken(trainer) == [1, 2, 3, 4, 5, 6]
    t.assert_same_end(trainer, t.trained(machines(), **arguments))


def test_a_trainer_is_freed_without_the_garbage_collector(t, machines, memory_root):
    gc.disable()
    try:
        trainer = weakref.ref(t.trained(machines(), memory_root, max_steps=1))
        assert trainer() is None
    finally:
        gc.enable()


def test_save_only_model(t, machines, memory_root):
    crashed(t, machines(), memory_root, 2, save_only_model=True)
    assert set(tensorkeep.load(f"{memory_root}/step_2")) == {"model"}

    with pytest.warns(UserWarning, match="save_only_model"):
        assert t.steps_taken(t.trained(machines(), memory_root)) == [3, 4, 5, 6]


@pytest.mark.parametrize("way", ["default", "handle_sigterm", "enable_jit_checkpoint"])
@pytest.mark.parametrize("step", [1, 2])
def test_sigterm_saves_the_step_under_way(t, machines, memory_root, way, step):
    arguments = {"save_strategy": "epoch", "eval_strategy": "epoch"}
    handler = signal.getsignal(signal.SIGTERM)
    trainer = t.make(
        machines(),
        memory_root,
        callbacks=[t.At(step, t.sigterm)],
        options={"handle_sigterm": True} if way == "handle_sigterm" else {},
        enable_jit_checkpoint=way == "enable_jit_checkpoint",
        **arguments,
    )
    if way == "default":
        with pytest.raises(SystemExit, match="143"):
            trainer.train()
    else:
        trainer.train()

    assert signal.getsignal(signal.SIGTERM) is handler
    assert trainer.manager.steps() == [step + 1]
    resumed = t.trained(machines(), memory_root, **arguments)
    t.assert_same_end(resumed, t.trained(machines(), **arguments))


def test_the_programs_own_handler_hears_of_sigterm_after_the_save(t, machines, memory_root):
    seen, manager = [], CheckpointManager(memory_root)
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(manager.steps()))
    try:
        with pytest.raises(SystemExit):
            t.trained(machines(), memory_root, callbacks=[t.At(1, t.sigterm)], save_steps=100)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [[2]]


def test_a_resume_reads_its_step_once(t, machines, tmp_path):
    def big():
        return t.gpt2(n_embd=128)

    t.trained(machines(), root := tmp_path / "run", model=big, max_steps=1)
    size = sum(file.stat().st_size for file in root.rglob("*") if file.is_file())
    before = tensorkeep.metrics()["file"]["bytes_read"]
    t.trained(machines(), root, model=big, max_steps=1)

    assert 0.9 * size < tensorkeep.metrics()["file"]["bytes_read"] - before < 1.2 * size


@pytest.mark.parametrize("step", [2, 6])
def test_a_failed_background_save_is_raised(t, machines, memory_root, step):
    from tensorkeep.testing import Faults
    from tests.support.runs import through

    def deny(_):
        raise PermissionError("denied")

    faults = Faults()
    faults.before(deny, slot="commit", path=f"*step_{step}/*.safetensors")
    with pytest.raises(PermissionError):
        t.trained(machines(), through(faults, memory_root))
    assert step not in CheckpointManager(memory_root).steps()


def test_what_cannot_be_served_is_refused_when_attached(t, machines, memory_root, monkeypatch):
    from transformers import Trainer

    from tensorkeep.integrations import checkpoint_trainer

    class OwnLoop(Trainer):
        def train(self):
            self.training_step(self.model, {})

    with pytest.raises(ValueError, match=r"OwnLoop\.train"):
        t.make(machines(), memory_root, kind=OwnLoop)
    with pytest.raises(TypeError, match="keep_lats"):
        t.make(machines(), memory_root, options={"keep_lats": 1})
    with pytest.raises(ValueError, match="eval_loss"):
        options = {"keep_best": 1, "best_metric": "train_loss"}
        t.make(machines(), memory_root, options=options, **BEST)
    trainer = t.make(machines())
    for target, name, value, fact in [
        (trainer, "is_deepspeed_enabled", True, "DeepSpeed"),
        (trainer.args, "push_to_hub", True, "hub_strategy"),
        (Trainer, "_load_rng_state", None, "_load_rng_state"),
        (Trainer, "_load_best_model", None, "_load_best_model"),
        (Trainer, "_save", lambda self, folder: None, "_save takes"),
        (Trainer, "_save_checkpoint", lambda self, model, trial: None, "does not call save_model"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(target, name, value)
            with pytest.raises((ValueError, RuntimeError), match=fact):
                checkpoint_trainer(trainer, memory_root)
    assert type(trainer) is Trainer


def test_killed_in_the_middle_of_a_save(t, machines, gcs_server, gcs_root):
    kill_before_commit(gcs_server, 4, t.trained, machines(), gcs_root)

    resumed = t.trained(machines(), gcs_root)

    assert t.steps_taken(resumed) == [4, 5, 6]
    t.assert_same_end(resumed, t.trained(machines()))


def test_on_two_ranks(t, tmp_path):
    assert on_torch(2, t.on_ranks, tmp_path) == [0, 0]


def test_each_rank_has_its_own_generators(t, tmp_path):
    assert on_torch(2, t.own_generators_on_ranks, tmp_path) == [0, 0]


def test_samplers_resume_on_ranks_and_another_number_of_ranks_warns(t, tmp_path):
    t.trained(tmp_path / "lone", tmp_path / "resized", max_steps=1)

    assert on_torch(2, t.samplers_on_ranks, tmp_path) == [0, 0]

    with pytest.warns(UserWarning, match="may repeat"):
        t.trained(tmp_path / "lone", tmp_path / "resized", max_steps=3)


def test_batches_that_one_rank_reads_for_all(t, tmp_path):
    """Accelerate's own resume skips only one rank's share of them."""
    assert on_torch(2, t.dispatch_on_ranks, tmp_path) == [0, 0]
