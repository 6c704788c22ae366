"""The layer that makes storage calls fail, crash, stall or lie."""

import contextlib
import copy
import errno
import itertools
import random
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeAlias

from ..filesystem import FilesystemOps, Upload, register
from ..filesystem.config import configure
from ..filesystem.layers.intercept import Op, intercept
from ..filesystem.location import Location, locate
from ..filesystem.ops import READER_SLOTS, STORE_SLOTS, WRITER_SLOTS
from ..filesystem.uri import URI

_OPENERS = {"new_random_access_file", "new_writable_file", "new_appendable_file"}
# The core cannot know how far a writer's op, a copy or a rename got, so it never repeats those.
_REPEATED_BY_CORE = {*STORE_SLOTS, *READER_SLOTS} - {"copy", "rename"}
_scheme_numbers = itertools.count(1)


class SimulatedCrash(BaseException):
    """The process "died". Like a real death, `except Exception` does not see it."""


@dataclass(slots=True)
class Call:
    """One storage call. `args` are those after the handle; `result` is set once it has run."""

    slot: str
    path: str
    args: tuple[Any, ...] = field(default=(), repr=False)
    result: Any = field(default=None, repr=False)


Action: TypeAlias = BaseException | Callable[[Call], object]


@dataclass(slots=True)
class _Rule:
    after: bool
    action: Action
    slots: Collection[str] | None
    path: str
    nth: int | None
    rate: float
    seen: int = 0


@dataclass(frozen=True, slots=True)
class _OpenFile:
    handle: Any
    path: str
    crashed: threading.Event


class Faults:
    """Rules for what happens before and after storage calls. They may change at any time.

        faults = Faults()
        uri = faults.mount("memory://bucket/run")
        faults.after(ConnectionError("reply lost"), slot="commit", nth=1)
        faults.before(faults.crash, slot="delete", path="*.safetensors")

    An action is an error to raise, or a function of the call that runs in the caller's thread.
    """

    def __init__(self, *, seed: int = 0) -> None:
        self.calls: list[Call] = []
        """The slot and path of each call since the last `reset`, in order."""
        self._rules: list[_Rule] = []
        self._random = random.Random(seed)
        self._crashed = threading.Event()
        self._lock = threading.Lock()

    def layer(self, ops: FilesystemOps) -> FilesystemOps:
        """`ops` under these rules."""
        return intercept(ops, lambda slot, op: partial(self._call, ops, slot, op))

    def mount(self, uri: URI, **options: Any) -> str:
        """Another URI for the same place, reached through this layer. `options` configure it."""
        location = locate(uri)
        return serve(self.layer(location.store.plugin), location, **options)

    def before(
        self,
        action: Action,
        *,
        slot: str | Collection[str] | None = None,
        path: str = "*",
        nth: int | None = None,
        rate: float = 1.0,
    ) -> None:
        """Act before calls of `slot` on paths that match the pattern `path`.

        It acts on all of them, on the `nth` from now (counting from 1), or on a random share.
        """
        self._rules.append(_Rule(False, action, _slots(slot), path, nth, rate))

    def after(
        self,
        action: Action,
        *,
        slot: str | Collection[str] | None = None,
        path: str = "*",
        nth: int | None = None,
        rate: float = 1.0,
    ) -> None:
        """Like `before`, once the call has succeeded. An error here is a lost reply.

        Only `crash` also follows a call that failed.
        """
        self._rules.append(_Rule(True, action, _slots(slot), path, nth, rate))

    def flaky(self, rate: float) -> None:
        """Lose the request or the reply of this share of the calls that the core repeats."""
        lost = ConnectionResetError(errno.ECONNRESET, "Injected fault")
        self.before(lost, slot=_REPEATED_BY_CORE, rate=rate / 2)
        self.after(lost, slot=_REPEATED_BY_CORE, rate=rate / 2)

    def crash(self, call: Call) -> None:
        """An action: die here. Until `reset`, nothing more reaches the store, not even an abort."""
        self._crashed.set()
        raise SimulatedCrash(call)

    def flip_bit(self, call: Call) -> None:
        """An action for after a read: damage one bit of what it returned."""
        if call.slot in ("read", "read_many") and call.result:
            position = self._random.randrange(call.result)
            for buffer in call.args[1] if call.slot == "read_many" else [call.args[1]]:
                if 0 <= position < len(buffer):
                    buffer[position] ^= 1 << self._random.randrange(8)
                position -= len(buffer)

    def reset(self) -> None:
        """Forget all rules and calls, and recover from a crash. Files open in it stay dead."""
        self.calls, self._rules = [], []
        if self._crashed.is_set():
            self._crashed = threading.Event()

    def crash_everywhere(self, work: Callable[[], object]) -> Iterator[str]:
        """Run `work` again and again, crashing before and after each of its calls in turn.

        After each crash it yields a description, and the loop's body checks what was left and
        restores the starting state. It ends once `work` has run through.
        """
        for nth in itertools.count(1):
            for when in (self.before, self.after):
                self.reset()
                when(self.crash, nth=nth)
                with contextlib.suppress(SimulatedCrash):
                    work()
                calls, crashed = self.calls, self._crashed.is_set()
                self.reset()
                if crashed:
                    yield f"a crash {when.__name__} call {nth}, {calls[nth - 1]}"
                elif len(calls) < nth:
                    return

    def _call(
        self, ops: FilesystemOps, slot: str, op: Op, handle: Any, *args: Any, **options: Any
    ) -> Any:
        if slot in STORE_SLOTS:
            path, crashed = _path_of(args[0]), self._crashed
        else:
            handle, path, crashed = handle.handle, handle.path, handle.crashed
        if slot == "close":  # Not a storage call: even a dead process has its files closed.
            return op(handle)
        if slot == "abort" and crashed.is_set():
            return None
        call = Call(slot, path, args)
        rules = self._admit(call, crashed)
        _act([rule for rule in rules if not rule.after], call, crashed)
        try:
            call.result = op(handle, *args, **options)
            if slot in ("list", "list_uploads"):  # So that it happens between the two hooks.
                call.result = list(call.result)
        except OSError:  # There is no reply to lose, but a process can die after any call.
            _act([r for r in rules if r.after and r.action == self.crash], call, crashed)
            raise
        try:
            _act([rule for rule in rules if rule.after], call, crashed)
        except BaseException:
            # The caller never gets this file, so nobody else could close it.
            if slot == "new_random_access_file" and (close := ops.random_access_file.close):
                close(call.result)
            raise
        return _OpenFile(call.result, path, crashed) if slot in _OPENERS else call.result

    def _admit(self, call: Call, crashed: threading.Event) -> list[_Rule]:
        """Record `call`, and return the rules that act on it."""
        if crashed.is_set():
            raise SimulatedCrash(call)
        due = []
        with self._lock:
            self.calls.append(Call(call.slot, call.path))  # Without the caller's buffers.
            for rule in self._rules:
                if call.slot in (rule.slots or [call.slot]) and fnmatchcase(call.path, rule.path):
                    rule.seen += 1
                    if rule.nth in (None, rule.seen) and self._random.random() < rule.rate:
                        due.append(rule)
        return due


class Pause:
    """An action that holds a call while the test does something else.

    `with pause:` waits until a call is held, and lets it go on at the end of the block.
    """

    def __init__(self, *, timeout: float = 60.0) -> None:
        self._timeout = timeout
        self._reached, self._released = threading.Event(), threading.Event()

    def __call__(self, call: Call) -> None:
        self._reached.set()
        if not self._released.wait(self._timeout):
            raise AssertionError(f"{call} was paused and never released")

    def __enter__(self) -> None:
        if not self._reached.wait(self._timeout):
            raise AssertionError("No call reached the pause")

    def __exit__(self, *exception: object) -> None:
        self._released.set()


def serve(ops: FilesystemOps, location: Location, **options: Any) -> str:
    """Another URI for `location`, under a new scheme that reaches its store through `ops`."""
    scheme = f"faulty{next(_scheme_numbers)}"
    table = replace(
        ops,
        init=lambda: location.store.handle,  # Looked up late, so that a forked child gets its own.
        cleanup=None,
        translate_name=None,
        environment={},
    )
    register(scheme, table)
    configure(scheme, **{"retry": location.store.settings.retry} | options)
    return f"{scheme}://{location.path}"


def _act(rules: list[_Rule], call: Call, crashed: threading.Event) -> None:
    for rule in rules:
        if isinstance(rule.action, BaseException):
            raise copy.copy(rule.action)  # The core writes the URI into the error that it gets.
        rule.action(call)
    if crashed.is_set():
        raise SimulatedCrash(call)


def _slots(slot: str | Collection[str] | None) -> Collection[str] | None:
    slots = [slot] if isinstance(slot, str) else slot
    if unknown := set(slots or ()) - {*STORE_SLOTS, *READER_SLOTS, *WRITER_SLOTS}:
        raise ValueError(f"No storage op is named {', '.join(sorted(unknown))}")
    return slots


def _path_of(subject: Any) -> str:
    """The path of a call, from its first argument: a path, an upload or many paths."""
    if isinstance(subject, Upload):
        return subject.path
    return subject if isinstance(subject, str) else next(iter(subject), "")
