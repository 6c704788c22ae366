import signal
import subprocess
import sys
import threading

import pytest


def start(program):
    prelude = "import os, sys, threading\nfrom tensorkeep import filesystem as fs\n"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", prelude + program], text=True, **pipes)


FORK_MID_READ = """
fs.read_bytes("gs://b/x")
threading.Thread(target=fs.read_bytes, args=["gs://b/stuck"], daemon=True).start()
input()
children = []
for index in range(4):
    if not (pid := os.fork()):
        fs.write_bytes(f"gs://b/child{index}", fs.read_bytes("gs://b/x"))
        os._exit(0)
    children.append(pid)
print([os.waitpid(pid, 0)[1] for pid in children], fs.read_bytes("gs://b/child3"))
"""


def test_children_forked_in_the_middle_of_a_read_work(server):
    server.put("b/x", b"data")
    server.put("b/stuck", b"data")
    stuck = threading.Event()
    server.inject("stall", on="read", match="stuck", after=2, then=stuck.set)
    with start(FORK_MID_READ) as process:
        assert stuck.wait(60)
        assert process.communicate("\n", timeout=60)[0] == "[0, 0, 0, 0] b'data'\n"


WRITE_AT_EXIT = """
def write():
    threading.main_thread().join()
    fs.write_bytes("gs://b/x", bytes(20 << 20))
threading.Thread(target=write).start()
"""


def test_a_write_that_begins_as_the_interpreter_exits_lands(server):
    with start(WRITE_AT_EXIT) as process:
        assert process.communicate(timeout=60) == ("", "")
    assert (server.names("b"), server.get("b/x") == bytes(20 << 20)) == (["x"], True)


INTERRUPTED_WRITE = """
import signal, tensorkeep
signal.signal(signal.SIGINT, signal.default_int_handler)
tensorkeep.configure("gs", retry=fs.RetryPolicy(stall_timeout=600), parallel_uploads={})
fs.write_bytes("gs://b/x", bytes(40 << 20))
"""


@pytest.mark.parametrize("operation", ["upload", "put_chunk"])
def test_ctrl_c_stops_a_stalled_write_and_leaves_nothing(server, operation):
    stuck, parallel = threading.Event(), operation == "upload"
    server.inject("stall", on=operation, skip=2 * parallel, times=None, then=stuck.set)
    with start(INTERRUPTED_WRITE.format(parallel)) as process:
        assert stuck.wait(60)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")
    assert (server.names("b"), server.unfinished_uploads()) == ([], [])


COPY_AND_DESCRIBE = """
from tensorkeep.filesystem.location import locate
fs.write_bytes("gs://b/y", fs.read_bytes("gs://b/x"))
cache = locate("gs://b").store.settings.cache
print(cache.block_size >> 20, cache.max_bytes >> 20, int(cache.max_staleness))
"""


def test_a_new_process_takes_tensorflows_variables(server, monkeypatch):
    monkeypatch.setenv("GCS_READ_CACHE_BLOCK_SIZE_MB", "2")
    monkeypatch.setenv("GCS_READ_CACHE_MAX_SIZE_MB", "48")
    monkeypatch.setenv("GCS_STAT_CACHE_MAX_AGE", "7")
    server.put("b/x", b"data")
    with start(COPY_AND_DESCRIBE) as process:
        assert process.communicate(timeout=60) == ("2 48 7\n", "")
    assert server.get("b/y") == b"data"
