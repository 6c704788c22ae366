"""Forks, spawns and Ctrl-C, each in a program of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from benchmarks.meddler import Exchange, meddling, refuse
from tests.support.internals import content, same

PREAMBLE = """
import multiprocessing, signal, sys, threading
import tensorkeep
from tensorkeep import filesystem as fs

bucket, endpoint = sys.argv[1:3]
def configure(**options):
    patient = tensorkeep.RetryPolicy(stall_timeout=600)
    tensorkeep.configure(bucket, endpoint=endpoint, part_size=5 << 20, retry=patient, **options)
"""


@pytest.fixture
def unconfigured(endpoint, monkeypatch):
    """Where a child that lost its parent's configuration ends up, and is turned away."""
    with meddling(endpoint) as decoy:
        decoy.on("*", "", refuse(403, "NotConfigured"))
        monkeypatch.setenv("AWS_ENDPOINT_URL", decoy.endpoint)
        yield


@pytest.fixture
def start(bucket, proxy, unconfigured, tmp_path):
    programs = []

    def start(source):
        script = tmp_path / "program.py"
        script.write_text(PREAMBLE + textwrap.dedent(source))
        command = [sys.executable, script, bucket.uri, proxy.endpoint]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        programs.append(subprocess.Popen(command, text=True, process_group=0, **pipes))
        return programs[-1]

    yield start
    for program in programs:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(program.pid, signal.SIGKILL)
        program.communicate()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_work_while_the_parent_is_stuck_mid_read(bucket, proxy, start, method):
    bucket["stuck"] = bucket["file"] = content(1000)
    proxy.on("GET", "stuck", Exchange.go_silent)
    program = start(f"""
        def duplicate(name):
            fs.write_bytes(f"{{bucket}}/{{name}}", fs.read_bytes(f"{{bucket}}/file"))

        if __name__ == "__main__":
            configure(connections=1)  # Which the stuck read holds.
            duplicate("parent")
            threading.Thread(target=fs.read_bytes, args=(bucket + "/stuck",), daemon=True).start()
            input()
            with multiprocessing.get_context("{method}").Pool(2) as pool:
                pool.map(duplicate, "abcd")
    """)
    assert proxy.silent.wait(60)
    errors = program.communicate("go\n", timeout=120)[1]
    assert program.returncode == 0, errors
    assert [bucket[name] for name in "abcd"] == [content(1000)] * 4


@pytest.mark.parametrize(
    ("stalled", "transfer"),
    [
        ("PUT", "fs.write_bytes(bucket + '/file', bytes(11 << 20))"),
        ("PUT", "with fs.open(bucket + '/file', 'wb') as file: file.write(bytes(11 << 20))"),
        ("GET", "fs.read_bytes(bucket + '/file')"),
    ],
    ids=["write", "stream", "read"],
)
def test_ctrl_c_stops_a_stalled_transfer_and_publishes_nothing(
    bucket, proxy, start, stalled, transfer
):
    bucket["file"] = old = content(11 << 20)
    proxy.on(stalled, "", Exchange.go_silent)
    program = start(f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        configure()
        {transfer}
    """)
    assert proxy.silent.wait(60)
    program.send_signal(signal.SIGINT)
    errors = program.communicate(timeout=60)[1]  # Far less than the stall timeout.
    assert errors.rstrip().endswith("KeyboardInterrupt")
    assert same(bucket["file"], old)
    assert bucket.uploads() == []
