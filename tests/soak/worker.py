"""The processes that use the product, and write down what it said."""

import contextlib
import errno
import io
import json
import os
import time
import traceback
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import tensorkeep
from tests.support.internals import NAME, locate, serve
from tests.support.internals import gc_gc as gc
from tests.support.internals import store_Caching as Caching
from tests.support.mounts import unprivileged
from tests.support.ranks import Threads
from tests.support.routes import with_other_versions
from tests.support.trees import assert_same

from . import denials, leftovers
from .contents import loss_of, marks_in
from .host import Host
from .journal import OK, PINNED
from .network import RETRY
from .syscalls import intercepted

TURNS = 6
WRITES = {"save", "save_step", "collect", "damage", "pin", "score", "unpin", "delete"}
MIRROR_WRITES = {"sync", "trim_mirror"}
_LONG = WRITES | MIRROR_WRITES
_SAVES_IN_A_SYNC = 3
_AMBUSH_SECONDS = 0.05
_FRAMES_SHOWN = 8
_INDEX = "tensorkeep.run"


class Worker:
    """What a checkpoint and a run have in common. A subclass says how to use each."""

    def __init__(self, episode, journal, random):
        self.episode, self.journal, self.random = episode, journal, random
        self.contents, self.role = episode.contents, denials.Role(journal)
        self.host = None
        self.held = 0
        """The save that it read last, which is what its targets hold."""
        self.folder = episode.folder
        """The episode's folder as this worker reaches it."""

    @property
    def uri(self):
        return self.episode.uri_in(self.folder)

    def suffer(self, life, proxy):
        """Take turns at random, under faults."""
        self.arrive(life, proxy, retry=RETRY)
        self.host = Host(self.random, self.journal, is_local=proxy is None, commits=self.commits)
        with intercepted(self.host.handle), unprivileged():
            for number in range(life * TURNS, (life + 1) * TURNS):
                with self.perhaps_denied():
                    self.take_turn(number)
                if self.random.random() < self.episode.rot:
                    self.call(self.damage, is_calm=True)
                if self.episode.cache and self.random.random() < 0.3:
                    self.spoil_cache()

    def take_turn(self, number):
        draw = self.random.random()
        if draw < 0.45:
            self.write(number)
        elif draw < 0.65:
            if self.episode.server is None:
                self.wait_for_a_new_shard()
            self.call(self.collect, min_age=self.random.choice(["0s", "1h"]))
        else:
            self.read()

    def wait_for_a_new_shard(self):
        """On a disk, a save has unpublished shards too briefly for gc to meet them by chance."""

        def shards():
            listing = (names for _, _, names in os.walk(self.episode.folder))
            return {name for names in listing for name in names if name.endswith(".safetensors")}

        before, deadline = shards(), time.monotonic() + _AMBUSH_SECONDS
        while shards() <= before and time.monotonic() < deadline:
            time.sleep(0.001)

    @contextlib.contextmanager
    def perhaps_denied(self):
        with contextlib.ExitStack() as stack:
            if self.episode.has_denials and self.random.random() < 0.5:
                kind = self.random.choice([*denials.KINDS, denials.READ_ONLY])
                if kind != denials.READ_ONLY:
                    # A save may get as far as its shards, or its manifest, before it is refused.
                    self.role.deny(kind, self.random.choice(["", "", ".safetensors", NAME]))
                    stack.callback(self.role.allow_all)
                elif self.episode.server is None:
                    folder = self.episode.folder
                    stack.enter_context(denials.read_only_folder(folder, self.random, self.journal))
            yield

    def settle(self, number):
        """With no faults and no rivals, everything must work, and leave nothing dead."""
        self.arrive(self.random.randrange(2), self.episode.server)
        self.survey()
        self.call(self.collect, min_age="0s", no_writers=True)
        self.survey()
        if self.episode.has_denials:
            self.outlast_denials(number + 1)
        self.write(number, is_last=True)
        self.call(self.collect, min_age="0s", no_writers=True)
        self.survey()
        self.call(self.audit)

    def arrive(self, life, endpoint, **options):
        """Take a place on one of the hosts, with a role, and perhaps by the second route."""
        episode = self.episode
        self.folder = f"{episode.hosts[life % len(episode.hosts)]}/work"
        self.connect(endpoint, **options)
        location = locate(self.folder)
        plugin = table = location.store.plugin
        if episode.has_second_route and self.random.random() < 0.5:
            table = with_other_versions(table)
        if episode.has_denials:
            table = self.role.layer(table)
        if table is not plugin:
            self.folder = serve(table, location, **({"cache": self.cache} if endpoint else {}))
            self.connect(endpoint, **options)

    @property
    def cache(self):
        small_blocks = {"block_size": 4096} if self.contents.bulk <= 1 << 16 else {}
        return {"disk_dir": self.episode.cache, **small_blocks}

    def connect(self, endpoint, **options):
        if endpoint:
            tensorkeep.configure(self.episode.root, endpoint=endpoint, cache=self.cache, **options)
        if self.contents.bulk < 1 << 20:  # So that tiny tensors make several shards and requests.
            store = locate(self.uri).store
            store.capabilities = replace(store.capabilities, request_size=4096, concurrency=3)
        self.endpoint = endpoint

    def call(self, function, *, is_calm=False, **arguments):
        name, origin = function.__name__, None
        self.journal.note("begin", name=name, **arguments)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            if self.host and not is_calm:
                self.host.arm(saves=_SAVES_IN_A_SYNC if name == "sync" else int(name in _LONG))
            try:
                try:
                    outcome, value = OK, function(**arguments)
                finally:
                    if self.host:
                        self.host.disarm()
            except Exception as error:
                outcome, value, origin = _kind_of(error), str(error), _origin(error)
        said = [str(warning.message) for warning in caught if warning.category is UserWarning]
        self.journal.note("end", outcome=outcome, value=value, origin=origin, warnings=said)
        return value if outcome == OK else None

    def collect(self, folder=None, **options):
        """Returns why each thing that should have gone has stayed."""
        is_file = self.episode.subject == "file"  # Whose uploads could be any program's.
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(io.StringIO()):
            gc(folder or self.folder, delete=True, json=True, all_uploads=is_file, **options)
        return list(json.loads(output.getvalue()).get("failed", {}).values())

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

    def coding(self):
        coding = self.contents.coding
        return [coding] if coding and self.random.random() < 0.85 else []

    def draw_ranks(self):
        # A team does not verify the step before, so under rot it may keep a damaged one.
        may_share = self.episode.subject != "file" and not self.episode.rot
        return 2 if may_share and self.random.random() < 0.2 else 1

    def read_options(self, how):
        if how == "into":
            return {"into": self.contents.state(self.held)}
        return {"select": ["number", "neck"]} if how == "select" else {}

    def checked(self, state, how):
        expected = self.contents.state(state["number"])
        if how == "select":
            expected = {name: expected[name] for name in ("neck", "number")}
        assert_same(state, expected)
        self.held = state["number"]
        return state["number"]


class CheckpointWorker(Worker):
    """Works on one folder, or one single file."""

    commits = 1

    def write(self, number, *, is_last=False):
        overwrite, background = is_last or self.random.random() < 0.85, self.random.random() < 0.3
        options = {"number": number, "overwrite": overwrite, "background": background}
        # Our ranks are threads, and a process makes one such background save at a time.
        ranks = 1 if background else self.draw_ranks()
        self.call(self.save, ranks=ranks, storage=self.coding(), **options)

    def read(self):
        self.call(self.load, how=self.random.choice(["whole", "into", "select", "slices"]))

    def survey(self):
        self.call(self.load, how="whole")

    def outlast_denials(self, number):
        """An overwrite stands although what it replaced cannot be deleted."""
        self.role.deny(denials.DELETION)
        self.role.deny(denials.UPLOADS)
        self.write(number, is_last=True)
        self.survey()
        self.role.allow_all()

    def save(self, ranks, storage, **options):
        options |= dict.fromkeys(storage, True) | {"collective": ranks > 1}
        save = partial(self.store, tensorkeep.save, tensorkeep.save_async, self.uri, **options)
        _on_ranks(ranks, save) if ranks > 1 else save()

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
    commits = 4
    _manager = None

    @property
    def manager(self):
        """Made once the endpoint is set, and kept, since it remembers which steps are damaged."""
        if self._manager is None:
            incremental = self.contents.shared and self.random.random() < 0.85
            self._storage = self.coding() + ["incremental"] * incremental
            self._options = self.episode.retention | dict.fromkeys(self._storage, True)
            self._manager = tensorkeep.CheckpointManager(self.uri, **self._options)
        return self._manager

    def write(self, number, *, is_last=False):
        latest = max(self.call(self.steps) or [0])
        step, rewind = latest + self.random.randint(1, 3), False
        if is_last:
            step = 1000
        elif self.random.random() < 0.25:
            step, rewind = max(latest - self.random.randint(0, 3), 0), self.random.random() < 0.8
        options = {"number": number, "rewind": rewind, "background": self.random.random() < 0.3}
        options |= {"ranks": self.draw_ranks(), "storage": self._storage}
        self.call(self.save_step, step=step, **options)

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

    def outlast_denials(self, number):
        """Retention goes on past a failed save, an undeletable step and unlistable uploads."""
        stuck, failed, *later = steps = range(901, 907)
        self.role.deny(denials.DELETION, f"step_{stuck}/")
        self.role.deny(denials.SAVE, f"step_{failed}/")
        self.role.deny(denials.UPLOADS)
        for offset, step in enumerate(steps):
            options = {"number": number + offset, "rewind": False, "background": False}
            self.call(self.save_step, step=step, **options)
        self.role.allow_all()
        self.call(self.audit_retention, stuck=stuck, later=later)

    def audit_retention(self, stuck, later):
        kept, folder = self.steps(), locate(self.episode.folder)
        retired = [step for step in later if step not in kept]
        if left := [name for step in retired for name, _ in folder.files(f"step_{step}/")]:
            raise AssertionError(f"Retired steps remain: {left}")
        warned = [text for call in self.journal.read().calls for text in call.warnings]
        if stuck not in kept and not any(f"step_{stuck}" in text for text in warned):
            raise AssertionError(f"Step {stuck} could not be deleted, and nobody was told")

    def steps(self):
        return self.manager.steps()

    def save_step(self, step, ranks=1, storage=(), **options):
        """`storage` only tells the journal how the manager stores."""

        def save(manager):
            metrics = {"loss": loss_of(options["number"])}
            self.store(manager.save, manager.save_async, step, metrics=metrics, **options)

        def save_as_rank():
            with tensorkeep.CheckpointManager(self.uri, collective=True, **self._options) as own:
                save(own)

        manager = self.manager
        _on_ranks(ranks, save_as_rank) if ranks > 1 else save(manager)

    def restore(self, step, how):
        if restored := self.manager.restore(step=step, **self.read_options(how)):
            number = self.checked(restored.state, how)
            is_scored = "score" in restored.metrics
            metrics = {"loss": loss_of(number)} | ({"score": number} if is_scored else {})
            assert restored.metrics == metrics, f"the metrics are not those of save {number}"
            assert_same(restored.metadata, self.contents.metadata(number))
            return [restored.step, number, is_scored]
        return None


def _on_ranks(count, work):
    outcomes = Threads(count).outcomes(lambda rank: work())
    if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
        # The rank that met the fault has the cause, and the others only its words.
        raise max(errors, key=lambda error: "rank" not in str(error).lower())


def _kind_of(error):
    """A cancelled save is known by its errno: a plugin may raise a subclass of its own."""
    if isinstance(error, OSError) and error.errno == errno.EBUSY:
        return PINNED
    is_cancelled = isinstance(error, OSError) and error.errno == errno.ECANCELED
    return "OSError" if is_cancelled else type(error).__name__


def _origin(error):
    """Where `error` and its causes were raised, without reading any source."""
    places = []
    while error:
        frames = list(traceback.walk_tb(error.__traceback__))[-_FRAMES_SHOWN:]
        lines = (f"{Path(frame.f_code.co_filename).name}:{line}" for frame, line in frames)
        places.append(f"{type(error).__name__} at {' > '.join(lines)}")
        error = error.__context__
    return ", after ".join(places)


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
        if not data:  # A writer has only just made it.
            raise FileNotFoundError(path)
        at = random.randrange(len(data))
        os.pwrite(file.fileno(), bytes([data[at] ^ 1 << random.randrange(8)]), at)
        os.utime(file.fileno(), ns=(before.st_atime_ns, before.st_mtime_ns))
    return data
