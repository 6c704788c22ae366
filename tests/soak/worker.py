"""The processes that use the product, and write down what it said."""

import contextlib
import errno
import io
import os
import traceback
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

import tensorkeep
from tensorkeep.cli.collecting import gc
from tensorkeep.filesystem.location import locate
from tensorkeep.filesystem.store import Caching
from tests.support.trees import assert_same

from . import leftovers
from .contents import loss_of, marks_in
from .host import Host
from .journal import OK
from .network import RETRY
from .syscalls import intercepted

TURNS = 6
WRITES = {"save", "save_step", "collect", "damage"}
_INDEX = "tensorkeep.run"


class Worker:
    """What a checkpoint and a run have in common. A subclass has `write`, `read` and `survey`."""

    def __init__(self, episode, journal, random):
        self.episode, self.journal, self.random = episode, journal, random
        self.contents, self.uri = episode.contents, episode.uri
        self.host = None

    def suffer(self, life, proxy):
        """Take turns at random, under faults."""
        self.connect(proxy, retry=RETRY)
        self.host = Host(self.random, self.journal, is_local=proxy is None)
        with intercepted(self.host.handle):
            for number in range(life * TURNS, (life + 1) * TURNS):
                draw = self.random.random()
                if draw < 0.45:
                    self.write(number)
                elif draw < 0.55:
                    self.call(self.collect, min_age=self.random.choice(["0s", "1h"]))
                else:
                    self.read()
                if self.random.random() < self.episode.rot:
                    self.call(self.damage, is_calm=True)
                if self.episode.cache and self.random.random() < 0.3:
                    self.spoil_cache()

    def settle(self, number):
        """With no faults and no rivals, everything must work, and leave nothing dead."""
        self.connect(self.episode.server)
        self.survey()
        self.call(self.collect, min_age="0s", no_writers=True)
        self.survey()
        self.write(number, is_last=True)
        self.call(self.collect, min_age="0s", no_writers=True)
        self.survey()
        self.call(self.audit)

    def connect(self, endpoint, **options):
        if endpoint:
            cache = {"block_size": 4096, "disk_dir": self.episode.cache}
            if self.contents.bulk > 1 << 16:
                del cache["block_size"]
            tensorkeep.configure(self.episode.root, endpoint=endpoint, cache=cache, **options)
        if self.contents.bulk < 1 << 20:  # So that tiny tensors make several shards and requests.
            store = locate(self.uri).store
            store.capabilities = replace(store.capabilities, request_size=4096, concurrency=3)
        self.endpoint = endpoint

    def call(self, function, *, is_calm=False, **arguments):
        name = function.__name__
        self.journal.note("begin", name=name, **arguments)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            if self.host and not is_calm:
                self.host.arm(is_long=name in WRITES)
            try:
                try:
                    outcome, value = OK, function(**arguments)
                finally:
                    if self.host:
                        self.host.disarm()
            except Exception as error:
                outcome, value = _kind_of(error), _describe(error)
        said = [str(warning.message) for warning in caught if warning.category is UserWarning]
        self.journal.note("end", outcome=outcome, value=value, warnings=said)
        return value if outcome == OK else None

    def collect(self, **options):
        is_file = self.episode.subject == "file"  # Whose uploads could be any program's.
        with contextlib.redirect_stdout(io.StringIO()):
            gc(self.episode.folder, delete=True, json=True, all_uploads=is_file, **options)

    def audit(self):
        if dead := leftovers.dead_data(self.episode, self.journal.read()):
            raise AssertionError(f"Dead data remains: {dead}")

    def damage(self, only=None):
        """Flip a bit of one stored file. Returns the marks of what it holds."""
        proxy = self.endpoint
        self.connect(self.episode.server, retry=None)
        try:
            folder = locate(self.episode.folder)
            names = [name for name, _ in folder.files() if (name == _INDEX) == (only == _INDEX)]
            marks = names and _flip_at_rest(folder / self.random.choice(sorted(names)), self.random)
        except (FileNotFoundError, tensorkeep.FileChangedError):
            return []
        finally:
            self.connect(proxy, retry=RETRY if self.host else None)
        if names:
            self.journal.note("fault", kind="bit flipped at rest")
        return marks

    def spoil_cache(self):
        blocks = []
        with contextlib.suppress(FileNotFoundError):  # Another worker evicted a folder meanwhile.
            blocks = sorted(self.episode.cache.glob("*/*/**/*"))
        with contextlib.suppress(IndexError, OSError, ValueError):
            _flip_in_place(self.random.choice(blocks), self.random)
            self.journal.note("fault", kind="bit flipped in the cache")

    def store(self, save, save_async, *where, number, background, **options):
        state, metadata = self.contents.state(number), self.contents.metadata(number)
        if not background:
            return save(*where, state, metadata=metadata, **options)
        future = save_async(*where, state, metadata=metadata, **options)
        state["head"][:] = 0
        return future.result()

    def read_options(self, how):
        if how == "into":
            return {"into": self.contents.state(0)}
        return {"select": ["number", "neck"]} if how == "select" else {}

    def checked(self, state, how):
        expected = self.contents.state(state["number"])
        if how == "select":
            expected = {name: expected[name] for name in ("neck", "number")}
        assert_same(state, expected)
        return state["number"]


class CheckpointWorker(Worker):
    """Works on one folder, or one single file."""

    def write(self, number, *, is_last=False):
        overwrite, background = is_last or self.random.random() < 0.85, self.random.random() < 0.3
        self.call(self.save, number=number, overwrite=overwrite, background=background)

    def read(self):
        self.call(self.load, how=self.random.choice(["whole", "into", "select", "slices"]))

    def survey(self):
        self.call(self.load, how="whole")

    def save(self, **options):
        self.store(tensorkeep.save, tensorkeep.save_async, self.uri, **options)

    def load(self, how):
        if how != "slices":
            return self.checked(tensorkeep.load(self.uri, **self.read_options(how)), how)
        with tensorkeep.open_checkpoint(self.uri) as checkpoint:
            number = checkpoint.metadata["number"]
            expected = self.contents.state(number)
            for name in self.random.sample(sorted(checkpoint), 3):
                rows = slice(*sorted(self.random.sample(range(len(expected[name]) + 1), 2)))
                assert_same(np.asarray(checkpoint[name][rows, 3:]), expected[name][rows, 3:], name)
        return number


class RunWorker(Worker):
    _manager = None

    @property
    def manager(self):
        """Made once the endpoint is set, and kept, since it remembers which steps are damaged."""
        if self._manager is None:
            incremental = self.contents.shared and self.random.random() < 0.85
            options = self.episode.retention
            self._manager = tensorkeep.CheckpointManager(
                self.uri, incremental=incremental, **options
            )
        return self._manager

    def write(self, number, *, is_last=False):
        latest = max(self.call(self.steps) or [0])
        step, rewind = latest + self.random.randint(1, 3), False
        if is_last:
            step = 1000
        elif self.random.random() < 0.25:
            step, rewind = max(latest - self.random.randint(0, 3), 0), self.random.random() < 0.8
        background = self.random.random() < 0.3
        self.call(self.save_step, step=step, number=number, rewind=rewind, background=background)

    def read(self):
        steps = self.call(self.steps) if self.random.random() < 0.4 else None
        step = self.random.choice(steps) if steps else None
        self.call(self.restore, step=step, how=self.random.choice(["whole", "into", "select"]))

    def survey(self):
        for step in [*(self.call(self.steps) or ()), None]:
            self.call(self.restore, step=step, how="whole")

    def settle(self, number):
        super().settle(number)
        self.call(self.damage, only=_INDEX)
        self.call(self.restore, step=None, how="whole")

    def steps(self):
        return self.manager.steps()

    def save_step(self, step, **options):
        metrics = {"loss": loss_of(options["number"])}
        self.store(self.manager.save, self.manager.save_async, step, metrics=metrics, **options)

    def restore(self, step, how):
        if restored := self.manager.restore(step=step, **self.read_options(how)):
            number = self.checked(restored.state, how)
            metrics = {"loss": loss_of(number)}
            assert restored.metrics == metrics, f"the metrics are not those of save {number}"
            assert_same(restored.metadata, self.contents.metadata(number))
            return [restored.step, number]
        return None


def _kind_of(error):
    """A cancelled save is known by its errno: a plugin may raise a subclass of its own."""
    is_cancelled = isinstance(error, OSError) and error.errno == errno.ECANCELED
    return "OSError" if is_cancelled else type(error).__name__


def _describe(error):
    is_plain = isinstance(error, OSError | tensorkeep.CorruptCheckpointError)
    if is_plain or "whose latest step is" in str(error):
        return str(error)
    return "".join(traceback.format_exception(error))


def _flip_at_rest(location, random):
    if location.capabilities.local:
        return marks_in(_flip_in_place(Path(location.path), random))
    stat = location.stat_entry(Caching.REFRESH)
    data = bytearray(stat.size)
    with location.open(stat, Caching.REFRESH) as reader:
        reader.read(0, memoryview(data))
    marks = marks_in(data)
    data[random.randrange(len(data))] ^= 1 << random.randrange(8)
    location.write([memoryview(data)], if_version=stat.version)
    return marks


def _flip_in_place(path, random):
    """As a disk would, without touching the file's time. Returns the bytes that it had."""
    with path.open("r+b", buffering=0) as file:
        before, data = os.fstat(file.fileno()), file.read()
        at = random.randrange(len(data))
        os.pwrite(file.fileno(), bytes([data[at] ^ 1 << random.randrange(8)]), at)
        os.utime(file.fileno(), ns=(before.st_atime_ns, before.st_mtime_ns))
    return data
