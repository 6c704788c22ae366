"""One signed request serves all the ranges of an object."""

import botocore.auth
import pytest

from benchmarks.meddler import Reply, refuse, relay
from tests.support.internals import signed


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


def test_the_signature_that_is_shared_is_for_the_buckets_own_region(bucket, proxy, signatures):
    def elsewhere(exchange):
        if "/eu-west-1/" in exchange.headers["Authorization"]:
            proxy.requests.pop()  # Only the misdirected ones stay.
            return exchange.answer(Reply(206, found, b"01"))
        body = b"<Error><Code>PermanentRedirect</Code></Error>"
        return exchange.answer(Reply(301, [("x-amz-bucket-region", "eu-west-1")], body))

    found = [("ETag", f'"{"0" * 32}"'), ("Content-Range", "bytes 0-1/10")]
    proxy.on("GET", "", elsewhere)
    assert [read(bucket, 0) for _ in range(3)] == [b"01"] * 3
    assert (len(signatures), len(proxy.requests)) == (2, 1)


def test_a_shared_signature_still_says_who_pays(bucket, proxy, signatures):
    bucket.configure(requester_pays=True)
    assert [read(bucket, 0), read(bucket, 2), len(signatures)] == [b"01", b"23", 1]
    assert [r.headers["x-amz-request-payer"] for r in proxy.requests] == ["requester"] * 2


def test_a_signature_whose_credentials_expired_is_never_sent_again(bucket, proxy, signatures):
    def expire_the_first(exchange):
        is_first = exchange.headers["amz-sdk-invocation-id"] == first
        (refuse(400, "ExpiredToken") if is_first else relay)(exchange)

    read(bucket, 0)
    first = proxy.requests[0].headers["amz-sdk-invocation-id"]
    proxy.on("GET", "", expire_the_first)
    assert [read(bucket, 2), read(bucket, 4), len(proxy.requests)] == [b"23", b"45", 4]
