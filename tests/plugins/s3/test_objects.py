"""What is particular to S3: its options, its look-alikes, and work done on the server."""

import base64
import hashlib
import io
import sys
import threading
import tracemalloc
import zlib
from dataclasses import replace

import pytest

import tensorkeep
from benchmarks.meddler import respond
from tensorkeep import filesystem as fs
from tests.support.internals import (
    MAX_PART,
    MAX_PARTS,
    MIN_PART,
    at_once,
    content,
    locate,
    s3,
    same,
)

LARGE = content(11 << 20)


def uploaded(proxy):
    return [int(r.headers["Content-Length"]) for r in proxy.requests if r.method == "PUT"]


def test_the_endpoint_comes_from_the_usual_variable(bucket, endpoint, proxy, monkeypatch):
    bucket["file"] = b"data"
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    bucket.configure(endpoint=None)
    assert bucket.read("file") == b"data"
    assert proxy.requests == []


@pytest.mark.parametrize(
    "option",
    [
        {"part_size": 1000},
        {"part_size": "lots"},
        {"connections": 0},
        {"endpoint": "localhost:9000"},
        {"checksum": "sha1"},
        {"addressing": "dns"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(bucket, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        bucket.configure(**option)
        bucket.read("file")


def test_without_boto3_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(tensorkeep.PluginError, match=r"pip install boto3"):
        s3.table()


def test_a_bucket_is_a_directory_unless_it_is_missing(bucket, proxy):
    assert locate(bucket.uri).stat().is_directory
    tensorkeep.configure(f"{bucket.uri}-not", endpoint=proxy.endpoint)
    with pytest.raises(FileNotFoundError, match="bucket does not exist"):
        locate(f"{bucket.uri}-not/file").write([])


def test_an_overlong_key_is_refused_without_a_request(bucket, proxy):
    with pytest.raises(OSError, match="1024"):
        bucket.write("k" * 1025, b"")
    assert proxy.requests == []


@pytest.mark.parametrize("size", [1, MIN_PART + 1, 13 << 20, 100 << 30, MAX_PART * MAX_PARTS])
def test_part_sizes_stay_within_the_limits_of_s3(bucket, size):
    part = (bucket / "file").store.handle.part_limits.even_size(size, 8 << 20)
    assert MIN_PART <= part <= MAX_PART
    assert part * MAX_PARTS >= size


def test_each_body_carries_its_checksum_under_the_signature(bucket, proxy):
    bucket.write("crc", b"data")
    bucket.configure(checksum="md5")
    bucket.write("md5", b"data")
    crc, md5 = (request.headers for request in proxy.requests)
    assert base64.b64decode(crc["x-amz-checksum-crc32"]) == zlib.crc32(b"data").to_bytes(4)
    assert base64.b64decode(md5["Content-MD5"]) == hashlib.md5(b"data").digest()
    for headers, name in ((crc, "x-amz-checksum-crc32"), (md5, "content-md5")):
        assert headers["x-amz-content-sha256"] == "UNSIGNED-PAYLOAD"
        assert name in headers["Authorization"]


@pytest.mark.interop
@pytest.mark.parametrize("endpoint", ["minio"], indirect=True)
def test_a_part_that_is_damaged_on_the_way_is_sent_again(bucket, proxy):
    def damage(exchange):
        body = bytearray(exchange.receive())
        body[1000] ^= 1
        exchange.answer(exchange.forward(bytes(body)))

    proxy.on("PUT", "", damage, times=1)
    bucket.write("file", LARGE)
    assert same(bucket["file"], LARGE)


def test_parts_are_in_flight_together(bucket, proxy):
    both = threading.Barrier(2, timeout=30)
    proxy.on("PUT", "partNumber", lambda x: (both.wait(), x.answer(x.forward())), times=2)
    bucket.stream("file", LARGE)
    assert not both.broken
    assert same(bucket["file"], LARGE)


def test_transfers_copy_nothing_into_python_objects(bucket, endpoint):
    bucket.configure(endpoint=endpoint)
    bucket.write("file", LARGE)  # boto loads its model on first use.
    out = memoryview(bytearray(len(LARGE)))
    tracemalloc.start()
    try:
        bucket.write("file", LARGE)
        (bucket / "file").open(None).read_parallel(0, out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert same(out, LARGE)
    assert peak < 1 << 20


@pytest.mark.parametrize("equal_parts", [False, True])
def test_a_large_batch_is_sent_in_place_behind_what_was_staged(bucket, proxy, equal_parts):
    bucket.configure(max_buffered=0, equal_parts=equal_parts)
    data = memoryview(LARGE)
    with (bucket / "file").create() as writer:
        writer.append(data[:100])
        writer.append_many([data[100 : 3 << 20], data[3 << 20 : -100]])
        sent = uploaded(proxy)
        writer.append(data[-100:])
    assert sent == [5 << 20 if equal_parts else (len(LARGE) - 100) // 2] * 2
    assert same(bucket["file"], LARGE)


def test_streams_that_exceed_the_budget_together_do_not_deadlock(bucket):
    bucket.configure(max_buffered=5 << 20)
    at_once(lambda name: bucket.stream(name, LARGE), ["a", "b"])
    with (bucket / "c").create() as one, (bucket / "d").create() as other:
        for writer in (one, other):
            writer.append(memoryview(LARGE)[: 1 << 20])
    assert same(bucket["b"], LARGE)
    assert same(bucket["d"], LARGE[: 1 << 20])


@pytest.mark.parametrize("overwrite", [True, False])
def test_a_copy_stays_on_the_server_and_keeps_its_headers(bucket, proxy, overwrite):
    bucket.boto.put_object(Bucket=bucket.name, Key="source", Body=LARGE, ContentType="x/y")
    (bucket / "source").run("copy", (bucket / "target").path, overwrite=overwrite)
    assert same(bucket["target"], LARGE)
    assert bucket.boto.head_object(Bucket=bucket.name, Key="target")["ContentType"] == "x/y"
    assert sum(uploaded(proxy)) == 0
    assert "GET" not in {request.method for request in proxy.requests}


def test_appending_to_a_large_object_moves_only_its_tail(bucket, proxy):
    bucket["log"] = LARGE
    with (bucket / "log").open_for_append() as log:
        log.append(memoryview(b"more"))
    assert same(bucket["log"], LARGE + b"more")
    assert sum(uploaded(proxy)) == (1 << 20) + 4


def test_rival_appenders_lose_nothing(bucket):
    def append(line):
        with (bucket / "log").open_for_append() as log:
            log.append(memoryview(line))

    at_once(append, [b"a\n", b"b\n", b"c\n"])
    assert sorted(bucket["log"].split()) == [b"a", b"b", b"c"]


def failing_key(key, code):
    error = f"<Error><Key>{key}</Key><Code>{code}</Code></Error>"
    return respond(200, f"<DeleteResult>{error}</DeleteResult>")


def test_a_bulk_delete_reports_the_key_that_stayed(bucket, proxy):
    proxy.on("POST", "?delete", failing_key("run/b", "AccessDenied"))
    with pytest.raises(PermissionError, match="run/b"):
        (bucket / "run").delete_files(["a", "b"])


def test_a_bulk_delete_repeats_only_the_keys_that_failed(bucket, proxy):
    bucket["run/a"] = bucket["run/b"] = b""
    proxy.on("POST", "?delete", failing_key("run/b", "InternalError"), times=1)
    (bucket / "run").delete_files(["a", "b"])
    assert bucket.objects() == ["run/a"]  # Which the first reply claimed to have deleted.


@pytest.mark.parametrize(("bulk", "count", "requests"), [(True, 1001, 2), (False, 3, 3)])
def test_deletes_go_in_batches_unless_switched_off(bucket, proxy, bulk, count, requests):
    bucket.configure(bulk_delete=bulk)
    (bucket / "run").delete_files(map(str, range(count)))
    assert len(proxy.requests) == requests


def test_without_conditional_writes_no_promise_is_made(bucket, proxy):
    bucket.configure(conditional_writes=False)
    with pytest.raises(io.UnsupportedOperation):
        bucket.write("file", b"", if_absent=True)
    with pytest.raises(io.UnsupportedOperation):
        (bucket / "file").open_for_append()
    assert proxy.requests == []


def test_without_conditional_reads_a_version_is_still_pinned(bucket, proxy):
    bucket.configure(conditional_reads=False)
    bucket["file"] = b"old"
    with (bucket / "file").open((bucket / "file").stat()) as reader:
        bucket["file"] = b"new"
        with pytest.raises(tensorkeep.FileChangedError):
            reader.read(0, memoryview(bytearray(3)))
    assert not any("If-Match" in request.headers for request in proxy.requests)


def test_a_store_that_ignores_ranges_gives_no_wrong_bytes(bucket, proxy):
    def whole_object(exchange):
        reply = exchange.forward()
        headers = [pair for pair in reply.headers if pair[0].lower() != "content-range"]
        exchange.answer(replace(reply, status=200, headers=headers, body=b"0123456789"))

    bucket["file"] = b"0123456789"
    proxy.on("GET", "", whole_object)
    out = memoryview(bytearray(2))
    assert (bucket / "file").open(None).read(5, out) == 2
    assert out == b"56"


def test_a_gzip_encoded_object_is_read_as_it_is_stored(bucket):
    stored = zlib.compress(b"text" * 100, wbits=31)
    bucket.boto.put_object(Bucket=bucket.name, Key="file", Body=stored, ContentEncoding="gzip")
    assert bucket.read("file") == stored


def test_object_parameters_reach_every_kind_of_write(bucket):
    bucket.configure(object_parameters={"CacheControl": "no-store", "Metadata": {"team": "a"}})
    bucket["plain"] = b"data"
    bucket.write("put", b"data")
    bucket.write("parts", LARGE)
    (bucket / "plain").run("copy", (bucket / "copy").path, overwrite=True)
    for key in ("put", "parts", "copy"):
        headers = bucket.boto.head_object(Bucket=bucket.name, Key=key)
        assert headers["CacheControl"] == "no-store"
        assert "a" in headers["Metadata"].values()


def test_reads_reuse_their_connection(bucket, proxy):
    ports = set()
    proxy.on("*", "", lambda x: (ports.add(x.client_address[1]), x.answer(x.forward())))
    bucket["file"] = b"data"
    for _ in range(3):
        assert bucket.read("file") == b"data"
    assert len(ports) == 1


def test_rmtree_of_an_empty_bucket_does_nothing(bucket):
    fs.rmtree(bucket.uri)
    assert fs.isdir(bucket.uri)
