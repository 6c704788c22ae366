import http.client
import http.server
import os
import threading
import time

import pytest

from benchmarks.proxy import shaped

BODY = os.urandom(3_000_000)


class Echo(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def endpoint():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.handle_error = lambda *args: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def echo(proxy, body):
    connection = http.client.HTTPConnection(proxy.endpoint.removeprefix("http://"), timeout=60)
    try:
        connection.request("POST", "/", body)
        return connection.getresponse().read()
    finally:
        connection.close()


def test_bytes_pass_unchanged_counted_and_no_faster_than_the_link(endpoint):
    with shaped(endpoint) as proxy:
        start = time.monotonic()
        assert echo(proxy, BODY) == BODY
        assert time.monotonic() - start > 2 * len(BODY) / 50e6
        traffic = proxy.traffic()
    assert 0 < traffic.uploaded - len(BODY) < 500
    assert 0 < traffic.downloaded - len(BODY) < 500
    assert (traffic.replies, traffic.connections, traffic.cuts) == (1, 1, 0)


def test_a_cut_breaks_one_connection_at_the_exact_byte(endpoint):
    with shaped(endpoint, cut_every=4_000_000) as proxy:
        with pytest.raises((ConnectionError, http.client.IncompleteRead)):
            echo(proxy, BODY)
        traffic = proxy.traffic()
        assert (traffic.uploaded + traffic.downloaded, traffic.cuts) == (4_000_000, 1)
        assert echo(proxy, b"again") == b"again"


def test_only_loopback_is_proxied():
    with pytest.raises(ValueError, match="must look like"), shaped("localhost"):
        pass
