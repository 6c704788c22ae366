"""Timing contenders fairly, and saying how they did."""

import gc
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

Timings = dict[str, list[float]]

RECORD = Path(__file__).parents[1] / "build" / "races.jsonl"
"""Each race's title and best seconds, for the chart."""


def race(
    title: str,
    contenders: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 7,
    prepare: Callable[[], object] | None = None,
) -> dict[str, float]:
    """Time each contender in every round, print a table, and return each one's best seconds.

    The order is shuffled, so that none always runs after the same rival. `prepare` runs, untimed,
    before each turn, and what a contender returns is freed after its clock stops.
    """
    names = list(contenders)
    timings: Timings = {name: [] for name in names}
    shuffle = random.Random(0).sample
    for _ in range(rounds):
        for name in shuffle(names, len(names)):
            if prepare:
                prepare()
            gc.collect()
            start = time.perf_counter()
            result = contenders[name]()
            timings[name].append(time.perf_counter() - start)
            del result
    print(f"\n{title} ({rounds} rounds)\n{'':46}{'best ms':>10}{'median ms':>11}")
    for name, seconds in timings.items():
        print(f"  {name:44}{min(seconds) * 1e3:10.1f}{statistics.median(seconds) * 1e3:11.1f}")
    best = {name: min(seconds) for name, seconds in timings.items()}
    RECORD.parent.mkdir(exist_ok=True)
    with RECORD.open("a") as record:
        print(json.dumps([title, best]), file=record)
    return best


def verdict(
    what: str,
    value: float,
    unit: str = "x",
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    """Print one measured figure beside its target."""
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    target = f">= {at_least:g}" if at_least is not None else f"<= {at_most:g}"
    print(
        f"  {'met   ' if met else 'MISSED'} {what}: {value:.2f}{unit} (target {target})", flush=True
    )


def run_parts(*parts: Callable[[Path], object]) -> None:
    """Run the parts named on the command line, or all, each with a scratch path of its own."""
    by_name = {part.__name__: part for part in parts}
    for name in sys.argv[1:] or by_name:
        with tempfile.TemporaryDirectory(prefix="tensorkeep-bench-") as scratch:
            by_name[name](Path(scratch, "data"))


def resident_mib(field: str) -> float:
    """This process's memory: `VmRSS` is now, and `VmHWM` the most that it has been."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def gpt2_file() -> str:
    """The path of GPT-2's published model.safetensors: 548 MB in 160 tensors."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download("openai-community/gpt2", "model.safetensors")
