"""GPT-2 into a model that already exists, and 20,000 small tensors in PyTorch and JAX."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import tensorkeep

from .race import gpt2_file, race, resident_mib, run_parts, verdict

OURS, PEER = "tensorkeep", "safetensors load_model"

LOADERS: dict[str, Callable[[Path, Any], object]] = {
    OURS: lambda folder, model: tensorkeep.load(folder / "ours", into=model),
    "tensorkeep, from the peer's file": lambda folder, model: tensorkeep.load(
        folder / "model.safetensors", into=model
    ),
    PEER: lambda folder, model: safetensors.torch.load_model(model, folder / "model.safetensors"),
    "torch.load, load_state_dict": lambda folder, model: model.load_state_dict(
        torch.load(folder / "model.pt")
    ),
}


def blank_model() -> Any:
    """GPT-2 with all of its memory touched, and every weight wrong."""
    with torch.device("meta"):
        model = GPT2LMHeadModel(GPT2Config())
    model.to_empty(device="cpu").tie_weights()
    return blanked(model)


def blanked(model: Any) -> Any:
    for tensor in model.state_dict().values():
        tensor.fill_(-1)
    return model


def extra_memory(name: str, folder: Path) -> float:
    """In a new process: the MiB by which one load raises the peak."""
    model = blank_model()
    before = resident_mib("VmRSS")
    LOADERS[name](folder, model)
    return resident_mib("VmHWM") - before


def load_into_a_model(folder: Path) -> None:
    folder.mkdir()
    trained, model = blank_model(), blank_model()
    tensorkeep.load(gpt2_file(), into=trained.transformer, exclude="*.attn.bias")
    tensorkeep.save(folder / "ours", trained)
    safetensors.torch.save_model(trained, folder / "model.safetensors")
    torch.save(trained.state_dict(), folder / "model.pt")
    for load in LOADERS.values():
        load(folder, blanked(model))
        torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)

    contenders = {name: partial(load, folder, model) for name, load in LOADERS.items()}
    best = race("GPT-2, load(into=model), warm", contenders, rounds=9)
    verdict("speed against load_model", best[PEER] / best[OURS], at_least=1)

    print("\nPeak resident memory beyond the model's, mapped files included")
    spawn = multiprocessing.get_context("spawn")
    extra = {}
    for name in (OURS, PEER):
        with ProcessPoolExecutor(1, spawn) as child:
            extra[name] = child.submit(extra_memory, name, folder).result()
        print(f"  {name:44}{extra[name]:10.0f} MiB")
    weights = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
    verdict(
        "our extra memory, as a share of the weights", 100 * extra[OURS] / weights, "%", at_most=10
    )


def many_small_tensors(folder: Path) -> None:
    import jax
    import safetensors.flax

    folder.mkdir()
    ours, theirs = folder / "ours", folder / "theirs.safetensors"
    state = {f"layers.{n}.weight": torch.full((1024,), float(n)) for n in range(20_000)}

    def save_durably() -> None:
        safetensors.torch.save_file(state, theirs)
        with theirs.open("rb") as file:
            os.fsync(file.fileno())

    def copy_in() -> None:
        for name, tensor in safetensors.torch.load_file(theirs).items():
            state[name].copy_(tensor)

    races: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "PyTorch save": (partial(tensorkeep.save, ours, state), save_durably),
        "PyTorch load": (
            partial(tensorkeep.load, ours),
            lambda: {name: t.clone() for name, t in safetensors.torch.load_file(theirs).items()},
        ),
        "PyTorch load in place": (partial(tensorkeep.load, ours, into=state), copy_in),
        "JAX load": (
            lambda: jax.block_until_ready(tensorkeep.load(ours, framework="jax")),
            lambda: jax.block_until_ready(safetensors.flax.load_file(theirs)),
        ),
    }
    for what, (own, peer) in races.items():
        best = race(f"20,000 tensors of 4 KiB, {what}", {OURS: own, "safetensors": peer}, rounds=3)
        verdict("speed against safetensors", best["safetensors"] / best[OURS], at_least=1)


def main() -> None:
    run_parts(load_into_a_model, many_small_tensors)


if __name__ == "__main__":
    main()
