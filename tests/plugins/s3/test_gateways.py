"""A good status from something between us and S3 is an outage, whatever the request."""

from dataclasses import replace

import numpy as np
import pytest

import tensorkeep
from benchmarks.meddler import Reply
from tensorkeep import filesystem as fs
from tests.plugins.gateway import HTML, PAGE, STAND_INS, answer_with
from tests.support.internals import content, locate, same

from .test_network import retry_with

TWO_PARTS = content((5 << 20) + 1)


@pytest.fixture(autouse=True)
def no_uploads_left(bucket):
    """MinIO would list them in every bucket."""
    yield
    for upload in bucket.uploads():
        bucket.boto.abort_multipart_upload(
            Bucket=bucket.name, Key=upload["Key"], UploadId=upload["UploadId"]
        )


def stat(bucket):
    assert (bucket / "run/a").stat().size == 4


def read(bucket):
    with (bucket / "run/a").open(None) as reader:
        count = reader.read(0, memoryview(out := bytearray(100)))
    assert out[:count] == b"data"


def write(bucket):
    bucket.write("run/a", b"new")
    assert bucket["run/a"] == b"new"


def write_parts(bucket):
    bucket.stream("run/a", TWO_PARTS)
    assert same(bucket["run/a"], TWO_PARTS)


def copy(bucket, overwrite=True):
    bucket.boto.delete_object(Bucket=bucket.name, Key="copy")
    fs.copy(f"{bucket.uri}/run/a", f"{bucket.uri}/copy", overwrite=overwrite)
    assert bucket["copy"] == b"data"


def copy_parts(bucket):
    copy(bucket, overwrite=False)


def list_files(bucket):
    assert fs.listdir(f"{bucket.uri}/run") == ["a"]


def list_buckets(bucket):
    store = (bucket / "run").store
    assert bucket.name in dict(store.plugin.list(store.handle, "", recursive=False))


def delete(bucket):
    (bucket / "run/a").delete()
    assert bucket.objects() == []


def delete_one(bucket, names="a"):
    (bucket / "run").delete_files(names)
    assert bucket.objects() == []


def delete_many(bucket):
    delete_one(bucket, "ab")


def list_uploads(bucket):
    begun = bucket.boto.create_multipart_upload(Bucket=bucket.name, Key="run/b")["UploadId"]
    assert len(list(locate(bucket.uri).uploads())) == len(bucket.uploads()) > 0
    return fs.Upload(f"{bucket.name}/run/b", begun)


def abort(bucket):
    upload = list_uploads(bucket)
    before = len(bucket.uploads())
    (bucket / "run").abort_upload(upload)
    assert len(bucket.uploads()) == before - 1


REQUESTS = {
    "HeadObject": ("HEAD", "", stat),
    "GetObject": ("GET", "", read),
    "PutObject": ("PUT", "", write),
    "CopyObject": ("PUT", "", copy),
    "CreateMultipartUpload": ("POST", "?uploads", copy_parts),
    "UploadPart": ("PUT", "partNumber=2", write_parts),
    "UploadPartCopy": ("PUT", "partNumber", copy_parts),
    "CompleteMultipartUpload": ("POST", "uploadId", copy_parts),
    "AbortMultipartUpload": ("DELETE", "", abort),
    "ListMultipartUploads": ("GET", "?uploads", list_uploads),
    "ListObjectsV2": ("GET", "list-type", list_files),
    "ListBuckets": ("GET", "", list_buckets),
    "DeleteObject": ("DELETE", "", delete),
    "DeleteObject in bulk": ("DELETE", "", delete_one),
    "DeleteObjects": ("POST", "?delete", delete_many),
}


@pytest.mark.parametrize(("method", "text", "operation"), REQUESTS.values(), ids=REQUESTS)
def test_a_stand_in_is_retried_and_then_an_outage(bucket, proxy, method, text, operation):
    bucket["run/a"] = b"data"
    for reply in STAND_INS.values():
        proxy.on(method, text, answer_with(reply), times=1)
    operation(bucket)
    assert proxy.meddled == len(STAND_INS)

    bucket["run/a"] = b"data"
    retry_with(bucket, deadline=0)
    proxy.on(method, text, answer_with(STAND_INS["page"]))
    with pytest.raises(TimeoutError, match="proxy"):
        operation(bucket)
    assert bucket["run/a"] == b"data"


@pytest.mark.parametrize("stand_in", ["empty", "static page"])
def test_a_checkpoint_outlasts_a_gateway_that_swallows_its_successor(bucket, proxy, stand_in):
    uri = f"{bucket.uri}/run"
    retry_with(bucket, deadline=0)
    tensorkeep.save(uri, {"w": np.ones(3)})
    proxy.on("PUT", "manifest", answer_with(STAND_INS[stand_in]))
    with pytest.raises(TimeoutError):
        tensorkeep.save(uri, {"w": np.zeros(3)})
    proxy.on("*", "", answer_with(STAND_INS[stand_in]))
    with pytest.raises(TimeoutError):
        tensorkeep.load(uri)
    proxy.reset()
    assert tensorkeep.load(uri)["w"].tolist() == [1, 1, 1]


def test_a_page_that_is_itself_kept_in_s3_is_no_commit(bucket, proxy):
    page = Reply(200, [HTML, ("ETag", f'"{"0" * 32}"'), ("x-amz-request-id", "1")], PAGE)
    proxy.on("PUT", "", answer_with(page), times=1)
    write(bucket)


def test_the_end_of_a_page_is_not_the_end_of_the_object(bucket, proxy):
    bucket["run/a"] = b"data"
    proxy.on("GET", "", answer_with(Reply(416, [HTML], PAGE)), times=1)
    read(bucket)


@pytest.mark.parametrize("dropped", [(), ("x-amz",)], ids=["as sent", "no x-amz, as from R2"])
def test_a_stored_web_page_is_an_object_like_any_other(bucket, proxy, dropped):
    def relay(exchange):
        reply = exchange.forward()
        headers = [pair for pair in reply.headers if not pair[0].lower().startswith(dropped)]
        exchange.answer(replace(reply, headers=headers))

    bucket.configure(object_parameters={"ContentType": "text/html"})
    proxy.on("*", "index", relay)
    bucket.write("index.html", PAGE)
    assert bucket.read("index.html") == PAGE
    fs.remove(f"{bucket.uri}/index.html")
    assert bucket.objects() == []


@pytest.mark.parametrize("operation", [delete, abort])
def test_a_store_may_confirm_a_deletion_with_a_bare_200(bucket, proxy, operation):
    def bare_200(exchange):
        exchange.forward()
        exchange.answer(STAND_INS["empty"])

    bucket["run/a"] = b"data"
    proxy.on("DELETE", "", bare_200)
    operation(bucket)
    assert proxy.meddled == 1


@pytest.mark.parametrize("root", ["CompleteMultipartUploadResult", "CompleteMultipartUploadOutput"])
def test_a_store_may_misname_its_answer_or_leave_the_etag_empty(bucket, proxy, root):
    def complete(exchange):
        exchange.forward()
        exchange.answer(
            Reply(200, [], f'<?xml version="1.0"?>\n <{root}><ETag/></{root}>'.encode())
        )

    bucket["run/a"] = b"data"
    proxy.on("POST", "uploadId", complete)
    copy_parts(bucket)
    assert proxy.meddled == 1
