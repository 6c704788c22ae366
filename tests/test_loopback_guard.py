"""The guard is shown audit events only: nothing here opens a socket or looks up a name."""

import os
import subprocess
import sys

import pytest

from tests.support.isolation import GUARD_LOG, loopback_guard

pytestmark = pytest.mark.skipif(
    bool(os.environ.get(loopback_guard.REAL_BUCKET_VARIABLE)), reason="the guard is off"
)


def recorded():
    text = GUARD_LOG.read_text()
    GUARD_LOG.unlink()
    return text


@pytest.mark.parametrize(
    ("event", "args"),
    [
        ("socket.connect", (None, ("192.0.2.1", 80))),
        ("socket.sendto", (None, ("2001:db8::1", 53, 0, 0))),
        ("socket.getaddrinfo", ("host.invalid", 443)),
        ("socket.gethostbyname", (b"host.invalid",)),
    ],
)
def test_another_host_is_refused_and_recorded(event, args):
    with pytest.raises(PermissionError, match="stay on loopback"):
        sys.audit(event, *args)
    assert recorded().startswith(event)


@pytest.mark.parametrize("address", [("127.0.0.1", 80), ("::1", 80), ("localhost", 80), "a.sock"])
def test_this_machine_is_allowed(address):
    sys.audit("socket.connect", None, address)
    assert not GUARD_LOG.exists()


def test_child_processes_are_guarded_too():
    program = "import sys; sys.audit('socket.getaddrinfo', 'host.invalid', 443)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode
    assert recorded() == "socket.getaddrinfo host.invalid\n"
