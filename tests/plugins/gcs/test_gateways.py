"""A good status from something between us and GCS is an outage, whatever the request."""

from urllib.request import Request, urlopen

import numpy as np
import pytest

import tensorkeep
from benchmarks.meddler import meddling
from tensorkeep import filesystem as fs
from tests.plugins.gateway import PAGE, STAND_INS, answer_with
from tests.support.internals import locate

URI = "gs://b/run/a"
LARGE = bytes(17 << 20)


@pytest.fixture
def proxy(server, configure):
    with meddling(server.url) as proxy:
        configure(endpoint=proxy.endpoint, parallel_uploads=False, cache={"block_size": 0})
        yield proxy


def store_page(endpoint):
    url = f"{endpoint}/upload/storage/v1/b/b/o?uploadType=media&name=index.html"
    urlopen(Request(url, PAGE, {"Content-Type": "text/html"})).close()


def stat(server):
    assert fs.stat(URI).size == 4


def stat_bucket(server):
    assert fs.isdir("gs://b")


def read(server):
    assert fs.read_bytes(URI) == b"data"


def write(server, data=b"new"):
    fs.write_bytes(URI, data)
    assert server.get("b/run/a") == data


def write_in_a_session(server):
    write(server, LARGE)


def append(server):
    with fs.open(URI, "ab") as file:
        file.write(b"!")
    assert server.get("b/run/a") == b"data!"


def rename(server):
    fs.rename(URI, "gs://b/moved", overwrite=True)
    assert (server.names("b"), server.get("b/moved")) == (["moved"], b"data")


def list_files(server):
    assert fs.listdir("gs://b/run") == ["a"]


def delete(server):
    fs.remove(URI)
    assert server.names("b") == []


def delete_many(server):
    locate("gs://b/run").delete_files("ab")
    assert server.names("b") == []


REQUESTS = {
    "stat": ("GET", "", stat),
    "stat of a bucket": ("GET", "", stat_bucket),
    "read": ("GET", "alt=media", read),
    "list": ("GET", "/o?", list_files),
    "upload": ("POST", "uploadType=multipart", write),
    "start_upload": ("POST", "uploadType=resumable", write_in_a_session),
    "put_chunk": ("PUT", "", write_in_a_session),
    "compose": ("POST", "/compose", append),
    "rewrite": ("POST", "/rewriteTo", rename),
    "delete": ("DELETE", "", delete),
    "delete of a generation": ("DELETE", "", rename),
    "batch": ("*", "", delete_many),  # And the single deletions that follow a failed one.
}


@pytest.mark.parametrize(("method", "text", "operation"), REQUESTS.values(), ids=REQUESTS)
def test_a_stand_in_is_retried_and_then_an_outage(
    server, proxy, configure, method, text, operation
):
    server.put("b/run/a", b"data")
    for reply in STAND_INS.values():
        proxy.on(method, text, answer_with(reply), times=1)
    operation(server)
    assert proxy.meddled == len(STAND_INS)

    server.put("b/run/a", b"data")
    configure(retry=fs.RetryPolicy(deadline=0))
    proxy.on(method, text, answer_with(STAND_INS["page"]))
    with pytest.raises(TimeoutError, match="proxy"):
        operation(server)
    assert server.get("b/run/a") == b"data"


@pytest.mark.parametrize("reply", STAND_INS.values(), ids=STAND_INS)
def test_a_stand_in_cancels_no_session(server, proxy, reply):
    server.inject("error", on="put_chunk", status=403)
    proxy.on("DELETE", "upload_id", answer_with(reply), times=1)
    with pytest.raises(PermissionError):
        write_in_a_session(server)
    assert (proxy.meddled, server.unfinished_uploads()) == (1, [])


@pytest.mark.parametrize("status", [200, 416])
def test_a_page_in_place_of_a_shard_is_no_damage(server, configure, status):
    with tensorkeep.CheckpointManager("gs://b/run") as manager:
        for step in (1, 2):
            manager.save(step, {"w": np.full(1000, step)})
    shard = [name for name in server.names("b") if name.endswith("tensors")][-1]
    configure(retry=fs.RetryPolicy(deadline=0))
    server.inject("html", on="read", match=shard, status=status, times=None)
    with tensorkeep.CheckpointManager("gs://b/run") as manager:
        with pytest.raises(TimeoutError):
            manager.restore()
        server.reset()
        assert manager.restore().step == 2


def test_a_page_may_rightly_report_the_end(server, read_range):
    server.put("b/run/a", b"data")
    fault = server.inject("html", on="read", status=416)
    assert (read_range(URI, 4, 10), fault.hits) == (b"", 1)


def test_a_stored_web_page_is_an_object_like_any_other(server):
    store_page(server.url)
    assert fs.read_bytes("gs://b/index.html") == PAGE
