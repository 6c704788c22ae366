import asyncio
import contextlib
import gc
import gzip
import io
import pickle
import random
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults
from tests.support.internals import plugins_memory as memory
from tests.support.stores import read_tree, write_tree

HALF = "half" * 100_000  # More than any buffer holds.


@pytest.fixture
def old(root):
    fs.write_bytes(f"{root}/file", b"old")
    return f"{root}/file"


def test_reading_agrees_with_bytesio(root):
    rng = random.Random(0)
    data = bytes(rng.choices(b"abcdefgh\n", k=50_000))
    fs.write_bytes(f"{root}/file", data)
    with fs.open(f"{root}/file", "rb") as file:
        assert isinstance(file, io.BufferedReader)
        model = io.BytesIO(data)
        for _ in range(200):
            method, *args = rng.choice(
                [
                    ("seek", rng.randrange(60_000)),
                    ("seek", -rng.randrange(50_000), io.SEEK_END),
                    ("seek", rng.randrange(100), io.SEEK_CUR),
                    ("read", rng.choice([0, 1, 5000, 20_000, -1])),
                    ("readline",),
                    ("tell",),
                ]
            )
            assert getattr(file, method)(*args) == getattr(model, method)(*args)
        file.seek(8)
        out = np.empty((50, 100), np.int32)
        assert file.readinto(out) == out.nbytes
        assert out.tobytes() == data[8 : 8 + out.nbytes]
    with pytest.raises(ValueError, match="closed"):
        file.read()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_stored_as_python_stores_it(root, tmp_path, encoding):
    for opener, name in [(fs.open, f"{root}/text"), (open, tmp_path / "model")]:
        for mode in "wa":
            with opener(name, mode, encoding=encoding, newline="\r\n") as file:
                assert isinstance(file, io.TextIOWrapper)
                print("é✓", file=file)
    assert fs.read_bytes(f"{root}/text") == (tmp_path / "model").read_bytes()
    with fs.open(f"{root}/text", encoding=encoding) as file:
        assert list(file) == ["é✓\n"] * 2


def test_other_libraries_accept_our_files(root):
    array = np.arange(30_000).reshape(3, -1)
    with fs.open(f"{root}/a.npy", "wb") as file:
        np.save(file, array)
    with fs.open(f"{root}/a.npz", "wb") as file:
        np.savez(file, x=array)
    with fs.open(f"{root}/a.npy", "rb") as file:
        assert np.array_equal(np.load(file), array)
    with fs.open(f"{root}/a.npz", "rb") as file:
        assert zipfile.ZipFile(file).testzip() is None
        file.seek(0)
        assert np.array_equal(np.load(file)["x"], array)


@pytest.mark.interop
def test_torch_accepts_our_files(root):
    import torch

    with fs.open(f"{root}/a.pt", "wb") as file:
        torch.save(torch.arange(100_000), file)
    with fs.open(f"{root}/a.pt", "rb") as file:
        assert torch.equal(torch.load(file), torch.arange(100_000))


@pytest.mark.parametrize("data", [np.arange(6).reshape(2, 3).T, np.empty((0, 3)), bytearray(b"x")])
def test_write_bytes_takes_any_buffer(memory_root, data):
    fs.write_bytes(memory_root, data)
    assert fs.read_bytes(memory_root) == memoryview(data).tobytes()


@pytest.mark.parametrize("size", [0, 99, 100, 101, 1000, 1234])
def test_a_large_file_is_read_in_parts(register, size):
    limits = replace(memory.OPS.capabilities, request_size=100)
    uri = f"{register(replace(memory.OPS, capabilities=limits))}://parts"
    data = random.Random(size).randbytes(size)
    fs.write_bytes(uri, data)
    assert fs.read_bytes(uri) == data
    with fs.open(uri, "rb") as file:
        assert file.read(10_000) == data


WRAPPERS = {
    "text": lambda uri: fs.open(uri, "w"),
    "the user's text wrapper": lambda uri: io.TextIOWrapper(fs.open(uri, "wb")),
    "closing": lambda uri: contextlib.closing(fs.open(uri, "w")),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_exception_publishes_nothing(root, old, wrapper):
    with pytest.raises(KeyError), WRAPPERS[wrapper](old) as file:
        file.write(HALF)
        file.flush()
        assert fs.read_bytes(old) == b"old"
        raise KeyError
    assert file.closed
    assert read_tree(root) == {"file": b"old"}


async def write_in_async_block(uri, wrapper, ending):
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(WRAPPERS[wrapper](uri)).write(HALF)
        stack.push_async_callback(asyncio.sleep, 0)
        await ending()


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_cancelled_async_block_publishes_nothing(memory_root, wrapper):
    async def cancel():
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    with pytest.warns(RuntimeWarning, match="discarded"), pytest.raises(asyncio.CancelledError):
        asyncio.run(write_in_async_block(memory_root, wrapper, cancel))
    assert not fs.exists(memory_root)


def test_an_async_block_that_ends_well_publishes_while_an_exception_is_handled(memory_root):
    async def report(file):
        with contextlib.suppress(KeyError):
            raise KeyError
        try:
            raise EOFError
        except EOFError:
            async with contextlib.AsyncExitStack() as stack:
                stack.enter_context(contextlib.closing(file)).write("it failed")

    asyncio.run(report(fs.open(memory_root, "w")))
    assert fs.read_bytes(memory_root) == b"it failed"


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_exit_that_fails_inside_a_stack_publishes_nothing(old, wrapper):
    def produce():
        raise KeyError

    async def write():
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(WRAPPERS[wrapper](old)).write(HALF)
            stack.push_async_callback(asyncio.to_thread, produce)

    with pytest.raises(KeyError):
        asyncio.run(write())
    with pytest.raises(KeyError), contextlib.ExitStack() as stack:
        stack.callback(lambda: fs.open(f"{old}.report", "w").close())
        stack.enter_context(WRAPPERS[wrapper](old)).write(HALF)
        stack.callback(produce)
    assert fs.read_bytes(old) == b"old"
    assert fs.exists(f"{old}.report")


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("steps", ["fs", "sf", "fsr", "frs", "sfr", "srf"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_failed_stack_publishes_nothing_and_warns_if_it_hides_why(
    memory_root, recwarn, wrapper, steps, is_async
):
    """Each letter enters the file, a `suppress`, or an exit that raises."""

    def fill(stack):
        stack.enter_context(contextlib.suppress(KeyError))
        for step in steps:
            if step == "f":
                stack.enter_context(WRAPPERS[wrapper](memory_root)).write("all")
            elif step == "s":
                stack.enter_context(contextlib.suppress(KeyError))
            else:
                stack.callback({}.pop, "missing")
        raise KeyError

    async def write():
        async with contextlib.AsyncExitStack() as stack:
            fill(stack)

    if is_async:
        asyncio.run(write())
    else:
        with contextlib.ExitStack() as stack:
            fill(stack)
    is_hidden = "fs" in steps
    is_told_itself = wrapper == "text"  # Its own `__exit__` hears that the block ended well.
    assert fs.exists(memory_root) == (is_hidden and is_told_itself)
    warned = [warning for warning in recwarn if "discarded" in str(warning.message)]
    assert len(warned) == (is_hidden and not is_told_itself)


def test_a_stack_that_swallows_only_its_own_error_does_not_rescue_a_failed_block(memory_root):
    stack = contextlib.ExitStack()
    stack.enter_context(io.TextIOWrapper(fs.open(memory_root, "wb"))).write(HALF)
    stack.enter_context(contextlib.suppress(KeyError))
    stack.callback({}.pop, "missing")
    discarded = pytest.warns(RuntimeWarning, match="discarded")
    with discarded, pytest.raises(EOFError), contextlib.closing(stack):
        raise EOFError
    assert not fs.exists(memory_root)


@contextlib.contextmanager
def closing_in_except(file):
    try:
        yield
    except KeyError:
        file.close()
        raise


class ClosingInExit(contextlib.closing):
    def __exit__(self, *details):
        self.thing.close()


@pytest.mark.parametrize("manager", [closing_in_except, ClosingInExit])
def test_a_close_that_may_have_meant_to_publish_warns(old, manager):
    file = fs.open(old, "w")
    discarded = pytest.warns(RuntimeWarning, match=r"file was closed .* discarded")
    with discarded, pytest.raises(KeyError), manager(file):
        file.write(HALF)
        raise KeyError
    assert fs.read_bytes(old) == b"old"


def test_the_files_own_block_publishes_from_a_failing_exit(old):
    @contextlib.contextmanager
    def reporting(file):
        try:
            yield
        except KeyError:
            with file:
                file.write("it failed")

    with reporting(fs.open(old, "w")):
        raise KeyError
    assert fs.read_bytes(old) == b"it failed"


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_exception_that_is_raised_again_publishes_nothing(old, wrapper):
    try:
        raise KeyError
    except KeyError as error:
        with pytest.raises(KeyError), WRAPPERS[wrapper](old) as file:
            file.write(HALF)
            raise error
    assert fs.read_bytes(old) == b"old"


def test_an_interrupt_under_gzip_publishes_nothing(old):
    with (
        pytest.raises(KeyboardInterrupt),
        fs.open(old, "wb") as file,
        gzip.open(file, "wt") as text,
    ):
        text.write(HALF)
        raise KeyboardInterrupt
    assert fs.read_bytes(old) == b"old"


@pytest.mark.parametrize("wrapper", ["text", "the user's text wrapper"])
@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_dropped_handle_publishes_nothing_and_warns(root, old, wrapper, in_a_cycle):
    holder = [WRAPPERS[wrapper](old)]
    holder[0].write(HALF)
    if in_a_cycle:
        holder.append(holder)
    with pytest.warns(RuntimeWarning, match=r"file.*never closed"):
        del holder
        if in_a_cycle:
            gc.collect()
    assert read_tree(root) == {"file": b"old"}


def test_a_dropped_wrapper_leaves_the_decision_to_the_files_owner(old):
    with fs.open(old, "wb") as file:
        io.TextIOWrapper(file).write("new")
        file.write(b"er")
    assert fs.read_bytes(old) == b"newer"


def test_a_deliberate_close_publishes_while_an_exception_is_handled(root):
    file = fs.open(f"{root}/results", "w")
    try:
        raise EOFError
    except EOFError:
        file.write("all")
        file.close()

    def report():
        file = fs.open(f"{root}/report", "w")
        file.write("it failed")
        file.close()

    with pytest.raises(KeyError), contextlib.ExitStack() as stack:
        stack.callback(report)
        raise KeyError
    assert read_tree(root) == {"results": b"all", "report": b"it failed"}


def test_a_swallowed_write_error_still_prevents_the_commit(memory_root):
    faults = Faults()
    uri = faults.mount(memory_root)
    faults.before(OSError("Disk on fire"), slot="append", nth=1)
    with pytest.raises(ValueError, match="already ended"), fs.open(uri, "wb") as file:
        with pytest.raises(OSError, match="on fire"):
            file.write(HALF.encode())
        file.write(b"rest")
    assert not fs.exists(uri)


def test_exclusive_creation_has_one_winner(root):
    def finish(file):
        with contextlib.suppress(FileExistsError), file:
            file.write(str(id(file)))
            file.close()
            return str(id(file)).encode()

    rivals = [fs.open(f"{root}/name", "x") for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(filter(None, pool.map(finish, rivals))) == [fs.read_bytes(f"{root}/name")]
    with pytest.raises(FileExistsError):
        fs.open(f"{root}/name", "x")
    with pytest.raises(FileExistsError):
        fs.write_bytes(f"{root}/name", b"", overwrite=False)


def test_a_writer_recognises_its_own_creation_after_a_lost_reply(root):
    faults = Faults()
    uri = faults.mount(root, retry=fs.RetryPolicy(initial_delay=0.001))
    faults.after(ConnectionError("Lost"), slot=["commit", "write_file"], nth=1)
    fs.write_bytes(f"{uri}/mine", b"mine", overwrite=False)
    faults.before(ConnectionError("Lost"), slot=["commit", "write_file"], nth=1)
    with pytest.raises(FileExistsError):
        fs.write_bytes(f"{uri}/mine", b"your", overwrite=False)
    assert read_tree(root) == {"mine": b"mine"}


def test_appending(old):
    with fs.open(old, "a") as file:
        assert file.tell() == 3
        file.write("1")
        file.flush()
        assert fs.read_bytes(old) == b"old1"
        file.write("2")
        file.sync()
        assert fs.read_bytes(old) == b"old12"
        file.write("3")
    assert fs.read_bytes(old) == b"old123"
    fs.open(old + ".new", "a").close()
    assert fs.read_bytes(old + ".new") == b""


def test_versions_never_mix(root):
    uri, size = f"{root}/file", 12 << 20
    fs.write_bytes(uri, b"a" * size)
    with fs.open(uri, "rb") as file:
        assert file.read(1) == b"a"
        fs.write_bytes(uri, b"b" * size)
        file.seek(-1, io.SEEK_END)
        with contextlib.suppress(fs.FileChangedError):
            assert file.read(1) == b"a"
    with fs.open(uri, "rb") as file:
        assert file.read(1) == b"b"


@pytest.mark.parametrize(
    ("call", "name", "kind"),
    [
        *[(call, "no", FileNotFoundError) for call in (fs.open, fs.read_bytes, fs.stat, fs.remove)],
        *[(call, "dir", IsADirectoryError) for call in (fs.open, fs.read_bytes, fs.remove)],
        (lambda uri: fs.open(uri, "w"), "new/", IsADirectoryError),
        (lambda uri: fs.open(uri, "x"), "dir", FileExistsError),
    ],
)
def test_errors_are_pythons_own_and_name_the_uri(root, call, name, kind):
    write_tree(root, {"dir/file": b""})
    with pytest.raises(kind) as caught:
        call(f"{root}/{name}")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (kind, str(caught.value))
    assert copy.filename == f"{root}/{name}"


def test_nothing_exists_below_a_file(old):
    assert not fs.exists(f"{old}/below")
    assert not fs.isdir(f"{old}/below")
    assert fs.glob(f"{old}/*") == fs.glob(f"{old}/**") == []


@pytest.mark.parametrize("call", [fs.exists, fs.isdir, fs.listdir, fs.glob, fs.makedirs])
def test_a_denial_is_not_a_missing_file(memory_root, call):
    faults = Faults()
    uri = faults.mount(memory_root)
    faults.before(PermissionError("Denied"), slot="list")
    with pytest.raises(PermissionError, match="Denied"):
        call(uri)


@pytest.mark.parametrize(
    "options",
    [
        *({"mode": mode} for mode in ("r+", "w+b", "", "b", "rw", "wbt", "ww")),
        {"mode": "wb", "encoding": "utf-8"},
        {"mode": "a", "newline": "?"},
        {"mode": "a", "encoding": "no-such"},
    ],
)
def test_bad_options_touch_nothing(tmp_path, options):
    with pytest.raises((ValueError, LookupError)):
        fs.open(tmp_path / "new", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", ["a b", "[a]", "%41", "a#b", "a?b=c", "*", "é/日本", "a+b&c", "a\\b"]
)
def test_names_are_literal(root, name):
    write_tree(root, {"a": b"bystander", "A": b"bystander"})
    with fs.open(f"{root}/{name}", "w") as file:
        file.write("data")
    fs.copy(f"{root}/{name}", f"{root}/{name}.2")
    fs.rename(f"{root}/{name}.2", f"{root}/{name}.3")
    fs.remove(f"{root}/{name}")
    assert read_tree(root) == {"a": b"bystander", "A": b"bystander", f"{name}.3": b"data"}


def test_a_failed_read_is_collected_in_silence():
    program = """
import gc
from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults
fs.write_bytes("memory://file", b"data")
faults = Faults()
faults.before(PermissionError(), slot="read")
try:
    fs.read_bytes(faults.mount("memory://file"))
except PermissionError:
    print("denied")
gc.collect()
"""
    # Development mode reports what only later Pythons report by themselves.
    done = subprocess.run([sys.executable, "-Xdev", "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("denied\n", "")
