"""One short story: some processes work on one fresh checkpoint or run, and then all goes calm."""

import contextlib
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import signal
from dataclasses import dataclass
from pathlib import Path
from random import Random

from . import checker
from .contents import Contents
from .journal import Journal
from .model import CheckpointModel, RunModel
from .network import Network
from .worker import TURNS, CheckpointWorker, RunWorker

FORK = multiprocessing.get_context("fork")
WATCHDOG_SECONDS = 90.0
_LIVES, _AT_ONCE = 6, 3
_RETENTIONS = (
    *({}, {"keep_last": 1}, {"keep_last": 1}, {"keep_last": 2}),
    {"keep_last": 2, "keep_every": 4},
    {"keep_last": 1, "keep_best": 1, "best_metric": "loss"},
)
# Enough for GCS to resume an upload in a session, and for both stores to send it in parts.
_RESUMABLE_BYTES, _MULTIPART_BYTES = 300_000, 17_000_000


class WorkerError(Exception):
    pass


@dataclass(frozen=True)
class Episode:
    seed: str
    subject: str
    """A "folder", a "file" or a "run"."""
    root: str
    server: str | None
    cache: Path | None
    contents: Contents
    retention: dict
    rot: float
    """The chance, after each turn, that a stored bit flips."""

    @classmethod
    def draw(cls, seed, subject, root, server, scratch):
        random = Random(seed)
        bulk = random.choices([2500, _RESUMABLE_BYTES, _MULTIPART_BYTES], [84, 14, 2])[0]
        return cls(
            seed,
            subject,
            root,
            server,
            cache=scratch / "cache" if random.random() < 0.5 and server else None,
            contents=Contents(shared=random.random() < 0.7 and subject == "run", bulk=bulk),
            retention=random.choice(_RETENTIONS),
            rot=random.choice([0, 0, 0.1]),
        )

    @property
    def folder(self):
        return f"{self.root}/work"

    @property
    def uri(self):
        return f"{self.folder}/model.safetensors" if self.subject == "file" else self.folder

    def play(self, scratch):
        """Returns the history, and what is wrong with it."""
        with contextlib.closing(Journal(scratch / "journal")) as journal:
            try:
                with self._network(journal) as proxy:
                    lives = [(self._worker(journal, n).suffer, n, proxy) for n in range(_LIVES)]
                    _run(lives)
                journal.note("calm")
                _run([(self._worker(journal, "last").settle, _LIVES * TURNS)])
            except WorkerError as error:
                return journal.read(), [str(error)]
        history = journal.read()
        model = RunModel(**self.retention) if self.subject == "run" else CheckpointModel()
        return history, checker.violations(history, model, self.contents)

    def _worker(self, journal, name):
        kind = RunWorker if self.subject == "run" else CheckpointWorker
        return kind(self, journal, Random(f"{self.seed} {name}"))

    @contextlib.contextmanager
    def _network(self, journal):
        if self.server is None:
            yield None
            return
        network, stopped = Network(self.server, Random(f"{self.seed} net"), journal), FORK.Event()
        process = FORK.Process(target=network.serve_until, args=(stopped,), daemon=True)
        process.start()
        network.socket.close()
        try:
            yield network.endpoint
        finally:
            stopped.set()
            process.join(WATCHDOG_SECONDS)
            process.kill()


def _run(jobs):
    """Each in a process of its own, a few at a time, under a watchdog."""
    running = {}
    try:
        while jobs or running:
            while jobs and len(running) < _AT_ONCE:
                function, *arguments = jobs.pop(0)
                process = FORK.Process(target=function, args=arguments)
                process.start()
                running[process.sentinel] = process
            if not (ended := multiprocessing.connection.wait(running, WATCHDOG_SECONDS)):
                for process in running.values():
                    os.kill(process.pid, signal.SIGUSR1)
                    process.join(1)
                raise WorkerError("A worker hangs. The stacks of its threads are on standard error")
            for process in map(running.pop, ended):
                process.join()
                if process.exitcode not in (0, -signal.SIGKILL):
                    raise WorkerError(f"A worker died with status {process.exitcode}")
    finally:
        for process in running.values():
            process.kill()
            process.join()


def show_stacks_on_demand():
    """Lets the watchdog see where a worker hangs."""
    faulthandler.register(signal.SIGUSR1, chain=True)
