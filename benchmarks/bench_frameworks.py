"""GPT-2 into a model that already exists: time, and memory beyond the model's own."""

import multiprocessing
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
    tensorkeep.load(gpt2_file(), into=trained.transformer, strict=False)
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


def main() -> None:
    run_parts(load_into_a_model)


if __name__ == "__main__":
    main()
