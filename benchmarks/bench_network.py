"""GPT-2 to and from a bucket that is 30 ms away, at 50 MB/s a connection, over TLS.

The main races, which judge speed, CPU time, the GIL and memory:

python -m benchmarks.bench_network --parts tuned gil memory
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import re
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from safetensors.numpy import load_file

import tensorkeep
from tensorkeep import filesystem as fs

from . import network_peers as peers
from .certificates import trusted_certificate
from .meddler import meddling
from .minio import minio_server, new_bucket
from .network_peers import FLOOR, Contender, Tensors
from .proxy import shaped
from .race import gpt2_file, race, resident_mib, verdict

PARTS = ("tuned", "gil", "memory", "torch", "faults")


@contextlib.contextmanager
def fake_gcs_server() -> Iterator[str]:
    command = [sys.executable, "-m", "tensorkeep.testing.gcs", "--tls", *trusted_certificate()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


@dataclass(frozen=True)
class Store:
    title: str
    server: Callable[[], contextlib.AbstractContextManager[str]]
    new_bucket: Callable[[str], str]
    options: dict[str, Any]
    tuned_peers: Callable[[str, str], list[Contender]]
    torch_peer: Callable[[str, str], Contender]
    floor: Callable[[str, str], Contender]


STORES = {
    "s3": Store(
        "MinIO",
        partial(minio_server, tls=True),
        new_bucket,
        {},
        peers.tuned_on_s3,
        peers.torch_on_s3,
        peers.bare_on_s3,
    ),
    "gs": Store(
        "the fake GCS",
        fake_gcs_server,
        lambda endpoint: "bench",  # Every bucket exists there.
        {"token": "anon"},
        peers.tuned_on_gcs,
        peers.torch_on_gcs,
        peers.bare_on_gcs,
    ),
}


def ours(root: str, name: str = "tensorkeep", suffix: str = "") -> Contender:
    return Contender(
        name,
        lambda key, tensors: tensorkeep.save(f"{root}/{key}{suffix}", tensors),
        lambda key: tensorkeep.load(f"{root}/{key}{suffix}"),
    )


class CpuLedger:
    """Where the processor's time goes in each turn: client, proxy and server share the cores."""

    def __init__(self) -> None:
        children = psutil.Process().children()
        proxies = [child for child in children if "proxy.py" in " ".join(child.cmdline())]
        servers = [child for child in children if child not in proxies]
        self._parties = {"client": [psutil.Process()], "proxy": proxies, "server": servers}
        self._turns: dict[str, list[np.ndarray]] = {}

    def run(self, name: str, turn: Callable[[], object]) -> object:
        before = self._read()
        result = turn()
        self._turns.setdefault(name, []).append(self._read() - before)
        return result

    def client_seconds(self) -> dict[str, float]:
        """The median of each contender's own CPU time."""
        return {name: float(np.median(turns, axis=0)[1]) for name, turns in self._turns.items()}

    def server_share(self, name: str) -> float:
        """The part of the machine's CPU time that the server and proxy took in the best round."""
        seconds, _, proxy, server = min(self._turns[name], key=lambda turn: turn[0])
        return (proxy + server) / (seconds * psutil.cpu_count())

    def report(self) -> None:
        columns = "".join(f"{party:>10}" for party in self._parties)
        print(f"  {'CPU ms in the best round':44}{columns}")
        for name, turns in sorted(self._turns.items()):
            _, *spent = min(turns, key=lambda turn: turn[0])
            print(f"  {name:44}" + "".join(f"{seconds * 1e3:10.0f}" for seconds in spent))

    def _read(self) -> np.ndarray:
        """The clock, and then each party's CPU seconds so far."""
        spent = [sum(sum(p.cpu_times()[:2]) for p in party) for party in self._parties.values()]
        return np.array([time.perf_counter(), *spent])


def time_round_trips(
    title: str, contenders: list[Contender], root: str, tensors: Tensors, rounds: int
) -> Iterator[tuple[str, dict[str, float], CpuLedger]]:
    """For saves and then loads, each contender's best seconds. Each save goes to a new key."""
    numbers, latest, retired = itertools.count(), {}, []

    def save(contender: Contender) -> None:
        retired.extend(filter(None, [latest.get(contender.name)]))
        latest[contender.name] = f"race/{next(numbers)}"
        contender.save(f"{latest[contender.name]}/model", tensors)

    def load(contender: Contender) -> Any:
        return contender.load(f"{latest[contender.name]}/model")

    def sweep() -> None:
        while retired:
            fs.rmtree(f"{root}/{retired.pop()}")

    for contender in contenders:
        if contender.only_loads:
            save(contender)
    for what, turn in {"save": save, "load": load}.items():
        ledger = CpuLedger()
        entrants = [c for c in contenders if what == "load" or not c.only_loads]
        turns = {c.name: partial(ledger.run, c.name, partial(turn, c)) for c in entrants}
        best = race(f"{title}: {what}", turns, rounds=rounds, prepare=sweep)
        ledger.report()
        yield what, best, ledger
    fs.rmtree(f"{root}/race")


def compare(
    title: str, contenders: list[Contender], root: str, tensors: Tensors, rounds: int, target: float
) -> None:
    small = {"bias": np.arange(1000.0)}
    for number, contender in enumerate(contenders):  # Also takes start-up out of the timings.
        contender.save(f"race/warm{number}", small)
        require_equal(contender.load(f"race/warm{number}"), small)
    for what, seconds, ledger in time_round_trips(title, contenders, root, tensors, rounds):
        rivals = [name for name in seconds if not name.startswith(("tensorkeep", FLOOR))]
        if rival := min(rivals, key=seconds.get, default=None):
            verdict(
                f"{what}, against {rival}", seconds[rival] / seconds["tensorkeep"], at_least=target
            )
            if FLOOR in seconds:
                print(f"         {FLOOR} itself reaches {seconds[rival] / seconds[FLOOR]:.2f}x")
        share = ledger.server_share("tensorkeep")
        print(f"         the server and the proxy took {share:.0%} of all cores in our best round")
        if what == "load":
            judge_cpu(ledger.client_seconds(), gigabytes(tensors))


def judge_cpu(seconds: dict[str, float], size: float) -> None:
    if obstore := [spent for name, spent in seconds.items() if "obstore" in name]:
        mine, theirs = seconds["tensorkeep"] / size, round(min(obstore) / size, 2)
        verdict("client CPU for a load, against obstore's", mine, " s/GB", at_most=theirs)


def gigabytes(tensors: Tensors) -> float:
    return sum(array.nbytes for array in tensors.values()) / 1e9


def require_equal(loaded: Any, tensors: Tensors) -> None:
    if set(loaded) != set(tensors) or not all(
        np.array_equal(loaded[n], tensors[n]) for n in tensors
    ):
        raise AssertionError("What was loaded differs from what was saved")


def footprint(root: str, options: dict[str, Any]) -> tuple[float, float, int]:
    """In a new process: MiB beyond the tensors to load and to save them, and files written."""

    def watch(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(args[0], str) and args[2] & (os.O_WRONLY | os.O_RDWR):
            written.append(args[0])

    written: list[str] = []
    tensorkeep.configure(root, **options)
    fs.exists(f"{root}/memory")
    sys.dont_write_bytecode = True
    start = resident_mib("VmRSS")
    sys.addaudithook(watch)
    tensors = tensorkeep.load(f"{root}/memory/first")
    start += sum(array.nbytes for array in tensors.values()) / 2**20
    loading = resident_mib("VmHWM") - start
    tensorkeep.save(f"{root}/memory/second", tensors)
    return loading, resident_mib("VmHWM") - start, len(written)


def measure_memory(title: str, root: str, options: dict[str, Any], tensors: Tensors) -> None:
    print(f"\n{title}: memory beyond the tensors")
    tensorkeep.save(f"{root}/memory/first", tensors)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        loading, both, written = child.submit(footprint, root, options).result()
    fs.rmtree(f"{root}/memory")
    verdict("load", loading, " MiB", at_most=256)
    verdict("load, then save", both, " MiB", at_most=256)
    verdict("temporary files", written, "", at_most=0)


def load_for_ever(uri: str, options: dict[str, Any], loads: Any) -> None:
    tensorkeep.configure(uri, **options)
    while True:
        tensorkeep.load(uri)
        loads.value += 1


def measure_gil(title: str, root: str, options: dict[str, Any], tensors: Tensors) -> None:
    """py-spy samples who holds the GIL in a process that does nothing but load.

    A thread that waits for a core still holds it, so busy cores raise the figure.
    """
    rate, seconds = 200, 8
    print(f"\n{title}: the GIL")
    tensorkeep.save(uri := f"{root}/gil", tensors)
    spawn = multiprocessing.get_context("spawn")
    loads = spawn.RawValue("i", 0)
    child = spawn.Process(target=load_for_ever, args=(uri, options, loads))

    def await_load() -> tuple[int, float]:
        before = loads.value
        while loads.value == before:
            if not child.is_alive():
                raise RuntimeError("The process that loads has failed")
            time.sleep(0.01)
        return loads.value, time.perf_counter()

    child.start()
    with contextlib.ExitStack() as stack:
        stack.callback(child.join)
        stack.callback(child.kill)
        samples = Path(stack.enter_context(tempfile.TemporaryDirectory()), "samples")
        first, start = await_load()
        flags = f"record --gil --nonblocking -f raw -r {rate} -d {seconds} -p {child.pid}".split()
        spy = Path(sys.executable).with_name("py-spy")
        output = subprocess.check_output([spy, *flags, "-o", samples], text=True)
        last, end = await_load()
        held = sum(int(line.split()[-1]) for line in samples.read_text().splitlines())
    fs.rmtree(uri)
    # py-spy drops a sample if the stack changes while it reads, and then the GIL was held too.
    held += sum(map(int, re.findall(r"Errors: (\d+)", output)))
    seconds_per_gb = (end - start) / ((last - first) * gigabytes(tensors))
    verdict("held in a load", held / (rate * seconds) * seconds_per_gb, " s/GB", at_most=0.1)


def survive(
    what: str, root: str, endpoint: str, faults: Callable[[], int], tensors: Tensors
) -> None:
    uri = f"{root}/faults"
    tensorkeep.configure(uri, endpoint=endpoint)
    start = time.perf_counter()
    tensorkeep.save(uri, tensors)
    loaded = tensorkeep.load(uri)
    seconds = time.perf_counter() - start
    require_equal(loaded, tensors)
    verdict(f"{what}: whole after {seconds:.1f} s; faults met", faults(), "", at_least=1)
    fs.rmtree(uri)


def run(scheme: str, model: str, tensors: Tensors, parts: list[str], rounds: int) -> None:
    store = STORES[scheme]
    title = f"{model} on {store.title}"
    with store.server() as server, shaped(server) as far:
        bucket = store.new_bucket(server)
        root, options = f"{scheme}://{bucket}", {"endpoint": far.endpoint, **store.options}
        tensorkeep.configure(root, **options)
        if "tuned" in parts or not parts:
            mine = [ours(root), ours(root, "tensorkeep, one file", ".safetensors")]
            rivals = store.tuned_peers(far.endpoint, bucket) if parts else []
            floor = store.floor(far.endpoint, bucket)
            compare(title, [*mine, *rivals, floor], root, tensors, rounds, target=1.5)
        if "torch" in parts:
            contenders = [ours(root), store.torch_peer(far.endpoint, bucket)]
            compare(f"{title}, beside torch", contenders, root, tensors, 1, target=5)
        if "gil" in parts:
            measure_gil(title, root, options, tensors)
        if "memory" in parts:
            measure_memory(title, root, options, tensors)
        if "faults" in parts:
            print(f"\n{title}: a round trip on a bad network")
            with shaped(server, cut_every=60_000_000) as cut:
                what = "a connection cut every 60 MB"
                survive(what, root, cut.endpoint, lambda: cut.traffic().cuts, tensors)
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(*trusted_certificate())
            with meddling(far.endpoint, tls) as flaky:
                flaky.fail_at_random(0.1)
                what = "10% of requests failing"
                survive(what, root, flaky.endpoint, lambda: flaky.meddled, tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=STORES, help="default: both")
    parser.add_argument(
        "--parts", nargs="*", choices=PARTS, default=PARTS, help="with none, no peer runs"
    )
    parser.add_argument("--rounds", type=int, default=3, help="against the tuned peers")
    parser.add_argument("--layers", type=int, help="only this many of GPT-2's 12, for a trial")
    arguments = parser.parse_args()
    model, tensors = "GPT-2", load_file(gpt2_file())
    if arguments.layers:
        model = f"{arguments.layers} layers of GPT-2"
        layers = tuple(f"h.{number}." for number in range(arguments.layers))
        tensors = {name: array for name, array in tensors.items() if name.startswith(layers)}
    for scheme in [arguments.store] if arguments.store else STORES:
        run(scheme, model, tensors, list(arguments.parts), arguments.rounds)


if __name__ == "__main__":
    main()
