"""What background and incremental saves of GPT-2 cost the training loop."""

import itertools
import os
import shutil
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import tensorkeep

from .race import gpt2_file, race, resident_mib, run_parts, verdict

ROUNDS = int(os.environ.get("ROUNDS", 7))
MIB = 1 << 20

Start = Callable[[], Callable[[], object]]
"""Begins a background save, and returns the function that waits for it."""


def gpt2() -> dict[str, np.ndarray]:
    state: dict[str, np.ndarray] = tensorkeep.load(gpt2_file())
    return state


def torch_savers(state: dict[str, np.ndarray], folder: Path) -> dict[str, Start]:
    import torch
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    tensors = {name: torch.from_numpy(array) for name, array in state.items()}
    return {
        "tensorkeep": lambda: tensorkeep.save_async(folder / "ours", tensors).result,
        "torch DCP": lambda: dcp.async_save(tensors, checkpoint_id=folder / "dcp").result,
    }


def pause(folder: Path) -> None:
    import jax.numpy as jnp
    import orbax.checkpoint as ocp

    state = gpt2()
    arrays = {name: jnp.array(array) for name, array in state.items()}
    buffers = {name: array.copy() for name, array in state.items()}
    orbax = ocp.AsyncCheckpointer(ocp.StandardCheckpointHandler())
    waits: list[Callable[[], object]] = []

    def copy(name: str) -> None:
        np.copyto(buffers[name], state[name])

    with ThreadPoolExecutor(os.cpu_count()) as pool:

        def with_orbax(tree: object) -> Callable[[], object]:
            orbax.save(folder / "orbax", tree)
            return orbax.wait_until_finished

        def settle() -> None:
            while waits:
                waits.pop()()
            shutil.rmtree(folder, ignore_errors=True)

        savers = torch_savers(state, folder) | {
            "tensorkeep, JAX arrays": lambda: tensorkeep.save_async(folder / "jax", arrays).result,
            "tensorkeep, NumPy": lambda: tensorkeep.save_async(folder / "numpy", state).result,
            "Orbax, JAX arrays": lambda: with_orbax(arrays),  # On the CPU, it copies nothing.
            "Orbax, NumPy": lambda: with_orbax(state),
        }
        contenders: dict[str, Callable[[], Any]] = {
            "bare copy, one thread": lambda: list(map(copy, state)),
            "bare copy, every core": lambda: list(pool.map(copy, state)),
            **{name: lambda start=start: waits.append(start()) for name, start in savers.items()},
        }
        best = race("Pause of a background save", contenders, rounds=ROUNDS, prepare=settle)
        settle()
    floor = min(best["bare copy, one thread"], best["bare copy, every core"])
    verdict("against a bare copy", best["tensorkeep"] / floor, at_most=1.3)
    verdict("shorter than DCP's", best["torch DCP"] / best["tensorkeep"], at_least=1.5)
    for kind in ("NumPy", "JAX arrays"):
        ratio = best[f"Orbax, {kind}"] / best[f"tensorkeep, {kind}"]
        verdict(f"shorter than Orbax's, {kind}", ratio, at_least=5)


def spin(until: Callable[[], bool]) -> tuple[int, float]:
    """Turns of a pure-Python loop, and the seconds that they took."""
    start = time.perf_counter()
    for turns in itertools.count(1):
        total = 0
        for number in range(2000):
            total += number * number
        if until():
            return turns, time.perf_counter() - start
    raise AssertionError


def disturbance(start: Start) -> tuple[float, float, float]:
    """How many times slower the loop is during one save, the seconds it loses, and of how many."""
    end = time.perf_counter() + 1
    turns, seconds = spin(lambda: time.perf_counter() > end)
    pace = seconds / turns
    waiter = threading.Thread(target=start())
    waiter.start()
    turns, seconds = spin(lambda: not waiter.is_alive())
    return seconds / turns / pace, seconds - turns * pace, seconds


def loop(folder: Path) -> None:
    savers = torch_savers(gpt2(), folder)
    results: dict[str, list[tuple[float, ...]]] = {name: [] for name in savers}
    for _, name in itertools.product(range(ROUNDS), savers):
        results[name].append(disturbance(savers[name]))
        shutil.rmtree(folder)
    medians = {name: np.median(rows, axis=0) for name, rows in results.items()}
    print(f"\nA pure-Python loop during that save (medians of {ROUNDS})")
    for name, (slowdown, lost, seconds) in medians.items():
        print(f"  {name:20}{slowdown:6.2f}x slower, {lost * 1e3:6.0f} ms lost in {seconds:.1f} s")
    verdict("slowdown over DCP's", medians["tensorkeep"][0] / medians["torch DCP"][0], at_most=1)


def incremental(folder: Path) -> None:
    state = gpt2()
    whole = sum(array.nbytes for array in state.values())
    changed = ["h.3.attn.c_proj.weight", "h.11.mlp.c_fc.weight", "ln_f.bias"]
    steps = itertools.count()
    manager = tensorkeep.CheckpointManager(folder / "changes", keep_last=1, incremental=True)
    full = tensorkeep.CheckpointManager(folder / "full", keep_last=1)

    def change() -> None:
        for name in changed:
            state[name] += 1

    manager.save(next(steps), state)
    change()
    before = tensorkeep.metrics()["file"]["bytes_written"]
    manager.save(next(steps), state)
    written = tensorkeep.metrics()["file"]["bytes_written"] - before
    contenders = {
        "incremental": lambda: manager.save(next(steps), state),
        "in full": lambda: full.save(next(steps), state),
    }
    race("Save after changing 3 tensors", contenders, rounds=ROUNDS, prepare=change)
    extra = written - sum(state[name].nbytes for name in changed)
    verdict(f"{extra:,} bytes beyond the changed ones", 100 * extra / whole, "%", at_most=1)


def memory(folder: Path) -> None:
    state = gpt2()
    snapshot = sum(array.nbytes for array in state.values())
    before, peaks = resident_mib("VmRSS"), []
    with tensorkeep.CheckpointManager(folder, keep_last=1) as manager:
        for step in range(50):
            future, peak = manager.save_async(step, state), 0.0
            while not (peak and future.done()):
                peak = max(peak, resident_mib("VmRSS"))
                time.sleep(0.005)
            peaks.append(peak - before - snapshot / MIB)
    print(f"\n50 background saves: MiB beyond one snapshot, {peaks[1]:.0f} then {peaks[-1]:.0f}")
    verdict("at the peak", max(peaks), " MiB", at_most=256)


def main() -> None:
    run_parts(memory, incremental, pause, loop)


if __name__ == "__main__":
    main()
