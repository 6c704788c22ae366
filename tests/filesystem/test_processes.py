import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tensorkeep import configure
from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults, Pause
from tests.support.internals import locate
from tests.support.internals import plugins_memory as memory

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
DATA = bytes(range(256)) * 1000


def run_children(method, target, *args, count=1):
    context = multiprocessing.get_context(method)
    children = [context.Process(target=target, args=args, daemon=True) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
    assert [child.exitcode for child in children] == [0] * count


def test_children_forked_in_the_middle_of_a_read(root, register):
    fs.write_bytes(f"{root}/file", DATA)
    faults, pause = Faults(), Pause()
    location = locate(f"{root}/file")
    scheme = register(replace(faults.layer(location.store.plugin), translate_name=None))
    configure(scheme, **location.store.settings.options)
    slow = f"{scheme}://{location.path}"
    faults.before(pause, slot=["read", "read_many"], nth=1)

    def child():
        assert fs.read_bytes(slow) == fs.read_bytes(f"{root}/file") == DATA
        assert inherited.read() == DATA[1:]

    with fs.open(f"{root}/file", "rb") as inherited, ThreadPoolExecutor() as pool:
        inherited.read(1)
        reading = pool.submit(fs.read_bytes, slow)
        with pause:
            run_children("fork", child, count=4)
        assert reading.result() == DATA
        assert inherited.read() == DATA[1:]


def test_a_forked_child_has_its_own_store_behind_a_mount(register):
    scheme = register(replace(memory.OPS, init=lambda: os.getpid()))
    uri = Faults().mount(f"{scheme}://bucket")

    def child():
        assert locate(uri).store.handle == os.getpid()

    child()
    run_children("fork", child)


@pytest.mark.parametrize("root", ["local", "gcs"], indirect=True)
def test_a_spawned_child(root):
    fs.write_bytes(f"{root}/file", DATA)
    run_children("spawn", fs.copy, f"{root}/file", f"{root}/copy")
    assert fs.read_bytes(f"{root}/copy") == DATA


def test_a_forked_child_leaves_its_parents_write_alone(root):
    def child():
        with pytest.raises(ValueError, match="another process"):
            file.close()

    with fs.open(f"{root}/file", "wb") as file:
        file.write(DATA * 2)
        run_children("fork", child)
        assert not fs.exists(f"{root}/file")
    assert fs.read_bytes(f"{root}/file") == DATA * 2


def test_a_file_left_open_at_exit_is_not_published(tmp_path):
    program = "from tensorkeep import filesystem as fs; f = fs.open('file', 'w'); f.write('half')"
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert os.listdir(tmp_path) == []
    assert b"never closed" in done.stderr
