import gzip
import json
import urllib.request

import pytest

from tensorkeep import filesystem as fs
from tests.support.internals import locate
from tests.support.internals import store_Caching as Caching

MIB = 1 << 20
URI = "gs://b/x"


@pytest.mark.parametrize(("offset", "size"), [(0, 10), (3, 4), (8, 9), (10, 1), (99, 1)])
def test_a_read_is_short_only_at_the_end(server, read_range, offset, size):
    server.put("b/x", b"0123456789")
    assert read_range(URI, offset, size) == b"0123456789"[offset : offset + size]


def test_one_request_fills_many_buffers(server, calls):
    server.put("b/x", b"0123456789")
    buffers = [bytearray(size) for size in (2, 0, 3, 9)]
    with locate(URI).open(None, Caching.REFRESH) as reader:
        assert reader.read_many(1, list(map(memoryview, buffers))) == 9
    assert buffers == [b"12", b"", b"345", b"6789\0\0\0\0\0"]
    assert len(calls("read")) == 1


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_broken_download_resumes_at_its_offset(
    server, impatient, read_range, noise, calls, fault
):
    server.put("b/x", noise(MIB))
    server.inject(fault, on="read", after=300_001, times=2)
    assert read_range(URI, 5, MIB) == noise(MIB)[5:]
    starts = {int(call.headers["range"][6:].split("-")[0]) for call in calls("read")}
    # On a busy machine, a stalled reply may time out before its first byte.
    assert starts >= ({5, 300_006, 600_007} if fault == "cut" else {5, 300_006})


def test_progress_outlasts_the_deadline(server, configure, read_range, noise):
    configure(retry=fs.RetryPolicy(initial_delay=0.04, deadline=0.05))
    server.put("b/x", noise(10_000))
    server.inject("cut", on="read", after=1000, times=9)
    assert read_range(URI, 0, 10_000) == noise(10_000)


def test_a_trickle_is_not_a_stall(server, configure, read_range, noise, calls):
    configure(retry=fs.RetryPolicy(stall_timeout=1))
    server.put("b/x", noise(2600))
    server.inject("trickle", on="read", after=100)
    assert read_range(URI, 0, 2600) == noise(2600)
    assert len(calls("read")) == 1


def test_a_pinned_read_never_mixes_generations(server, read_range):
    server.put("b/x", b"a" * 100)
    version = fs.stat(URI).version
    server.inject("cut", on="read", after=50, then=lambda: server.put("b/x", b"b" * 100))
    with pytest.raises(fs.FileChangedError):
        read_range(URI, 0, 100, version)


def test_an_unpinned_read_starts_again_on_the_new_generation(server, read_range):
    server.put("b/x", b"a" * 100)
    server.inject("cut", on="read", after=50, then=lambda: server.put("b/x", b"b" * 100))
    assert read_range(URI, 0, 100) == b"b" * 100


def test_a_whole_object_damaged_on_its_way_is_fetched_again(server, read_range, noise):
    server.put("b/x", noise(1000))
    fault = server.inject("corrupt", on="read")
    assert read_range(URI, 0, 1000) == noise(1000)
    assert fault.hits == 1


def test_an_object_stored_as_gzip_reads_as_stored(server, read_range):
    packed = gzip.compress(b"text " * 1000)
    server.put("b/raw", packed)
    order = {"sourceObjects": [{"name": "raw"}], "destination": {"contentEncoding": "gzip"}}
    url = f"{server.url}/storage/v1/b/b/o/x/compose"
    urllib.request.urlopen(url, json.dumps(order).encode()).close()
    assert read_range(URI, 4, 10) == packed[4:14]
    assert fs.read_bytes(URI) == packed
