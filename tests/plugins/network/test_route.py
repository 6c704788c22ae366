import os
from contextlib import closing

import pytest

from benchmarks.meddler import Exchange, meddling, respond
from tests.support.internals import ConnectionPool, Route


@pytest.mark.parametrize(
    ("endpoint", "host"),
    [
        ("http://LocalHost:80", "localhost"),
        ("https://localhost:443/gateway", "localhost"),
        ("https://localhost:80", "localhost:80"),
        ("http://[::1]:9000", "[::1]:9000"),
    ],
)
def test_the_host_header_is_spelled_as_a_signature_covers_it(endpoint, host):
    assert Route(endpoint).address("/")[1]["Host"] == host


@pytest.fixture
def proxy(monkeypatch):
    """Stands for the proxy and for the endpoint, and answers everything itself."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(Exchange, "do_CONNECT", Exchange.do_GET, raising=False)
    with meddling("http://127.0.0.1:1") as proxy:
        yield proxy


def get(endpoint):
    pool = ConnectionPool(Route(endpoint))
    with closing(pool), pool.request("GET", "/x", {}, stall_timeout=30) as reply:
        return reply.read()


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"])
def test_a_proxy_is_used_unless_the_host_is_exempt(proxy, monkeypatch, variable):
    proxy.on("*", "", respond(200, ""))
    monkeypatch.setenv(variable, proxy.endpoint.replace("//", "//me:p%40ss@"))
    get(proxy.endpoint)
    monkeypatch.setenv("NO_PROXY", "example.com, 127.0.0.1")
    get(proxy.endpoint)
    assert [(r.target, r.headers["Proxy-Authorization"]) for r in proxy.requests] == [
        (f"{proxy.endpoint}/x", "Basic bWU6cEBzcw=="),
        ("/x", None),
    ]


@pytest.mark.parametrize("variable", ["https_proxy", "all_proxy"])
@pytest.mark.parametrize(
    "address",
    ["https://me:s3cret@127.0.0.1", "socks5://me:s3cret@127.0.0.1", "http://me:1/s3cret@127.0.0.1"],
)
def test_a_proxy_that_cannot_be_used_is_refused(proxy, monkeypatch, variable, address):
    monkeypatch.setenv(variable, address)
    with pytest.raises(ValueError, match=f"{variable}.*http://host:port") as refusal:
        Route("https://localhost")
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(("scheme", "status"), [("http", 407), ("https", 407), ("https", 403)])
def test_a_proxys_refusal_is_a_denial_in_its_name(proxy, monkeypatch, scheme, status):
    proxy.on("*", "", respond(status, ""))
    monkeypatch.setenv(f"{scheme}_proxy", proxy.endpoint)
    with pytest.raises(PermissionError, match=f"proxy 127.0.0.1:{proxy.server_port} .*{status}"):
        get(f"{scheme}://localhost:{proxy.server_port}")


def test_a_proxys_outage_is_worth_a_retry_and_names_it(proxy, monkeypatch):
    proxy.on("*", "", respond(503, ""))
    monkeypatch.setenv("https_proxy", proxy.endpoint)
    with pytest.raises(ConnectionError, match=f"proxy 127.0.0.1:{proxy.server_port}"):
        get(f"https://localhost:{proxy.server_port}")
