"""The layer that counts calls and bytes."""

from collections.abc import Callable
from typing import Any

from ..counters import Counters
from ..ops import FilesystemOps
from .intercept import Op, intercept

# These prepare or finish a request that another op is counted for.
_NOT_REQUESTS = {
    *("new_random_access_file", "new_writable_file", "new_appendable_file"),
    *("append", "append_many", "close"),
}
# For each op that moves data: the counter, and the byte count from (arguments, result).
_BYTES: dict[str, tuple[str, Callable[[tuple[Any, ...], Any], int]]] = {
    "read": ("bytes_read", lambda args, filled: filled),
    "read_many": ("bytes_read", lambda args, filled: filled),
    "append": ("bytes_written", lambda args, _: len(args[1])),
    "append_many": ("bytes_written", lambda args, _: sum(map(len, args[1]))),
    "write_file": ("bytes_written", lambda args, _: sum(map(len, args[2]))),
}
_ANSWERS = (FileNotFoundError, FileExistsError)


def metered(ops: FilesystemOps, counters: Counters) -> FilesystemOps:
    """`ops`, adding what each call does to `counters`."""

    def wrap(slot: str, op: Op) -> Op:
        is_request = slot not in _NOT_REQUESTS
        moved = _BYTES.get(slot)

        def counted(*args: Any, **options: Any) -> Any:
            if is_request:
                counters.add("requests")
            try:
                result = op(*args, **options)
            except OSError as error:
                if not isinstance(error, _ANSWERS):
                    counters.add("errors")
                raise
            if moved and isinstance(count := moved[1](args, result), int):
                counters.add(moved[0], count)
            return result

        return counted

    return intercept(ops, wrap)
