"""A write is published, or else its loss is told, under Python's default warning filters."""

import contextlib
import io
import subprocess
import sys

import pytest

from tensorkeep import filesystem as fs

OPENERS = {
    "text": lambda uri: fs.open(uri, "w"),
    "wrapped": lambda uri: io.TextIOWrapper(fs.open(uri, "wb")),
    "closing": lambda uri: contextlib.closing(fs.open(uri, "w")),
}


@pytest.mark.parametrize("opener", OPENERS)
def test_an_exit_that_looks_like_success_warns(memory_root, opener):
    with (
        pytest.warns(RuntimeWarning, match="discarded"),
        pytest.raises(SystemExit),
        OPENERS[opener](memory_root) as file,
    ):
        file.write("half")
        sys.exit(0)
    assert not fs.exists(memory_root)


@pytest.mark.parametrize("opener", OPENERS)
def test_a_closed_generator_warns(memory_root, opener):
    def logging_steps():
        with OPENERS[opener](memory_root) as file:
            while True:
                yield file.write("step")

    next(steps := logging_steps())
    with pytest.warns(RuntimeWarning, match="discarded"):
        steps.close()
    assert not fs.exists(memory_root)


@pytest.mark.parametrize(
    ("module", "path"), [("trainer", "/lib/site-packages/trainer.py"), ("logging", "logging.py")]
)
def test_a_close_that_discards_warns_wherever_its_caller_is_installed(memory_root, module, path):
    library = {"__name__": module}
    exec(compile("def finish(file):\n    file.close()", path, "exec"), library)
    with (
        pytest.warns(RuntimeWarning, match="discarded"),
        pytest.raises(KeyError),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(library["finish"], fs.open(memory_root, "w"))
        raise KeyError
    assert not fs.exists(memory_root)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_finally_clause_publishes_at_exit(memory_root):
    file = fs.open(memory_root, "w")
    with pytest.raises(SystemExit):
        try:
            file.write("all")
            sys.exit(0)
        finally:
            file.close()
    assert fs.read_bytes(memory_root) == b"all"


def test_an_exit_that_handles_an_error_of_its_own_publishes_nothing(memory_root):
    class Careful(contextlib.closing):
        def __exit__(self, *details):
            try:
                raise OSError
            except OSError:
                self.thing.close()

    discarded = pytest.warns(RuntimeWarning, match="discarded")
    with discarded, pytest.raises(KeyError), Careful(fs.open(memory_root, "w")):
        raise KeyError
    assert not fs.exists(memory_root)


AT_EXIT = """
import atexit, ctypes, io, logging, os, sys, threading
atexit.register(lambda: handled.close())  # It runs after any handler of tensorkeep's.
from tensorkeep import filesystem as fs

def holding(file):
    with file:
        yield

handled = fs.open("handled", "w")
logging.basicConfig(stream=fs.open("lost-log", "w"))
logging.captureWarnings(True)
plain = fs.open("lost-global", "w")
wrapped = io.TextIOWrapper(fs.open("lost-wrapped", "wb"))
next(suspended := holding(fs.open("lost-generator", "w")))
ctypes.pythonapi.Py_IncRef(ctypes.py_object(fs.open("lost-leak", "w")))
if not os.fork():
    atexit._clear()
    sys.exit()
os.wait()
"""


def test_each_file_that_is_open_at_exit_is_named_once(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", AT_EXIT], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0
    for name in ("log", "global", "wrapped", "generator", "leak"):
        assert done.stderr.count(f"lost-{name} was") == 1, done.stderr
    assert "handled" not in done.stderr
    assert "Traceback" not in done.stderr
    assert fs.listdir(tmp_path) == ["handled"]


IN_A_WORKER = """
import multiprocessing, threading
from tensorkeep import filesystem as fs

def work():
    global lost
    lost, late = fs.open("lost", "w"), fs.open("late", "w")
    threading.Thread(target=lambda: (threading.main_thread().join(), late.close())).start()

worker = multiprocessing.get_context("fork").Process(target=work)
worker.start()
worker.join()
"""


def test_a_forked_worker_names_the_file_that_it_left_open(tmp_path):
    command = [sys.executable, "-c", IN_A_WORKER]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    [notice] = done.stderr.splitlines()
    assert "lost" in notice and "never closed" in notice
    assert fs.listdir(tmp_path) == ["late"]
