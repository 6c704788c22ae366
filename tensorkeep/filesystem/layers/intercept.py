"""Wrapping every op of a table at once, so that none can slip past a layer."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeAlias

from ..ops import READER_SLOTS, STORE_SLOTS, WRITER_SLOTS, FilesystemOps

Op: TypeAlias = Callable[..., Any]


def intercept(ops: FilesystemOps, wrap: Callable[[str, Op], Op]) -> FilesystemOps:
    """`ops` with each storage op that it has replaced by `wrap(slot, op)`."""

    def wrapped(table: object, slots: Iterable[str]) -> dict[str, Any]:
        return {slot: wrap(slot, op) for slot in slots if (op := getattr(table, slot))}

    reader, writer = ops.random_access_file, ops.writable_file
    return replace(
        ops,
        random_access_file=replace(reader, **wrapped(reader, READER_SLOTS)),
        writable_file=replace(writer, **wrapped(writer, WRITER_SLOTS)),
        **wrapped(ops, STORE_SLOTS),
    )
