"""Playing episodes on each backend in turn, and counting what happened."""

import contextlib
import itertools
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import tensorkeep
from benchmarks.minio import minio_server, new_bucket
from tensorkeep import filesystem as fs

from .contents import Contents
from .episode import Episode
from .journal import OK

BACKENDS = {"local": 4, "gcs": 2, "minio": 1}
"""How many episodes each gets in a round, so that all take about as long."""
SUBJECTS = ("run", "folder", "run", "file", "run")
_EPISODES_PER_REPORT = 20


class Tally:
    def __init__(self):
        self.faults, self.calls, self.episodes = Counter(), Counter(), Counter()
        self.violations = 0

    def add(self, backend, history):
        self.episodes["episodes", backend] += 1
        self.faults.update((kind, backend) for _, kind in history.faults)
        for call in history.calls:
            self.calls[f"{call.name}: {OK if call.outcome == OK else 'not ok'}", backend] += 1

    def __str__(self):
        backends = [backend for _, backend in self.episodes]
        lines = [" " * 28 + "".join(f"{backend:>8}" for backend in backends)]
        for counts in (self.episodes, self.calls, self.faults):
            for row in sorted({row for row, _ in counts}):
                lines.append(f"{row:28}" + "".join(f"{counts[row, b]:8}" for b in backends))
            lines.append("")
        return "\n".join([*lines, f"{self.faults.total()} faults, {self.violations} violations"])


def run(seed, faults, *, backends=tuple(BACKENDS), subjects=SUBJECTS, patience=1):
    """Go on until `faults` have fired, or `patience` episodes have gone wrong."""
    tally = Tally()
    with contextlib.ExitStack() as stack:
        servers = {backend: stack.enter_context(_serving(backend)) for backend in backends}
        for top, _ in servers.values():
            _warm_up(top)
        turns = [b for b in backends for _ in range(BACKENDS[b] if backends[1:] else 1)]
        plan = itertools.cycle(itertools.product(subjects, turns))
        for number, (subject, backend) in enumerate(plan):
            if tally.faults.total() >= faults or tally.violations >= patience:
                break
            history, violations = _play(f"{seed}-{number}", subject, *servers[backend])
            tally.add(backend, history)
            tally.violations += bool(violations)
            if number % _EPISODES_PER_REPORT == _EPISODES_PER_REPORT - 1:
                print(f"{tally.faults.total()} faults so far", file=sys.stderr, flush=True)
    return tally


def _play(seed, subject, top, server):
    with tempfile.TemporaryDirectory(prefix="tensorkeep-soak-") as scratch:
        root = f"{top or scratch}/episode-{seed}"
        episode = Episode.draw(seed, subject, root, server, Path(scratch))
        history, violations = episode.play(Path(scratch))
        if violations:
            print(episode, *history.calls, *violations, sep="\n", end="\n\n", flush=True)
        if server:
            with contextlib.suppress(FileNotFoundError):
                fs.rmtree(root)
    return history, violations


def _warm_up(top):
    """Import here what each forked worker would otherwise import anew."""
    with tempfile.TemporaryDirectory(prefix="tensorkeep-soak-") as scratch:
        root, state = f"{top or scratch}/warm-up", Contents().state(0)
        with tensorkeep.CheckpointManager(root, incremental=True) as manager:
            manager.save_async(0, state)
            manager.restore(into=state)
        with contextlib.suppress(FileNotFoundError):
            tensorkeep.load(f"{root}/missing")


@contextlib.contextmanager
def _serving(backend):
    """Gives a bucket, and the server that has it."""
    if backend == "local":
        yield None, None
    elif backend == "minio":
        with minio_server() as server:
            tensorkeep.configure("s3", endpoint=server)
            yield f"s3://{new_bucket(server)}", server
    else:
        command = [sys.executable, "-m", "tensorkeep.testing.gcs"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                server = process.stdout.readline().strip()
                tensorkeep.configure("gs", endpoint=server, token="anon")
                yield "gs://soak", server
            finally:
                process.kill()
