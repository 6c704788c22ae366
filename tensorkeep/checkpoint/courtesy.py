"""How a background save keeps out of the way of the program that goes on beside it."""

from contextvars import ContextVar

from xxhash import xxh3_128

from ..filesystem import Capabilities

in_background = ContextVar("tensorkeep_in_background", default=False)
"""True in a save that runs beside the program."""

_HASHED_UNDER_THE_GIL = 64 << 10  # xxhash lets go of it for anything longer.


def workers_for(limits: Capabilities) -> int:
    """A local store has a thread for each core, and the program should keep one core."""
    spares_a_core = limits.local and in_background.get()
    return max(limits.concurrency - spares_a_core, 1)


def unbroken_digest(data: memoryview) -> bytes:
    """The usual digest, without giving up the GIL.

    Hashing a chunk takes microseconds. Getting the GIL back from a busy thread takes
    milliseconds, and interrupts that thread.
    """
    state = xxh3_128()
    for at in range(0, len(data), _HASHED_UNDER_THE_GIL):
        state.update(data[at : at + _HASHED_UNDER_THE_GIL])
    return state.digest()
