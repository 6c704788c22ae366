"""The lazy imports and the first store, beside a fork, Ctrl-C, exit, or in a spawned child."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import tensorkeep
from tests.support.stores import read_tree
from tests.support.web import WebServer

SLOW_MODULE = """
import __main__, time
__main__.entered.set()
time.sleep(0.3)
from tensorkeep.plugins.memory import OPS
"""
SLOW_RUNTIME = """
import __main__, time
__main__.entered.set()
time.sleep(0.3)
import numpy as np
from tensorkeep.runtime import ArrayLibrary
LIBRARY = ArrayLibrary(is_tensor=lambda kind: False, to_host=id, from_host=lambda array, _: array)
"""
FIRST_USES = {
    "plugin": "tensorkeep.save('slow://a', {})",
    "runtime": "tensorkeep.load(sys.argv[1], framework='slow')",
}


def run(folder, program, *arguments):
    (folder / "main.py").write_text(textwrap.dedent(program))
    command = [sys.executable, folder / "main.py", *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr
    return ended.stdout.strip()


@pytest.fixture
def saved(local_root):
    tensorkeep.save(local_root, {"w": np.ones(3)})
    return local_root


@pytest.fixture
def installed(tmp_path):
    """A folder with a plugin and a runtime that tell the main module when their import begins."""
    (tmp_path / "slow_plugin.py").write_text(SLOW_MODULE)
    (tmp_path / "slow_runtime.py").write_text(SLOW_RUNTIME)
    (info := tmp_path / "slow-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: slow\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[tensorkeep.plugins]\nslow = slow_plugin:OPS\n"
        "[tensorkeep.runtimes]\nslow = slow_runtime:LIBRARY\n"
    )
    return tmp_path


@pytest.mark.parametrize("what", [*FIRST_USES, "our own modules"])
def test_a_fork_during_an_import_leaves_a_working_child(installed, saved, what):
    program = f"""
        import os, signal, sys, threading, time, tensorkeep
        entered = threading.Event()
        def use():
            {FIRST_USES.get(what, "tensorkeep.load(sys.argv[1])")}
        def watch(event, arguments):
            if event == "import" and arguments[0] == "numpy" and not entered.is_set():
                entered.set()
                time.sleep(0.3)
        if {what not in FIRST_USES}:
            sys.addaudithook(watch)
        threading.Thread(target=use).start()
        entered.wait()
        if not (child := os.fork()):
            signal.alarm(30)
            use()
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert run(installed, program, saved) == "0"


def test_ctrl_c_never_cuts_an_import_short(installed):
    program = """
        import signal, sys, threading, tensorkeep
        class entered:
            def set():
                print("imported")
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            tensorkeep.save("slow://a", {})
        except KeyboardInterrupt:
            tensorkeep.save("slow://a", {})
            print("saved")
    """
    assert run(installed, program).split() == ["imported", "saved"]


def test_a_module_can_use_its_own_scheme_while_it_is_imported(installed):
    module = installed / "slow_plugin.py"
    module.write_text(SLOW_MODULE + "import tensorkeep\ntensorkeep.save('slow://a', {'step': 1})\n")
    program = """
        import threading
        entered = threading.Event()
        import slow_plugin, tensorkeep
        print(tensorkeep.load("slow://a"))
    """
    assert run(installed, program) == "{'step': 1}"


@pytest.mark.parametrize(
    ("store", "early"),
    [
        *((store, "import tensorkeep") for store in ("gcs", "s3", "http")),
        ("fsspec", "pass"),
        *(pytest.param(s, "pass", marks=pytest.mark.interop) for s in ("gcs", "s3", "http")),
    ],
)
def test_a_first_use_from_atexit_works(request, tmp_path, monkeypatch, saved, store, early):
    program = f"""
        import atexit, sys
        {early}
        @atexit.register
        def last():
            import tensorkeep
            if not sys.argv[1].startswith("http"):
                tensorkeep.save_async(sys.argv[1], tensorkeep.load(sys.argv[2]))
            print(tensorkeep.load(sys.argv[1])["w"].sum())
    """
    if store == "s3":
        monkeypatch.setenv("TENSORKEEP_S3_ENDPOINT", request.getfixturevalue("moto_endpoint"))
    if store == "http":
        with WebServer() as server:
            server.files = {f"/c/{name}": data for name, data in read_tree(saved).items()}
            # A name has to be looked up, which asyncio leaves to an executor.
            assert run(tmp_path, program, f"http://localhost:{server.server_port}/c") == "3.0"
    else:
        root = request.getfixturevalue(f"{store}_root")
        assert run(tmp_path, program, f"{root}/last", saved) == "3.0"


def test_a_spawned_child_never_bypasses_a_registered_scheme(tmp_path):
    program = """
        import multiprocessing, sys
        from tensorkeep import filesystem as fs
        from tensorkeep.plugins import memory

        def write():
            try:
                fs.write_bytes(sys.argv[1], b"")
            except fs.PluginError as error:
                print("refused" if "file://" in str(error) and "register" in str(error) else error)
            else:
                print("written")

        def spawn(target):
            child = multiprocessing.get_context("spawn").Process(target=target)
            child.start()
            child.join()

        def in_child():
            write()
            sys.stdout.flush()
            spawn(write)
            fs.register("file", memory.OPS)
            write()

        if __name__ == "__main__":
            fs.register("file", memory.OPS)
            spawn(in_child)
    """
    target = tmp_path / "target"
    assert run(tmp_path, program, f"file://{target}").split() == ["refused", "refused", "written"]
    assert not os.path.exists(target)
