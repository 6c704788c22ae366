"""Refuses, and records, any attempt to reach a host other than this one.

The record matters because clients swallow errors from the addresses that they probe.
"""

import ipaddress
import os
import sys

LOG_VARIABLE = "TENSORKEEP_TEST_GUARD_LOG"
# Pointing the conformance suite at a real bucket is the one reason to leave loopback.
REAL_BUCKET_VARIABLE = "TENSORKEEP_TEST_BUCKET"

_HOST_OF_EVENT = {
    "socket.connect": lambda args: args[1][0] if isinstance(args[1], tuple) else None,
    "socket.sendto": lambda args: args[1][0] if isinstance(args[1], tuple) else None,
    "socket.getaddrinfo": lambda args: args[0],
    "socket.gethostbyname": lambda args: args[0],
}


def is_this_machine(host):
    if isinstance(host, bytes):
        host = host.decode()
    if not isinstance(host, str) or host in ("", "localhost", os.uname().nodename):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def _audit(event, args):
    if event in _HOST_OF_EVENT and not is_this_machine(host := _HOST_OF_EVENT[event](args)):
        with open(os.environ[LOG_VARIABLE], "a") as log:
            log.write(f"{event} {host}\n")
        raise PermissionError(f"Tests stay on loopback, but this one reached for {host}")


def install():
    if LOG_VARIABLE in os.environ and not os.environ.get(REAL_BUCKET_VARIABLE):
        sys.addaudithook(_audit)
