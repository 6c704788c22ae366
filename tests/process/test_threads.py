"""What the main thread sees of a call that is shielded from signals."""

import logging
import signal
import threading

import pytest

from tensorkeep import filesystem as fs
from tensorkeep.process import threads
from tensorkeep.process.properties import cached_property
from tensorkeep.testing import Faults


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
