"""The fake GCS over HTTPS, as the benchmarks run it."""

import ssl
import urllib.request

import trustme

import tensorkeep
from tensorkeep import filesystem as fs
from tests.support.internals import FakeGCS


def test_a_broken_read_resumes_and_an_upload_stays_on_https(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(bundle := str(tmp_path / "ca.pem"))
    monkeypatch.setenv("SSL_CERT_FILE", bundle)
    data = bytes(range(251)) * 4000
    with FakeGCS(tls=context) as server:
        tensorkeep.configure("gs://secure", endpoint=server.url, token="anon")
        fs.write_bytes("gs://secure/file", data)
        cut = server.inject("cut", on="read", after=300_000)
        assert fs.read_bytes("gs://secure/file") == data
        assert cut.hits == 1

        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        start = f"{server.url}/upload/storage/v1/b/secure/o?uploadType=resumable&name=other"
        with direct.open(start, b"{}") as reply:
            assert reply.headers["Location"].startswith(f"{server.url}/")
