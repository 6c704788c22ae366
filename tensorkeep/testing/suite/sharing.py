"""What holds when the same files are reached from a second host, or by a second route."""

import contextlib
import itertools
import multiprocessing
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import pytest

import tensorkeep

from ...checkpoint.run.gc import collect
from ...filesystem import FileChangedError
from ...filesystem.location import locate
from ..faults import Faults
from .checkpoints import state_at, step_of
from .subject import Subject, content

_ROUNDS = 12
_RIVALS_ON_EACH_HOST = 2
_BARRIER_SECONDS = 120
_WRITES = ("new_writable_file", "commit", "write_file")


class SharingContract:
    def test_each_change_shows_elsewhere_at_once(
        self, subject: Subject, elsewhere: Subject
    ) -> None:
        assert not elsewhere.exists("folder/file")
        assert elsewhere.files() == []
        for data in (b"first", b"other", b"longer than both", b"s"):
            subject.put("folder/file", data)
            assert elsewhere.get("folder/file") == data
            assert elsewhere.files() == ["folder/file"]
        subject.call("delete", "folder/file")
        assert not elsewhere.exists("folder/file")
        assert elsewhere.files() == []

    def test_conditions_see_commits_from_elsewhere(
        self, subject: Subject, elsewhere: Subject
    ) -> None:
        subject.needs("conditional_commit")
        assert not subject.exists("file")
        late = subject.begin("file", b"late", if_absent=True)
        elsewhere.put("file", b"first")
        with pytest.raises(FileExistsError):
            subject.commit(late)
        late = subject.begin("file", b"late", if_version=subject.stat("file").version)
        elsewhere.put("file", b"second")
        with pytest.raises(FileChangedError):
            subject.commit(late)
        assert elsewhere.get("file") == b"second"

    def test_a_pinned_reader_never_sees_a_successor_from_elsewhere(
        self, subject: Subject, elsewhere: Subject
    ) -> None:
        subject.needs("versioned_reads")
        old = content(300_000)
        successors = {"equal": content(len(old), 1), "shorter": b"short", "deleted": None}
        for name, new in successors.items():
            subject.put(name, old)
            with subject.reading(name, subject.stat(name).version) as file:
                assert subject.read(file, 0, 100) == old[:100]
                if new is None:
                    elsewhere.call("delete", name)
                else:
                    elsewhere.put(name, new)
                    subject.get(name)  # This may refill a cache that the pinned reader shares.
                with contextlib.suppress(FileChangedError):
                    assert subject.read(file, len(old) - 100, 100) == old[-100:], name

    def test_one_creator_wins_across_hosts(self, subject: Subject, second_host: str) -> None:
        subject.needs("conditional_commit")
        _race(subject, subject.through(second_host), FileExistsError)

    def test_one_replacer_wins_across_hosts(self, subject: Subject, second_host: str) -> None:
        subject.needs("conditional_commit")
        subject.put_each([str(number) for number in range(_ROUNDS)])
        _race(subject, subject.through(second_host), FileChangedError)

    def test_a_run_is_continued_elsewhere(self, subject: Subject, elsewhere: Subject) -> None:
        uris = itertools.cycle([subject.uri("run"), elsewhere.uri("run")])
        for step in (1, 2, 3):
            with tensorkeep.CheckpointManager(next(uris), keep_last=1) as manager:
                restored = manager.restore()
                assert (step_of(restored.state) if restored else 0) == step - 1
                manager.save(step, state_at(step))
                assert manager.steps() == [step]

    def test_gc_from_elsewhere_spares_a_live_overwrite(
        self, subject: Subject, elsewhere: Subject
    ) -> None:
        subject.needs("atomic_commit")
        tensorkeep.save(subject.uri("checkpoint"), state_at(1))
        tensorkeep.save(_beside_gc(subject, elsewhere, "checkpoint"), state_at(2))
        assert step_of(tensorkeep.load(elsewhere.uri("checkpoint"))) == 2

    def test_gc_from_elsewhere_spares_a_live_step(
        self, subject: Subject, elsewhere: Subject
    ) -> None:
        tensorkeep.CheckpointManager(subject.uri("run"), incremental=True).save(1, state_at(1))
        uri = _beside_gc(subject, elsewhere, "run")
        tensorkeep.CheckpointManager(uri, incremental=True).save(2, state_at(2))
        for step in (1, 2):
            restored = tensorkeep.CheckpointManager(elsewhere.uri("run")).restore(step=step)
            assert restored is not None
            assert step_of(restored.state) == step


def _beside_gc(subject: Subject, elsewhere: Subject, name: str) -> str:
    """A URI for `name` on which `gc` runs from `elsewhere` before each write."""
    faults, folder, lock = Faults(), locate(elsewhere.uri(name)), threading.Lock()

    def gc(call: object) -> None:
        with lock:
            collect(folder)

    faults.before(gc, slot=_WRITES)
    return f"{subject.uri_under(faults)}/{name}"


def _race(first: Subject, second: Subject, refusal: type[OSError]) -> None:
    """In each round, processes on both hosts commit to one name at the same moment."""
    hosts = [first, second] * _RIVALS_ON_EACH_HOST
    barrier = multiprocessing.get_context("fork").Barrier(len(hosts), timeout=_BARRIER_SECONDS)

    def wins(rival: int, name: str) -> bool:
        host, data = hosts[rival], f"rival {rival}".encode()
        if refusal is FileExistsError:
            file = host.begin(name, data, if_absent=True)
        else:
            file = host.begin(name, data, if_version=host.stat(name).version)
        barrier.wait()
        try:
            host.commit(file)
        except refusal:
            return False
        return True

    def play(rival: int) -> list[bool]:
        try:
            return [wins(rival, str(number)) for number in range(_ROUNDS)]
        except threading.BrokenBarrierError:
            return []  # The rival that failed reports why.
        except BaseException:
            barrier.abort()
            raise

    rounds = list(zip(*_in_processes(play, range(len(hosts))), strict=True))
    assert len(rounds) == _ROUNDS, "A rival never reached its commit"
    for number, outcomes in enumerate(rounds):
        winners = [f"rival {rival}".encode() for rival, won in enumerate(outcomes) if won]
        assert winners == [first.get(str(number))] == [second.get(str(number))]


def _in_processes(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """`function` of each item, in forks, which share no lock that a plugin keeps in memory."""
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(len(items), context, _inherit, (function,)) as pool:
        return list(pool.map(_call_inherited, items))


# A closure cannot be pickled, but a forked pool inherits the arguments of its initializer.
_inherited: list[Callable[[Any], Any]] = []


def _inherit(function: Callable[[Any], Any]) -> None:
    _inherited.append(function)


def _call_inherited(item: Any) -> Any:
    return _inherited[-1](item)
