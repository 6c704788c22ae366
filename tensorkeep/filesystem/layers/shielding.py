"""The layer that keeps signal handlers from interrupting a plugin while it holds a lock."""

from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

from ...process.threads import is_main_thread, shielded
from ..ops import LISTING_SLOTS, READER_SLOTS, FilesystemOps
from .intercept import Op, intercept

# On a local store these take no lock that others need, and are quicker than a switch of threads.
_QUICK_IF_LOCAL = {
    *("stat", "new_random_access_file", "new_read_only_memory_region"),
    *("new_writable_file", "append", "append_many", "abort"),
    *READER_SLOTS,
    *LISTING_SLOTS,
}
_MAX_ENTRIES_AT_ONCE = 1024


def shielding(ops: FilesystemOps) -> FilesystemOps:
    """`ops`, which the main thread hands to another thread and waits for."""

    def wrap(slot: str, op: Op) -> Op:
        if ops.capabilities.local and slot in _QUICK_IF_LOCAL:
            return op
        return partial(_list, op) if slot in LISTING_SLOTS else shielded(op)

    return intercept(ops, wrap)


def _list(op: Op, *args: Any, **options: Any) -> Iterator[Any]:
    """Take entries in batches, which grow, so that a caller who wants few causes few requests."""
    entries, given = iter(op(*args, **options)), 0
    try:
        while True:
            count = min(given // 2 + 1, _MAX_ENTRIES_AT_ONCE) if is_main_thread() else 1
            batch: list[Any] = []
            try:
                _take(entries, count, batch)
            except Exception:
                yield from batch
                raise
            yield from batch
            if len(batch) < count:
                return
            given += count
    except GeneratorExit:
        # The plugin's generator may hold a lock or a cursor that only its own thread can release.
        if isinstance(entries, Generator):
            shielded(entries.close)()
        raise


@shielded
def _take(entries: Iterator[Any], count: int, batch: list[Any]) -> None:
    for entry in entries:
        batch.append(entry)
        if len(batch) == count:
            return
