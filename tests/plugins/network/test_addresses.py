"""A host name with several addresses, all of them on loopback."""

import contextlib
import random
import socket
import ssl
import sys
import threading

import pytest
import trustme

from tests.support.internals import sockets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has all of 127.0.0.x")

HOSTS = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]


@pytest.fixture
def listeners(monkeypatch):
    """One for each address of store.test, whose resolver shuffles its answers."""

    def resolve(name, port, **options):
        assert name == "store.test"
        found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", address) for address in addresses]
        return random.sample(found, len(found))

    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((host, 0))) for host in HOSTS]
        addresses = [listener.getsockname() for listener in listeners]
        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        yield listeners


def reached(count, ca_bundle=None):
    connector = sockets.Connector(("store.test", 443), tls=bool(ca_bundle), ca_bundle=ca_bundle)
    hosts = []
    for _ in range(count):
        connection = connector.connect(30)
        hosts.append(connection._socket.getpeername()[0])
        connection.disconnect()
    return sorted(hosts)


def test_connections_are_spread_evenly(listeners):
    assert reached(30) == sorted(10 * HOSTS)


def test_each_address_must_have_the_certificate_of_the_name(listeners, tmp_path):
    def shake_hands(listener):
        with contextlib.suppress(OSError):
            context.wrap_socket(listener.accept()[0], server_side=True).close()

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("store.test").configure_cert(context)
    authority.cert_pem.write_to_path(bundle := str(tmp_path / "ca.pem"))
    for listener in listeners:
        threading.Thread(target=shake_hands, args=(listener,), daemon=True).start()
    assert reached(3, bundle) == HOSTS


@pytest.mark.parametrize("is_silent", [False, True])
def test_an_address_that_fails_is_tried_once(listeners, monkeypatch, is_silent):
    def noted(family, address, *timeouts):
        tried.append(address[0])
        return connect_to(family, address, *timeouts)

    tried, connect_to = [], sockets._connect_to
    monkeypatch.setattr(sockets, "_connect_to", noted)
    monkeypatch.setattr(sockets, "_BRIEF_CONNECT_SECONDS", 0.3)
    with socket.socket() as filler:
        if is_silent:  # A listener whose queue is full ignores new connections.
            listeners[0].listen(0)
            filler.connect(listeners[0].getsockname())
        else:
            listeners[0].shutdown(socket.SHUT_RDWR)
        assert set(reached(12)) == set(HOSTS[1:])
    assert tried.count(HOSTS[0]) == 1


def test_a_network_that_is_slow_to_connect_gets_the_full_timeout(listeners, monkeypatch):
    def slow(family, address, patience, timeout):
        if patience < timeout:
            raise TimeoutError
        return connect_to(family, address, patience, timeout)

    connect_to = sockets._connect_to
    monkeypatch.setattr(sockets, "_connect_to", slow)
    assert reached(1)[0] in HOSTS


def test_a_host_whose_addresses_all_refuse_says_so(listeners):
    for listener in listeners:
        listener.shutdown(socket.SHUT_RDWR)
    with pytest.raises(ConnectionRefusedError):
        reached(1)
