import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorkeep import filesystem as fs
from tests.support.fetchers import wait_until
from tests.support.internals import Name, ObjectCommit, locate
from tests.support.internals import upload as send_object

MIB = 1 << 20
URI = "gs://b/x"
SMALL, MEDIUM, LARGE = 100, 3 * MIB + 1, 17 * MIB + 1


def stream(data, step=5 * MIB + 7, **conditions):
    with locate(URI).create(**conditions) as writer:
        for at in range(0, len(data), step):
            writer.append(memoryview(data)[at : at + step])


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize(
    "size", [0, LARGE, pytest.param(64 * MIB, marks=pytest.mark.interop), 80 * MIB + 3]
)
def test_a_stream_arrives_whole_and_leaves_nothing(server, configure, noise, calls, size, parallel):
    configure(parallel_uploads=parallel)
    stream(noise(size))
    assert server.get("b/x") == noise(size)
    assert (server.names("b"), server.unfinished_uploads()) == (["x"], [])
    assert bool(calls("compose")) == (parallel and size > 0)


def test_a_stream_goes_on_while_a_part_is_stuck_and_can_still_abort(server, configure, noise):
    configure(retry=fs.RetryPolicy(stall_timeout=600))
    server.inject("stall", on="upload")
    data = memoryview(noise(41 * MIB))
    with pytest.raises(ZeroDivisionError), locate(URI).create() as writer:
        for at in range(0, len(data), MIB):
            writer.append(data[at : at + MIB])
        wait_until(lambda: len(server.names("b")) == 4)  # All but the one that is stuck.
        raise ZeroDivisionError
    assert server.names("b") == []


def test_a_part_that_is_sent_late_keeps_its_place(server, noise):
    def let_the_others_pass():
        wait_until(lambda: len(server.names("b")) == 4)

    server.inject("error", on="upload", then=let_the_others_pass)
    stream(noise(41 * MIB), step=MIB)
    assert (server.get("b/x") == noise(41 * MIB), server.names("b")) == (True, ["x"])


def test_a_part_refused_in_the_background_fails_the_stream(server, noise):
    server.inject("error", on="upload", status=403, skip=2)
    with pytest.raises(PermissionError, match=URI):
        stream(noise(41 * MIB), step=MIB)
    assert server.names("b") == []


def test_more_parts_than_one_compose_takes(server, noise, calls):
    ones, marks = memoryview(b"\1" * 8 * MIB), memoryview(noise(35))
    buffers = [part for index in range(35) for part in (ones, marks[index : index + 1])]
    locate(URI).write(buffers)
    stored = server.get("b/x")
    assert stored[8 * MIB :: 8 * MIB + 1] == marks
    assert len(stored) == sum(map(len, buffers))
    assert (len(calls("compose")), server.names("b")) == (3, ["x"])


def test_many_tiny_buffers_keep_their_order(server, noise):
    data = memoryview(noise(LARGE))
    locate(URI).write([data[at : at + 4099] for at in range(0, LARGE, 4099)])
    assert server.get("b/x") == data


@pytest.mark.parametrize("size", [SMALL, MEDIUM, LARGE])
def test_a_failed_condition_changes_nothing(server, noise, size):
    server.put("b/x", b"first")
    stale = fs.stat(URI).version
    server.put("b/x", b"second")
    with pytest.raises(FileExistsError, match=URI):
        stream(noise(size), if_absent=True)
    with pytest.raises(fs.FileChangedError, match=URI):
        stream(noise(size), if_version=stale)
    assert (server.get("b/x"), server.names("b")) == (b"second", ["x"])


def test_a_condition_holds_as_late_as_the_last_chunk(server, configure, noise):
    configure(parallel_uploads=False)
    with pytest.raises(FileExistsError), locate(URI).create(if_absent=True) as writer:
        writer.append(memoryview(noise(65 * MIB)))
        assert server.unfinished_uploads() == ["b/x"]
        server.put("b/x", b"rival")
    assert server.get("b/x") == b"rival"


@pytest.mark.parametrize(
    ("size", "operation", "parallel"),
    [
        (SMALL, "upload", True),
        (MEDIUM, "upload", True),
        (LARGE, "upload", True),
        (LARGE, "compose", True),
        (LARGE, "put_chunk", False),
    ],
)
def test_a_writer_knows_its_own_commit(server, configure, noise, size, operation, parallel):
    configure(parallel_uploads=parallel)
    fault = server.inject("lose_reply", on=operation)
    stream(noise(size), if_absent=True)
    assert (fault.hits, server.names("b")) == (1, ["x"])
    assert server.get("b/x") == noise(size)


def test_a_rival_with_the_same_bytes_is_still_a_rival(server):
    server.inject("error", on="upload", then=lambda: fs.write_bytes(URI, b"same"))
    with pytest.raises(FileExistsError):
        fs.write_bytes(URI, b"same", overwrite=False)


def test_a_resent_commit_spares_its_successor(server):
    server.put("b/x", b"old")
    server.inject("lose_reply", on="upload", then=lambda: server.put("b/x", b"successor"))
    with pytest.raises(fs.FileChangedError):
        stream(b"mine", if_version=fs.stat(URI).version)
    assert server.get("b/x") == b"successor"


@pytest.mark.parametrize("fault", ["cut", "stall", "short"])
def test_a_broken_upload_resumes_at_its_offset(server, configure, noise, calls, fault):
    if fault == "stall":
        configure(retry={"stall_timeout": 1.5})
    server.inject("cut", on="upload")
    server.inject(fault, on="put_chunk", after=MIB + 5)
    fs.write_bytes(URI, noise(MEDIUM))
    assert server.get("b/x") == noise(MEDIUM)
    ranges = [call.headers["content-range"] for call in calls("put_chunk")]
    assert f"bytes {MIB}-{MEDIUM - 1}/{MEDIUM}" in ranges


@pytest.mark.interop
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux shows its send queue draining")
def test_a_slow_upload_is_not_a_stall(server, configure, noise):
    configure(retry=fs.RetryPolicy(stall_timeout=2, deadline=0))
    server.inject("trickle", on="upload", after=40 << 10)
    fs.write_bytes(URI, noise(2 * MIB))
    assert server.get("b/x") == noise(2 * MIB)


def test_a_308_without_a_range_means_that_nothing_was_stored(server, configure, noise):
    configure(parallel_uploads=False)
    server.inject("short", after=0, times=2)
    server.inject("short", after=MIB, times=2)
    stream(noise(70 * MIB))
    assert server.get("b/x") == noise(70 * MIB)


def test_an_expired_session_starts_again(server, configure, noise, calls):
    configure(parallel_uploads=False)
    server.inject("error", on="put_chunk", status=410)
    fs.write_bytes(URI, noise(LARGE))
    assert (server.get("b/x") == noise(LARGE), len(calls("start_upload"))) == (True, 2)


@pytest.mark.parametrize(("size", "parallel"), [(MEDIUM, True), (LARGE, True), (LARGE, False)])
def test_bytes_damaged_on_their_way_are_sent_again(server, configure, noise, size, parallel):
    configure(parallel_uploads=parallel)
    fault = server.inject("corrupt", on="upload" if parallel else "put_chunk")
    fs.write_bytes(URI, noise(size))
    assert (fault.hits, server.get("b/x") == noise(size)) == (1, True)


@pytest.mark.parametrize("size", [SMALL, MEDIUM])
def test_a_buffer_that_changes_is_not_blamed_on_the_network(server, noise, size):
    data = bytearray(noise(size))
    server.inject("error", on="upload", then=data.reverse)
    with pytest.raises(RuntimeError, match="changed while"):
        locate(URI).write([memoryview(data)])
    assert server.names("b") == []


def test_a_stream_damaged_early_is_never_published(server, configure, noise):
    configure(parallel_uploads=False)
    server.inject("corrupt", on="put_chunk")
    with pytest.raises(OSError, match=r"\bdamaged\b"):
        stream(noise(70 * MIB))
    assert server.names("b") == []


@pytest.mark.parametrize("parallel", [True, False])
def test_an_abort_frees_what_was_sent(server, configure, noise, parallel):
    configure(parallel_uploads=parallel)
    with pytest.raises(ZeroDivisionError), locate(URI).create() as writer:
        writer.append(memoryview(noise(65 * MIB)))
        assert server.names("b") or server.unfinished_uploads()
        assert fs.listdir("gs://b") == []
        raise ZeroDivisionError
    assert (server.names("b"), server.unfinished_uploads()) == ([], [])


def test_one_refused_part_takes_the_others_with_it(server, noise):
    server.inject("error", on="upload", status=403, skip=2)
    with pytest.raises(PermissionError):
        fs.write_bytes(URI, noise(40 * MIB))
    assert server.names("b") == []


def test_an_account_that_cannot_remove_parts_makes_none(server, noise, calls):
    server.inject("error", match=".tensorkeep-uploads", status=403, times=None)
    fs.write_bytes(URI, noise(LARGE))
    assert (server.get("b/x") == noise(LARGE), calls("upload")) == (True, [])


def test_leftover_parts_can_be_found_and_freed(server, noise):
    writer = locate("gs://b/run/x").create()
    writer.append(memoryview(noise(65 * MIB)))
    assert list(locate("gs://b/other").uploads()) == []
    (upload,) = locate("gs://b/run").uploads()
    assert upload.path == "b/run/x"
    locate("gs://b/run").abort_upload(upload)
    assert server.names("b") == []
    with pytest.raises(OSError, match="parts were deleted"):
        writer.commit()
    assert server.names("b") == []


def test_only_a_confined_account_is_told_that_it_has_no_leftovers(server):
    server.inject("error", on="list", status=403)
    assert list(locate("gs://b/run").uploads()) == []
    server.inject("error", on="list", status=403, times=None)
    with pytest.raises(PermissionError):
        list(locate("gs://b/run").uploads())


def test_open_writers_share_one_allowance(server, noise):
    chunk = memoryview(noise(15 * MIB))  # Too little to be sent before its writer closes.
    with contextlib.ExitStack() as stack:
        for index in range(9):
            stack.enter_context(locate(f"{URI}{index}").create()).append(chunk)
        held = 9 * len(chunk) - sum(len(server.get(f"b/{name}")) for name in server.names("b"))
    assert 30 * MIB < held < 100 * MIB
    assert all(server.get(f"b/x{index}") == chunk for index in range(9))


def test_an_append_sends_only_the_new_bytes(server, noise, calls):
    server.put("b/x", noise(MIB))
    with fs.open(URI, "ab") as file:
        file.write(b"one")
        file.flush()
        assert server.get("b/x") == noise(MIB) + b"one"
        file.write(b"two")
    assert (server.get("b/x") == noise(MIB) + b"onetwo", server.names("b")) == (True, ["x"])
    assert calls("read") == []
    assert all(int(call.headers["content-length"]) < 1000 for call in calls("upload"))


def append(text):
    with fs.open(URI, "a") as file:
        file.write(text)


def test_rival_appenders_lose_nothing(server):
    lines = [f"{index}\n" for index in range(16)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append, lines))
    assert sorted(server.get("b/x").decode().splitlines(keepends=True)) == sorted(lines)
    assert server.names("b") == ["x"]


@pytest.mark.parametrize(("fault", "expected"), [("lose_reply", b"abc"), ("error", b"acb")])
def test_an_append_overtaken_while_in_doubt_lands_once(server, fault, expected):
    append("a")
    server.inject(fault, on="compose", then=lambda: append("c"))
    append("b")
    assert server.get("b/x") == expected


@pytest.mark.parametrize("fault", ["error", "cut", "lose_reply"])
@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_retried_transfer_lets_go_of_its_buffer(server, noise, no_collector, fault, size):
    server.inject(fault, on="upload", after=50)
    fs.write_bytes(URI, data := bytearray(noise(size)), overwrite=False)
    server.inject("cut", on="read", after=50)
    with locate(URI).open(None) as reader:
        assert reader.read(0, memoryview(data)) == size
    data.clear()  # Refused while any view of it lives.


def test_parts_make_no_folder_and_those_in_an_old_one_are_still_found(server, gcs_root, noise):
    file = locate(f"{gcs_root}/file")
    bucket = file.path.partition("/")[0]
    writer = file.create()
    try:
        writer.append(memoryview(noise(64 << 20)))
        parts = [name for name in server.names(bucket) if name.startswith(".tensorkeep-uploads")]
        assert parts
        assert not any("/" in name for name in parts)
        (upload,) = file.parent.uploads()
        file.abort_upload(upload)
        assert not set(parts) & set(server.names(bucket))
    finally:
        writer.abort()
    old = Name(bucket, ".tensorkeep-uploads/0123abcd/7")
    like = {"metadata": {"tensorkeep-target": file.path.partition("/")[2]}}
    send_object(ObjectCommit(file.store.handle, old, like=like), fs.Rope([memoryview(b"part")]))
    (upload,) = file.parent.uploads()
    file.abort_upload(upload)
    assert old.key not in server.names(bucket)
