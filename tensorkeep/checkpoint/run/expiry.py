"""Telling that a pin's holder has died, without comparing one host's clock with another's.

Each writer notes in a pin when it first met it, by its own host's steady clock, and a renewal wipes
the notes. So a writer that finds an old note of its host's knows that the holder has been silent.
"""

import contextlib
import functools
import socket
import time
from pathlib import Path

from msgspec.structs import replace

from ..format.pieces import digest
from .index import Index

PIN_SECONDS = 300.0
"""How long a pin lasts without being renewed."""
_MOST_SKEW_SECONDS = 24 * 3600.0


def note_pins(index: Index) -> None:
    for holder, pin in index.pins.items():
        clock, now = _clock(), time.monotonic_ns()
        if now < pin.seen.get(clock, now + 1):  # A note from the future is from before a reboot.
            index.pins[holder] = replace(pin, seen=pin.seen | {clock: now})


def expired(index: Index) -> list[str]:
    """The holders of the pins that this host has seen go unrenewed for too long."""
    now = time.monotonic_ns()
    ages = {holder: now - pin.seen.get(_clock(), now) for holder, pin in index.pins.items()}
    return [holder for holder, age in ages.items() if age > PIN_SECONDS * 1e9]


def outdated(index: Index, seconds: float = _MOST_SKEW_SECONDS) -> list[str]:
    """The holders of the pins that are too old by their dates: by default, whatever the skew.

    A command may run on a fresh host each time, and then never finds a note of its own.
    """
    oldest_ns = time.time_ns() - int(seconds * 1e9)
    return [holder for holder, pin in index.pins.items() if pin.time_ns < oldest_ns]


@functools.cache
def _clock() -> str:
    """A name for this host's steady clock. A container's host name can move between machines."""
    boot = b""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return digest(ascii(socket.gethostname()).encode() + boot).hex()
