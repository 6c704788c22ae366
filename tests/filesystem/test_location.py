"""What the core adds to a plugin: defaults, checks, and errors that name their URI."""

import errno
import gc
import io
import pickle
import threading
import uuid
from dataclasses import replace

import pytest

import tensorkeep
from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults
from tests.support.internals import OPS, Counters, locate, redact


@pytest.fixture
def place(register):
    """A location in a variant of the memory plugin."""
    return lambda **changes: locate(f"{register(replace(OPS, **changes))}://{uuid.uuid4().hex}")


def test_default_vectored_reads_and_writes(place):
    location = place()
    location.write([memoryview(b"012"), memoryview(b""), memoryview(b"3456")])
    buffers = [bytearray(2), bytearray(0), bytearray(3), bytearray(4)]
    with location.open(location.stat()) as reader:
        assert reader.read_many(1, [memoryview(buffer) for buffer in buffers]) == 6
    assert buffers == [b"12", b"", b"345", b"6\0\0\0"]


def test_default_bulk_delete_skips_what_is_missing(place):
    location = place()
    for name in "ab":
        (location / name).write([])
    location.delete_files(["a", "missing"])
    assert [name for name, _ in location.files()] == ["b"]


def test_a_guarantee_that_is_not_declared_is_not_imitated(place):
    uri = place(capabilities=fs.Capabilities()).uri
    fs.write_bytes(f"{uri}/a", b"data")
    for call in (
        lambda: fs.open(f"{uri}/b", "x"),
        lambda: fs.write_bytes(f"{uri}/b", b"", overwrite=False),
        lambda: fs.copy(f"{uri}/a", f"{uri}/b"),
        lambda: fs.memory_region(f"{uri}/b"),
    ):
        with pytest.raises(io.UnsupportedOperation, match=f"This store cannot.*{uri}/b"):
            call()
    assert fs.listdir(uri) == ["a"]


@pytest.mark.parametrize("result", [None, b"data", -1, 1 << 40])
def test_a_read_that_breaks_its_contract_is_blamed(place, result):
    uri = place(random_access_file=fs.RandomAccessFileOps(read=lambda *args: result)).uri
    fs.write_bytes(uri, b"data")
    with pytest.raises(fs.PluginError, match=r"\bread\b.*bytes.*0 to 4"):
        fs.read_bytes(uri)


def test_a_store_is_made_once_and_cleaned_up_after_its_last_file(place):
    events = []

    def init(name="first"):
        events.append(f"init {name}")
        return name

    location = place(init=init, cleanup=lambda name: events.append(f"cleanup {name}"))
    uri, scheme = location.uri, location.store.scheme
    del location
    with fs.open(uri, "w") as file:
        tensorkeep.configure(scheme, name="second")
        assert not fs.exists(uri)
        assert events == ["init first", "init second"]
    del file
    gc.collect()
    assert events[2:] == ["cleanup first"]


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (PermissionError(), errno.EACCES),
        (fs.FileChangedError(), errno.ESTALE),
        (io.UnsupportedOperation("No"), errno.ENOTSUP),
        (OSError("GET https://me:hunter2@host/a?X-Goog-Signature=hunter2&b=1 failed"), errno.EIO),
        (OSError(errno.ENOSPC, "Full", "inner/name"), errno.ENOSPC),
    ],
)
def test_a_plugins_error_names_the_uri_hides_secrets_and_pickles(memory_root, error, code):
    faults = Faults()
    uri = faults.mount(memory_root)
    faults.before(error)
    with pytest.raises(type(error)) as caught:
        fs.stat(uri)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.errno, copy.filename) == (type(error), code, uri)
    assert str(copy) == str(caught.value)
    assert "hunter2" not in str(copy) + repr(copy)


def test_redaction_spares_the_rest():
    assert redact("sftp://me:p@ss@host:22/a?sig=1&v=2") == "sftp://me:***@host:22/a?sig=***&v=2"
    assert redact("gs://bucket/a:b@c?d=e") == "gs://bucket/a:b@c?d=e"


def test_a_write_under_if_still_loses_to_whoever_came_between(place):
    location = place()
    location.write([memoryview(b"1")], **location.if_still(None))
    with pytest.raises(FileExistsError):
        location.write([memoryview(b"late")], **location.if_still(None))
    seen = location.stat()
    location.write([memoryview(b"2")], **location.if_still(seen))
    with pytest.raises(fs.FileChangedError), location.create(**location.if_still(seen)):
        pass
    assert fs.read_bytes(location.uri) == b"2"


def test_if_still_asks_nothing_of_a_store_without_conditions(place):
    location = place(capabilities=replace(OPS.capabilities, conditional_commit=False))
    for content in (b"1", b"2"):
        location.write([memoryview(content)], **location.if_still(None))
    assert fs.read_bytes(location.uri) == b"2"


def test_a_stat_that_returns_none_is_the_plugins_fault_and_not_a_missing_file(place):
    with pytest.raises(fs.PluginError, match=r"\bstat\b.*Stat.*FileNotFoundError"):
        fs.exists(place(stat=lambda store, path: None).uri)


@pytest.mark.parametrize(
    ("declared", "complaint"),
    [
        (None, r"\bCapabilities\b"),
        (fs.Capabilities(request_size=0), "request_size.*positive"),
        (fs.Capabilities(real_directories=True), "needs create_dir"),
    ],
)
def test_capabilities_that_depend_on_options_are_checked_too(place, declared, complaint):
    with pytest.raises(fs.PluginError, match=complaint):
        place(capabilities_of=lambda store: declared)


def test_a_finalizer_or_a_signal_handler_may_count_in_the_middle_of_a_count():
    counters = Counters()

    class Interrupted(int):
        def __radd__(self, total):
            counters.add("errors")
            return total + int(self)

    thread = threading.Thread(target=counters.add, args=("requests", Interrupted(1)), daemon=True)
    thread.start()
    thread.join(10)
    assert not thread.is_alive()
    assert counters.snapshot()["errors"] == 1


@pytest.mark.parametrize("entry", ["ab", "a/name", ("a/name", 3)])
def test_a_listing_of_the_wrong_shape_names_the_plugin(place, entry):
    with pytest.raises(fs.PluginError, match=r"list must give \(path, Stat\) pairs"):
        fs.listdir(place(list=lambda store, prefix, recursive: [entry]).uri)
