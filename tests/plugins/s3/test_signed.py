"""One signed request serves all the ranges of an object."""

import botocore.auth
import pytest

from benchmarks.meddler import refuse
from tensorkeep.plugins.s3 import signed


@pytest.fixture
def signatures(bucket, monkeypatch):
    """Grows by one for each request that boto signs after "file" is stored."""

    def add_auth(self, request):
        signatures.append(request.method)
        sign(self, request)

    bucket["file"] = b"0123456789"
    signatures, sign = [], botocore.auth.SigV4Auth.add_auth
    monkeypatch.setattr(botocore.auth.SigV4Auth, "add_auth", add_auth)
    return signatures


def read(bucket, offset, key="file"):
    with (bucket / key).open(None) as reader:
        reader.read(offset, memoryview(out := bytearray(2)))
    return out


def test_ranges_share_a_signature(bucket, proxy, signatures):
    assert [read(bucket, offset) for offset in (0, 4, 8)] == [b"01", b"45", b"89"]
    assert (len(signatures), len(proxy.requests)) == (1, 3)


def test_objects_do_not_share_one(bucket, signatures):
    bucket["other"] = b"ab"
    assert [read(bucket, 0), read(bucket, 0, "other")] == [b"01", b"ab"]


def test_an_old_signature_is_not_used(bucket, signatures, monkeypatch):
    monkeypatch.setattr(signed, "REUSE_SECONDS", 0)
    assert [read(bucket, 0), read(bucket, 2)] == [b"01", b"23"]
    assert len(signatures) == 2


def test_a_refused_signature_is_replaced(bucket, proxy, signatures):
    read(bucket, 0)
    proxy.on("GET", "", refuse(403, "RequestTimeTooSkewed"), times=1)
    assert read(bucket, 2) == b"23"
    assert len(signatures) == 2


def test_retries_against_a_busy_store_ask_once_each(bucket, proxy, signatures):
    proxy.on("GET", "", refuse(503, "SlowDown"), times=6)
    assert read(bucket, 0) == b"01"
    assert (len(signatures), len(proxy.requests)) == (6, 7)
