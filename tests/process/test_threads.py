"""What the main thread sees of a call that is shielded from signals."""

import logging
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

import tensorkeep
from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults
from tests.support.internals import cached_property, threads
from tests.support.internals import plugins_memory as memory


@pytest.fixture
def time_out():
    """Has a signal handler raise `TimeoutError` on the main thread, as an alarm's often does."""

    def handler(*details):
        raise TimeoutError("alarm")

    before = signal.signal(signal.SIGUSR1, handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


def test_a_handlers_error_stops_the_op_and_is_not_retried(gcs_root, time_out):
    calls = []

    def stall(call):
        calls.append(call)
        if len(calls) == 1:
            time_out()
            fs.BackgroundCall(lambda: released.wait(60)).result()

    faults, released = Faults(), threading.Event()
    faults.before(stall, slot="stat")
    with pytest.raises(TimeoutError, match="alarm"):
        fs.stat(faults.mount(gcs_root))
    released.set()
    assert len(calls) == 1


def test_a_call_that_never_checks_is_left_behind(time_out):
    released, ended = threading.Event(), []
    with pytest.raises(TimeoutError):
        threads.run_shielded(lambda: (time_out(), ended.append(released.wait(60))), patience=0.01)
    assert not ended
    released.set()


def test_a_log_handler_can_write_to_a_store_that_logs(gcs_root):
    class ToStore(logging.Handler):
        def emit(self, record):
            if record.msg == "outer":
                fs.write_bytes(uri, b"outer")

    log, faults = logging.Logger("alone"), Faults()
    log.addHandler(ToStore())
    faults.before(lambda call: log.warning("inner"), slot="write_file")
    uri = faults.mount(f"{gcs_root}/log")
    log.warning("outer")
    assert fs.read_bytes(uri) == b"outer"


def test_calls_in_a_row_share_a_thread_which_a_fork_ends():
    helpers = {threads.run_shielded(threading.current_thread) for _ in range(50)}
    assert len(helpers) < 25 and threading.main_thread() not in helpers
    if not (child := os.fork()):
        os._exit(threads.run_shielded(lambda: 7))
    assert not threads._idle_helpers
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_no_call_is_lost_to_a_helper_that_is_just_ending(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_SECONDS", 0)
    assert [threads.run_shielded(number.__abs__) for number in range(500)] == [*range(500)]


def test_a_finalizer_may_write_while_its_thread_is_listing_threads():
    program = """
import threading
import tensorkeep
from tensorkeep import filesystem as fs
with threading._active_limbo_lock:  # As in threading.enumerate, where a collection can begin.
    fs.write_bytes("memory://bucket/key", b"data")
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


SAVES_WHILE_PRINTING = """
import logging, os, signal, sys
import numpy as np
import tensorkeep

def on_sigterm(*details):
    tensorkeep.save(sys.argv[1], {"w": np.ones(3)}, progress=lambda *done: log.warning("saving"))
    os._exit(0)

log = logging.Logger("job")
log.addHandler(logging.StreamHandler(sys.stdout))
signal.signal(signal.SIGTERM, on_sigterm)
print("x" * 10_000_000)
"""


def test_a_handler_that_interrupts_a_print_can_save_and_log(tmp_path):
    command = [sys.executable, "-c", SAVES_WHILE_PRINTING, tmp_path / "last"]
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=buffered) as job:
        try:
            job.stdout.read(1)  # The pipe cannot take the rest, so the job is inside its print.
            job.terminate()
            assert job.wait(60) == 0
        finally:
            job.kill()
    assert tensorkeep.load(tmp_path / "last")["w"].sum() == 3


def test_a_listing_that_is_left_early_ends_on_the_thread_that_ran_it(register):
    lock = threading.RLock()

    def list_under_lock(store, prefix, *, recursive):
        with lock:
            yield from [(f"{prefix}{name}", fs.Stat(size=1)) for name in "abc"]

    remote = replace(memory.OPS.capabilities, local=False)
    scheme = register(replace(memory.OPS, list=list_under_lock, capabilities=remote))
    assert fs.isdir(f"{scheme}://bucket/folder")
    assert lock.acquire(blocking=False)


def test_a_property_that_is_being_computed_blocks_no_other_thread():
    class Thing:
        def __init__(self, compute):
            self.compute = compute

        @cached_property
        def value(self):
            return self.compute()

    inner = Thing(object)
    outer = Thing(lambda: threads.run_shielded(lambda: inner.value))
    assert outer.value is inner.value is outer.value
