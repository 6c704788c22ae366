import signal
import subprocess
import sys
import threading
from concurrent.futures import CancelledError

import pytest

from tensorkeep import filesystem as fs
from tests.support.internals import sleep


def test_calls_overlap_up_to_the_limit_and_keep_their_order():
    barrier, threads = threading.Barrier(3, timeout=60), set()

    def square(number):
        threads.add(threading.current_thread())
        barrier.wait()
        return number**2

    assert fs.run_parallel(square, range(9), workers=3) == [number**2 for number in range(9)]
    assert len(threads) == 3


def test_a_failure_cancels_nested_work_and_waits_for_it():
    barrier, cancelled = threading.Barrier(3, timeout=60), []

    def wait(number):
        barrier.wait()
        with pytest.raises(CancelledError):
            sleep(60)
        cancelled.append(number)

    def fail():
        barrier.wait()
        raise KeyError

    jobs = [lambda: fs.run_parallel(wait, range(2), workers=2), fail, lambda: cancelled.append(9)]
    with pytest.raises(KeyError):
        fs.run_parallel(lambda job: job(), jobs, workers=2)
    assert sorted(cancelled) == [0, 1]
    fs.check_cancelled()


def test_a_background_call_outlives_a_failure_around_it_and_stops_when_cancelled():
    calls, go = [], threading.Event()

    def start_and_fail(_):
        calls.append(fs.BackgroundCall(lambda: go.wait(60) and fs.check_cancelled() is None))
        calls.append(fs.BackgroundCall(lambda: sleep(60)))
        raise KeyError

    with pytest.raises(KeyError):
        fs.run_parallel(start_and_fail, [0], workers=1)
    assert not calls[0].wait(0)
    go.set()
    calls[1].cancel()
    assert calls[0].result() is True
    with pytest.raises(CancelledError):
        calls[1].result()


def test_it_makes_do_without_threads(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert fs.run_parallel(str, range(3), workers=3) == ["0", "1", "2"]
    assert fs.BackgroundCall(list).result() == []


def test_an_interrupt_while_a_thread_starts_leaves_no_call_running(monkeypatch):
    start, entered, finished = threading.Thread.start, threading.Event(), []

    def interrupted(thread):
        start(thread)
        entered.wait()
        raise KeyboardInterrupt

    def job(number):
        entered.set()
        with pytest.raises(CancelledError):
            sleep(60)
        finished.append(number)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupted)
        fs.run_parallel(job, range(2), workers=2)
    assert finished == [0]


def test_ctrl_c_stops_a_copy_and_publishes_nothing(tmp_path):
    program = """
import os, signal, sys
from tensorkeep import filesystem as fs
from tensorkeep.filesystem.parallel import sleep
from tensorkeep.testing import Faults
signal.signal(signal.SIGINT, signal.default_int_handler)
fs.write_bytes("memory://big", bytes(40 << 20))
faults = Faults()
faults.before(lambda call: (os.write(1, b"x"), sleep(600)), slot="read", nth=3)
fs.copy(faults.mount("memory://big"), sys.argv[1])
"""
    command = [sys.executable, "-c", program, tmp_path / "copy"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1) == b"x"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[1].endswith(b"KeyboardInterrupt\n")
    assert list(tmp_path.iterdir()) == []
