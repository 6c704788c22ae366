"""The fake server, as Google's own client and gcsfs see it."""

import io
import random
import subprocess
import sys

import gcsfs
import pytest
import requests
from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage

QUANTUM = 256 << 10
DATA = random.Random(0).randbytes(3 * QUANTUM + 5)


def bucket_at(url, name="b"):
    options = {"api_endpoint": url}
    return storage.Client("p", AnonymousCredentials(), client_options=options).bucket(name)


@pytest.fixture
def bucket(gcs_server):
    return bucket_at(gcs_server.url)


@pytest.mark.parametrize("checksum", ["crc32c", "md5"])
@pytest.mark.parametrize("resumable", [False, True])
def test_uploads_come_back_verified(bucket, checksum, resumable):
    blob = bucket.blob("a b/é#1", chunk_size=QUANTUM if resumable else None)
    blob.metadata = {"k": "v"}
    blob.upload_from_file(
        io.BytesIO(DATA), size=None if resumable else len(DATA), checksum=checksum
    )
    stored = bucket.get_blob("a b/é#1")
    assert (stored.size, stored.metadata) == (len(DATA), {"k": "v"})
    assert stored.download_as_bytes() == DATA
    assert stored.download_as_bytes(start=5, end=9) == DATA[5:10]
    assert stored.download_as_bytes(start=-3) == DATA[-3:]
    with pytest.raises(exceptions.RequestRangeNotSatisfiable):
        stored.download_as_bytes(start=len(DATA))


def test_a_wrong_checksum_publishes_nothing(bucket):
    blob = bucket.blob("x")
    blob.crc32c = "AAAAAA=="
    with pytest.raises(exceptions.BadRequest, match="CRC32C"):
        blob.upload_from_string(b"data", checksum=None)
    assert bucket.get_blob("x") is None


def test_generations_guard_writes_reads_and_deletes(bucket):
    first = bucket.blob("x")
    first.upload_from_string(b"1", if_generation_match=0)
    with pytest.raises(exceptions.PreconditionFailed):
        bucket.blob("x").upload_from_string(b"2", if_generation_match=0)
    bucket.blob("x").upload_from_string(b"2", if_generation_match=first.generation)
    with pytest.raises(exceptions.NotFound):
        bucket.blob("x", generation=first.generation).download_as_bytes()
    with pytest.raises(exceptions.PreconditionFailed):
        bucket.blob("x").delete(if_generation_match=first.generation)
    assert bucket.blob("x").download_as_bytes() == b"2"


def test_listings_fold_and_page(gcs_server, bucket):
    for name in ("d/a", "d/b/1", "d/b/2", "d/c", "d/e", "other"):
        gcs_server.put(f"b/{name}", b"")
    gcs_server.inject("empty_page", skip=1)
    pages = bucket.list_blobs(prefix="d/", delimiter="/", page_size=2).pages
    found = [[*(blob.name for blob in page), *page.prefixes] for page in pages]
    assert found == [["d/a", "d/b/"], [], ["d/c", "d/e"]]


def test_compose_rewrite_and_batch(gcs_server, bucket):
    gcs_server.put("b/part", DATA)
    whole = bucket.blob("whole")
    with pytest.raises(exceptions.BadRequest):
        whole.compose([bucket.blob("part")] * 33)
    whole.compose([bucket.blob("part")] * 32, if_generation_match=0)
    copy = bucket.client.bucket("c").blob("copy")
    token, moved, size = copy.rewrite(whole)
    assert moved < size
    assert copy.rewrite(whole, token=token) == (None, size, size)
    assert copy.download_as_bytes() == DATA * 32
    with bucket.client.batch():
        bucket.delete_blobs(["part", "whole"])
    assert gcs_server.names("b") == []


def test_a_session_keeps_to_the_resumable_protocol(gcs_server, bucket):
    session = bucket.blob("x").create_resumable_upload_session()

    def put(extent, data=b""):
        reply = requests.put(session, data, headers={"Content-Range": f"bytes {extent}"})
        return reply.status_code, reply.headers.get("Range")

    assert put("*/*") == (308, None)
    assert put("0-9/*", DATA[:10]) == (400, None)
    assert put(f"{QUANTUM}-{2 * QUANTUM - 1}/*", DATA[:QUANTUM]) == (400, None)
    assert put(f"0-{QUANTUM - 1}/*", DATA[:QUANTUM]) == (308, f"bytes=0-{QUANTUM - 1}")
    assert gcs_server.names("b") == []
    resent = bytes(QUANTUM) + DATA[QUANTUM:]
    assert put(f"0-{len(DATA) - 1}/{len(DATA)}", resent) == put("*/*") == (200, None)
    assert gcs_server.get("b/x") == DATA

    session = bucket.blob("y").create_resumable_upload_session()
    assert requests.delete(session).status_code == 499
    assert put("*/*") == (410, None)


def test_gcsfs_works_against_it(gcs_server):
    client = gcsfs.GCSFileSystem(token="anon", endpoint_url=gcs_server.url)
    client.pipe_file("b/d/small", b"line\r\n")
    with client.open("b/d/large", "wb", block_size=QUANTUM) as file:
        file.write(DATA[: QUANTUM + 9])
        file.write(DATA[QUANTUM + 9 :])
    client.mv("b/d/small", "b/d/moved")
    assert client.ls("b/d") == ["b/d/large", "b/d/moved"]
    assert client.cat_file("b/d/moved") == b"line\r\n"
    with client.open("b/d/large") as file:
        assert file.read() == DATA
    client.rm("b/d", recursive=True)
    assert gcs_server.names("b") == []


def test_a_misspelt_fault_is_refused(gcs_server):
    with pytest.raises(ValueError, match="put_chunk"):
        gcs_server.inject("cut", on="put")


def test_it_runs_as_a_program():
    command = [sys.executable, "-m", "tensorkeep.testing.gcs"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            blob = bucket_at(process.stdout.readline().strip()).blob("x")
            blob.upload_from_string(b"data")
            assert blob.download_as_bytes() == b"data"
        finally:
            process.terminate()
