"""Tiny Trainers, which tests run in their own process, in a child, or on ranks."""

import gc
import os
import random
import re
import shutil
import signal
import warnings
from functools import partial
from itertools import chain, islice, product
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from tensorkeep.integrations import checkpoint_trainer, from_pretrained

VOCABULARY = 32


class Crash(Exception):
    pass


class At(TrainerCallback):
    """Acts at the beginning of the step after `step`, or at another event of `step`."""

    def __init__(self, step, action=None, event="on_step_begin"):
        def act(args, state, control, **_):
            if state.global_step == step:
                (action or crash)()

        setattr(self, event, act)


def crash():
    raise Crash


def sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


class Steps(TrainerCallback):
    def __init__(self):
        self.taken = []

    def on_step_end(self, args, state, control, **_):
        self.taken.append(state.global_step)


# These two write to no weight. As the library's own, they leave the Trainer's saves overlapped.
At.__module__ = Steps.__module__ = TrainerCallback.__module__


def samples(count, seed=0):
    rows = torch.randint(VOCABULARY, (count, 6), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in rows]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(samples(10))


def masking(rows):
    """Draws from the global generator, as the collator for masked language models does."""
    ids = torch.stack([row["input_ids"] for row in rows])
    share = (random.random() + np.random.rand()) / 3
    return {"input_ids": ids.masked_fill(torch.rand(ids.shape) < share, 0), "labels": ids}


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator).item()
    return generator.random()


def noisy(ids, generator):
    return (ids + int(draw(generator) * VOCABULARY)) % VOCABULARY


def own_masking(rows, generator):
    ids = torch.stack([row["input_ids"] for row in rows])
    return {"input_ids": noisy(ids, generator), "labels": ids}


class OwnMasks:
    def __init__(self, generator=None):
        self.generator = generator or np.random.default_rng(0)

    def __call__(self, rows):
        return own_masking(rows, self.generator)


def every_kind_of_masks():
    """Each kind of generator, and each way in which a function can hold one."""
    enclosed = torch.Generator().manual_seed(0)
    stages = {
        "method": OwnMasks(np.random.RandomState(0)).__call__,
        "partial": partial(own_masking, generator=random.Random(0)),
        "closure": lambda rows: own_masking(rows, enclosed),
        "object": OwnMasks(),
    }

    def collate(rows):
        batches = [stage(rows) for stage in stages.values()]
        return batches[0] | {"input_ids": sum(each["input_ids"] for each in batches) % VOCABULARY}

    return collate


def seeded_masks():
    words = ["[PAD]", "[MASK]", *"abcdefghijkl"]
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.9, seed=1)


class Noisy(torch.utils.data.Dataset):
    def __init__(self, count=10):
        self.rows, self.generator = samples(count), random.Random(count)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, at):
        return self.rows[at] | {"input_ids": noisy(self.rows[at]["input_ids"], self.generator)}


class LazilyNoisy(Noisy):
    """Makes its generator on first use, in each process that reads it."""

    process = None

    def __init__(self, count=10):
        self.rows = samples(count)

    def __getitem__(self, at):
        if self.process != os.getpid():
            worker = torch.utils.data.get_worker_info()
            self.process, self.generator = os.getpid(), random.Random(worker.id if worker else 7)
        return super().__getitem__(at)


class Shuffled(torch.utils.data.IterableDataset):
    def __init__(self, generator=None):
        self.generator = generator

    def __iter__(self):
        self.generator = self.generator or np.random.default_rng(0)
        yield from sorted(samples(10), key=lambda _: draw(self.generator))


class Reseeding(TrainerCallback):
    def on_epoch_begin(self, args, state, control, train_dataloader, **_):
        train_dataloader.dataset.generator.seed(int(state.epoch))


class WithReplacement(torch.utils.data.Sampler):
    """Draws each index only when it is asked for it."""

    def __init__(self, count):
        self.count, self.generator = count, np.random.default_rng(1)

    def __len__(self):
        return self.count

    def __iter__(self):
        return (int(self.generator.integers(self.count)) for _ in range(self.count))


class OwnPicks(Trainer):
    def _get_train_sampler(self, train_dataset=None):
        return WithReplacement(len(self.train_dataset))


class InPlace(torch.utils.data.Sampler):
    """Each epoch's order is made from the last one's."""

    def __init__(self, generator, indices=None):
        self.generator, self.indices = generator, list(range(10)) if indices is None else indices

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        self.generator.shuffle(self.indices)
        return iter(self.indices)


class InSetEpoch(InPlace):
    def set_epoch(self, epoch):
        self.generator.shuffle(self.indices)

    def __iter__(self):
        return iter(self.indices)


class Counting(torch.utils.data.Sampler):
    """A program that resumes tells it how many epochs have gone by."""

    def __init__(self, epochs=0):
        self.epochs, self.order = epochs, []

    def __len__(self):
        return 10

    def __iter__(self):
        self.order = random.Random(self.epochs).sample(range(10), 10)
        self.epochs += 1
        return iter(self.order)


class Permuting(Counting):
    """Keeps each epoch's order, which owes nothing to the last one's."""

    def __iter__(self):
        self.order = torch.randperm(10)
        return iter(self.order.tolist())


class Broadcasting(InPlace):
    """Only the first rank keeps the order."""

    def __iter__(self):
        if torch.distributed.get_rank() == 0:
            super().__iter__()
        torch.distributed.broadcast(order := torch.tensor(self.indices), 0)
        return iter(order.tolist())


class Resampled(Noisy):
    """Draws each epoch's rows from the global generator."""

    def set_epoch(self, epoch):
        self.rows = tuple(random.sample(samples(10), 10))


class SeededByEpoch(Noisy):
    def __init__(self):
        self.rows = tuple(samples(10))

    def set_epoch(self, epoch):
        self.generator = random.Random(epoch)


def sampling(sampler):
    return type("Sampling", (Trainer,), {"_get_train_sampler": lambda *_: sampler})


class ShuffledInPlace(torch.utils.data.IterableDataset):
    def __init__(self):
        self.rows, self.generator = samples(10), random.Random(0)

    def __iter__(self):
        self.generator.shuffle(self.rows)
        return iter(self.rows)


class Reordering(TrainerCallback):
    def on_epoch_begin(self, args, state, control, train_dataloader, **_):
        dataset = train_dataloader.dataset
        dataset.rows = dataset.generator.sample(samples(10), 10)


class OwnOrder(Trainer):
    def _get_train_sampler(self, train_dataset=None):
        generator = torch.Generator().manual_seed(1)
        return transformers.trainer_pt_utils.LengthGroupedSampler(
            1, lengths=[1] * len(self.train_dataset), generator=generator
        )


class OwnLoader(Trainer):
    """One generator shuffles, and seeds the workers."""

    def get_train_dataloader(self):
        options = {"num_workers": 1, "persistent_workers": True, "collate_fn": masking}
        generator = torch.Generator().manual_seed(1)
        return self.accelerator.prepare(
            torch.utils.data.DataLoader(self.train_dataset, 2, True, generator=generator, **options)
        )


class OwnSkipping(Trainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        return islice(dataloader, num_batches, None)


class Inspecting(Trainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        resumed = super().get_resumed_dataloader(dataloader, num_batches)
        assert resumed.dataset is self.train_dataset
        return resumed


class SkippingByAccelerate(Trainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        return transformers.trainer.skip_first_batches(dataloader, num_batches)


class SkippingAtOnce(Trainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        batches = iter(dataloader)
        list(islice(batches, num_batches))
        return batches


class SkippingLazily(Trainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        yield from super().get_resumed_dataloader(dataloader, num_batches)


class Wrapping(Trainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        return iter(super().get_resumed_dataloader(dataloader, num_batches))


class Peeking(Trainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        batches = iter(super().get_resumed_dataloader(dataloader, num_batches))
        return chain([next(batches)], batches)


class ReadingAll(Trainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        return list(dataloader)[num_batches:]


class Unprepared(OwnSkipping):
    def get_train_dataloader(self):
        loader = partial(torch.utils.data.DataLoader, shuffle=True, collate_fn=self.data_collator)
        return loader(self.train_dataset, self.args.train_batch_size)


class Rebuilding(Trainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        parts = {name: getattr(dataloader, name) for name in ("batch_sampler", "collate_fn")}
        return islice(torch.utils.data.DataLoader(dataloader.dataset, **parts), num_batches, None)


class Remaking(Trainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        resumed = super().get_resumed_dataloader(dataloader, num_batches)
        parts = {name: getattr(resumed, name) for name in ("batch_sampler", "collate_fn")}
        return torch.utils.data.DataLoader(resumed.dataset, **parts)


class Discarding(Trainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        super().get_resumed_dataloader(dataloader, num_batches)
        return transformers.trainer.skip_first_batches(dataloader, num_batches)


class Looking(Trainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        resumed = super().get_resumed_dataloader(dataloader, num_batches)
        assert resumed.batch_sampler.skip_batches == num_batches
        next(iter(resumed))
        return resumed


class Reshuffled(torch.utils.data.Dataset):
    """Each call of `set_epoch` builds on the last, and leaves no generator behind."""

    def __init__(self):
        self.rows = list(samples(10))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]

    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.rows)


class Reloading(Trainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        return super().get_resumed_dataloader(self.get_train_dataloader(), num_batches)


class Seeking(Trainer):
    """Its sampler goes straight to a place, as a loader with a stored state does."""

    def _get_train_sampler(self, train_dataset=None):
        self.sampler = FromPlace()
        return self.sampler

    def get_resumed_dataloader(self, dataloader, num_batches):
        self.sampler.place = self.state.global_step % 3 * 4
        return dataloader


class SeekingNear(Seeking):
    """It leaves the last batch, or none, to the stock method."""

    def get_resumed_dataloader(self, dataloader, num_batches):
        rest = self.state.global_step % 2
        super().get_resumed_dataloader(dataloader, num_batches)
        self.sampler.place -= rest * self.args.train_batch_size
        return super(Seeking, self).get_resumed_dataloader(dataloader, rest)


class FromPlace(torch.utils.data.Sampler):
    place = 0

    def __len__(self):
        return 10

    def __iter__(self):
        place, self.place = self.place, 0
        return iter(range(place, 10))


def draw_from_all():
    return random.random(), np.random.rand(), torch.rand(())


class DrawingAround(Trainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        draw_from_all()
        resumed = super().get_resumed_dataloader(dataloader, num_batches)
        draw_from_all()
        return resumed


class Listing(Trainer):
    """Its loader is no `DataLoader`, so Accelerate cannot skip in it."""

    def get_train_dataloader(self):
        return [transformers.default_data_collator([row]) for row in samples(5)]


class FallingBack(Listing):
    def get_resumed_dataloader(self, dataloader, num_batches):
        try:
            return super().get_resumed_dataloader(dataloader, num_batches)
        except AttributeError:
            return islice(dataloader, num_batches, None)


class Patched(Trainer):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.get_resumed_dataloader = partial(OwnSkipping.get_resumed_dataloader, self)


class OwnSetEpoch(Trainer):
    """Only the loader's own `set_epoch` puts the stream in an epoch's order."""

    def get_train_dataloader(self):
        def set_epoch(epoch):
            stream.generator, loader.iteration = random.Random(epoch), epoch

        loader = self.prepare(torch.utils.data.DataLoader(stream := Shuffled(), 2))
        loader.set_epoch = set_epoch
        return loader

    def prepare(self, loader):
        return loader


class OwnSetEpochPrepared(OwnSetEpoch):
    def prepare(self, loader):
        return self.accelerator.prepare(loader)


class OwnSetEpochAndSkipping(OwnSetEpoch, OwnSkipping):
    pass


def gpt2(n_embd=8):
    sizes = {"n_positions": 8, "n_embd": n_embd, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=VOCABULARY, **sizes, bos_token_id=0, eos_token_id=0)
    )


def lora(unfreeze=True):
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=2,
        lora_dropout=0.1,
        target_modules=["c_attn"],
        modules_to_save=["ln_f"],
        fan_in_fan_out=True,
    )
    model = peft.get_peft_model(gpt2(), config)
    model.get_base_model().transformer.h[0].ln_1.requires_grad_(unfreeze)  # No adapter has this.
    return model


def mixture():
    """Its experts are fused in memory, and apart in a stock checkpoint."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    config = transformers.MixtralConfig(vocab_size=VOCABULARY, **sizes, **counts)
    return transformers.MixtralForCausalLM(config)


def prompted():
    import peft

    sizes = {"num_virtual_tokens": 2, "encoder_hidden_size": 4}
    return peft.get_peft_model(gpt2(), peft.PromptEncoderConfig(task_type="CAUSAL_LM", **sizes))


def with_adapter():
    import peft

    model = gpt2()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    return model


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(6, 2), torch.nn.BatchNorm1d(2))

    def forward(self, input_ids, labels):
        return {"loss": self.layers(input_ids.float()).exp().mean()}


class ShortEpochs(Trainer):
    def __init__(self, *args, callbacks, **kwargs):
        def cut():
            self.control.should_epoch_stop = True

        super().__init__(*args, callbacks=[*callbacks, At(2, cut, "on_step_end")], **kwargs)


def make(
    output_dir, uri=None, *, model=gpt2, kind=Trainer, callbacks=(), parts=(), options=(), **args
):
    """Two epochs of three steps, the last of which has fewer batches. Stock, without `uri`."""
    transformers.set_seed(0)
    defaults = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "weight_decay": 0.1,
        "warmup_steps": 2,
        "save_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    }
    is_seq2seq = issubclass(kind, transformers.Seq2SeqTrainer)
    arguments = transformers.Seq2SeqTrainingArguments if is_seq2seq else TrainingArguments
    parts = {"train_dataset": samples(10), "eval_dataset": samples(4, 1), **dict(parts)}
    trainer = kind(
        model=model and model(),
        args=arguments(str(output_dir), **defaults | args),
        callbacks=[Steps(), *callbacks],
        **parts,
    )
    if uri:
        trainer.manager = checkpoint_trainer(trainer, uri, **dict(options))
    return trainer


def trained(*args, resume=None, **kwargs):
    trainer = make(*args, **kwargs)
    trainer.train(**{} if resume is None else {"resume_from_checkpoint": resume})
    return trainer


def steps_taken(trainer):
    return next(c.taken for c in trainer.callback_handler.callbacks if isinstance(c, Steps))


def assert_same_end(trainer, oracle):
    for name in ("global_step", "best_global_step", "best_metric"):
        assert getattr(trainer.state, name) == getattr(oracle.state, name), name
    assert evaluations(trainer) == evaluations(oracle)
    ours, theirs = (
        {name: whole(tensor) for name, tensor in each.model.state_dict().items()}
        for each in (trainer, oracle)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def evaluations(trainer):
    return [
        (log["step"], log["eval_loss"]) for log in trainer.state.log_history if "eval_loss" in log
    ]


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class Sharding(Trainer):
    """Accelerate turns FSDP on only beside a GPU, though the rest of its path runs on a CPU."""

    version = 2

    def create_accelerator_and_postprocess(self):
        from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState

        super().create_accelerator_and_postprocess()
        state = self.accelerator.state
        state.distributed_type, self.is_fsdp_enabled = DistributedType.FSDP, True
        PartialState().device = state.device = torch.device("cpu")  # FSDP1 refuses "cpu:0".
        state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=self.version,
            state_dict_type="SHARDED_STATE_DICT",  # FSDP1 crashes as it gathers on a CPU.
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=["GPT2Block"],
        )


class Flattening(Sharding):
    version = 1


def as_launched():
    rank = torch.distributed.get_rank()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1", ACCELERATE_USE_CPU="true")


def dispatch_on_ranks(root):
    as_launched()
    gc.freeze()
    warnings.filterwarnings("error", ".*may differ")
    cases = [(0, Trainer), (2, Trainer), (0, Inspecting)]
    for number, (workers, kind) in enumerate(cases):
        arguments = {
            "kind": kind,
            "parts": {"train_dataset": samples(28), "data_collator": masking},
            "accelerator_config": {"dispatch_batches": True},
            "dataloader_num_workers": workers,
            "dataloader_multiprocessing_context": "fork" if workers else None,
            "max_steps": 5,
        }
        oracle = trained(root / "stock", save_strategy="no", **arguments)
        with pytest.raises(Crash):
            trained(root / "first", root / f"run-{number}", callbacks=[At(3)], **arguments)
        assert_same_end(trained(root / "second", root / f"run-{number}", **arguments), oracle)


def own_generators_on_ranks(root):
    as_launched()
    gc.freeze()

    def run(case, machine, uri, *callbacks):
        is_dispatched, is_in_place = case
        collator = OwnMasks(np.random.default_rng(torch.distributed.get_rank()))
        return trained(
            root / machine,
            uri,
            kind=sampling(InPlace(random.Random(0), list(range(20)))) if is_in_place else Trainer,
            callbacks=callbacks,
            parts={"train_dataset": LazilyNoisy(20), "data_collator": collator},
            accelerator_config={"dispatch_batches": is_dispatched},
            eval_strategy="steps",
            eval_steps=2,
            save_strategy="steps" if uri else "no",
        )

    warnings.filterwarnings("error", ".*may differ")
    for number, case in enumerate(product((False, True), repeat=2)):
        uri, oracle = root / f"run-{number}", run(case, "stock", None)
        for step in (2, 3, 5):
            with pytest.raises(Crash):
                run(case, "first", uri, At(step))
        assert_same_end(run(case, "second", uri), oracle)


def samplers_on_ranks(root):
    """Also goes on with the run "resized", which a lone process has begun."""
    as_launched()
    gc.freeze()

    def run(case, machine, uri, *callbacks):
        broadcasting = {"kind": sampling(Broadcasting(random.Random(0), list(range(20))))}
        arguments = {
            "rebalanced": {"train_sampling_strategy": "batch_rebalance"},
            "in set_epoch": {"kind": sampling(InSetEpoch(random.Random(0), list(range(20))))},
            "broadcast": broadcasting,
            "dispatched": broadcasting
            | {
                "accelerator_config": {"dispatch_batches": True},
                "dataloader_num_workers": 1,
                "dataloader_multiprocessing_context": "fork",
            },
        }[case]
        parts = {"train_dataset": samples(20)}
        return trained(root / machine, uri, callbacks=callbacks, parts=parts, **arguments)

    with pytest.warns(UserWarning, match="may repeat"):
        trained(root / "second", root / "resized", max_steps=2)
    warnings.filterwarnings("error", ".*may differ")
    for case in ("rebalanced", "in set_epoch", "broadcast", "dispatched"):
        oracle = run(case, "stock", None)
        with pytest.raises(Crash):
            run(case, "first", root / case, At(4))
        assert_same_end(run(case, "second", root / case), oracle)


def on_ranks(root):
    as_launched()
    lora()
    gc.freeze()
    os.chdir(root)
    resume_the_accelerate_recipe()
    resume_on_ranks(root / "ddp", Trainer, Plain)
    resume_on_ranks(root / "ddp-lora", Trainer, lora)
    resume_on_ranks(root / "fsdp-lora", Sharding, lora)
    resume_on_ranks(root / "fsdp", Sharding, gpt2)
    resume_on_ranks(root / "fsdp1", Flattening, gpt2)
    take_over_on_ranks(root / "fsdp1-stock", Flattening)
    take_over_on_ranks(root / "ddp-stock", Trainer)
    take_over_on_ranks(root / "fsdp-stock", Sharding)


def take_over_on_ranks(root, kind):
    def run(machine, uri, *callbacks):
        best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
        best["save_total_limit"] = 1
        return trained(root / machine, uri, kind=kind, callbacks=callbacks, **best)

    oracle = run("stock", None)
    for uri, step in [(None, 2), (root / "run", 3)]:
        with pytest.raises(Crash):
            run("first", uri, At(step))
        torch.distributed.barrier()
    resumed = run("second", root / "run")

    assert steps_taken(resumed) == [4]
    assert oracle.state.best_global_step < 3
    assert_same_end(resumed, oracle)


def resume_on_ranks(root, kind, model):
    rank = torch.distributed.get_rank()

    def run(machine, uri, *callbacks, **more):
        parts = {"train_dataset": samples(20), "data_collator": masking}
        trainer = make(
            root / machine, uri, kind=kind, model=model, parts=parts, callbacks=callbacks, **more
        )
        torch.manual_seed(rank)
        trainer.train()
        return trainer

    oracle = run("stock", None, save_strategy="no")
    with pytest.raises(Crash):
        run("first", root / "run", At(2))
    with pytest.raises(SystemExit):
        run("second", root / "run", *[At(3, sigterm)] * rank, save_steps=100)
    resumed = run(f"third-{rank}", root / "run")

    assert oracle.args.world_size == 2
    assert hasattr(next(oracle.model.parameters()), "full_tensor") == (kind is Sharding)
    assert isinstance(oracle.model, FullyShardedDataParallel) == (kind is Flattening)
    assert steps_taken(resumed) in ([5, 6], [6])
    assert_same_end(resumed, oracle)
    if model is gpt2:
        served = from_pretrained(GPT2LMHeadModel, root / "run/step_6").state_dict()
        expected = {name: whole(tensor) for name, tensor in oracle.model.state_dict().items()}
        torch.testing.assert_close(served, expected, rtol=0, atol=0)


def resume_the_accelerate_recipe():
    page = (Path(__file__).parents[2] / "docs/huggingface.md").read_text()
    recipe = re.search(r"## Accelerate.*?```python\n(.*?)```", page, re.DOTALL)[1]
    exec(recipe, unbroken := {})
    torch.distributed.barrier()
    if torch.distributed.get_rank() == 0:
        shutil.rmtree("accelerate-run/step_30")
    torch.distributed.barrier()
    exec(recipe, resumed := {})

    assert resumed["restored"].step == 20
    ours, theirs = (each["model"].state_dict() for each in (resumed, unbroken))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
