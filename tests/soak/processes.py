"""Running workers a few at a time, waking those that froze, and noticing one that hangs."""

import faulthandler
import math
import multiprocessing
import multiprocessing.connection
import os
import signal
import time

FORK = multiprocessing.get_context("fork")
WATCHDOG_SECONDS = 90.0
LOCK_SECONDS = 0.1
"""How long the workers wait for a lock's holder, before they take it for dead."""
LONG_FREEZES = 0.25
"""The share of freezes that last until no other worker is left running."""
_AT_ONCE = 3
_POLL_SECONDS = 0.02


class WorkerError(Exception):
    pass


def run_all(jobs, random):
    """Each of `jobs`, a function and its arguments, in a process of its own."""
    running, thaw_times = [], {}
    try:
        while jobs or running:
            while jobs and len(running) < _AT_ONCE:
                function, *arguments = jobs.pop(0)
                running.append(FORK.Process(target=function, args=arguments))
                running[-1].start()
            for process in _wait_for_one(running, thaw_times, random):
                running.remove(process)
                process.join()
                if process.exitcode not in (0, -signal.SIGKILL):
                    raise WorkerError(f"A worker died with status {process.exitcode}")
    finally:
        for process in running:
            process.kill()
            process.join()


def show_stacks_on_demand():
    """Lets the watchdog see where a worker hangs."""
    faulthandler.register(signal.SIGUSR1, chain=True)


def _wait_for_one(running, thaw_times, random):
    deadline = time.monotonic() + WATCHDOG_SECONDS
    sentinels = {process.sentinel: process for process in running}
    while not (ended := multiprocessing.connection.wait(sentinels, _POLL_SECONDS)):
        _thaw_some(running, thaw_times, random)
        if time.monotonic() > deadline:
            for process in running:
                os.kill(process.pid, signal.SIGUSR1)
                process.join(1)
            raise WorkerError("A worker hangs. The stacks of its threads are on standard error")
    return [sentinels[sentinel] for sentinel in ended]


def _thaw_some(running, thaw_times, random):
    """Most wake shortly before or after their lock is broken."""
    now = time.monotonic()
    for process in running:
        if process not in thaw_times and _has_frozen(process):
            is_long = random.random() < LONG_FREEZES
            thaw_times[process] = math.inf if is_long else now + random.uniform(0, 3 * LOCK_SECONDS)
    due = [process for process, when in thaw_times.items() if when <= now]
    if not due and all(process in thaw_times for process in running):
        due = [random.choice(running)]
    for process in due:
        del thaw_times[process]
        os.kill(process.pid, signal.SIGCONT)


def _has_frozen(process):
    try:
        return os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOHANG) is not None
    except ChildProcessError:  # It has just ended.
        return False
