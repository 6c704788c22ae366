"""Moving one file's bytes from any store to any other."""

import errno
from collections.abc import Callable
from functools import partial

from .errors import FileChangedError
from .handles import Reader, Writer
from .location import Location
from .ops import Stat
from .parallel import run_parallel
from .readable import ReadableFile, certain_size
from .store import Caching


def stream(
    source: Location,
    stat: Stat,
    target: Location,
    *,
    overwrite: bool,
    memory: int,
    advance: Callable[[int], object],
) -> None:
    """Copy the version that `stat` describes, holding about `memory` bytes at a time."""
    limits = source.capabilities
    window = max(min(limits.request_size * limits.concurrency, memory // 2), limits.request_size)
    if 0 < stat.size <= window or (not stat.size and stat.version is not None):
        with ReadableFile(source, stat, Caching.BULK) as file:
            data = file.readall()
        _check_length(source, stat, len(data))
        target.write([memoryview(data)], if_absent=not overwrite)
        advance(len(data))
        return
    if not stat.size:  # Perhaps a pipe, which has to be read in order.
        window = limits.request_size
    with (
        source.open(stat, Caching.BULK, streams=True) as reader,
        target.create(if_absent=not overwrite) as writer,
    ):
        copied = _pump(reader, writer, window, certain_size(source, stat), advance)
        _check_length(source, stat, copied)


def _pump(
    reader: Reader, writer: Writer, window: int, size: int | None, advance: Callable[[int], object]
) -> int:
    """Read each window in parallel while the one before it is being written."""
    ready, spare = memoryview(bytearray(window)), memoryview(bytearray(window))
    offset = filled = reader.read_parallel(0, ready)
    while filled == window:
        out = spare if size is None else spare[: size - offset]
        jobs: list[Callable[[], int | None]] = [
            partial(writer.append, ready),
            partial(reader.read_parallel, offset, out),
        ]
        filled = run_parallel(lambda job: job(), jobs, workers=2)[1] or 0
        advance(window)
        offset += filled
        ready, spare = spare, ready
    if filled:
        writer.append(ready[:filled])
        advance(filled)
    return offset


def _check_length(source: Location, stat: Stat, copied: int) -> None:
    """Where no version can be pinned, this is the only sign that a file changed under us."""
    if stat.size and copied != stat.size:
        reason = f"The file had {stat.size} bytes and then gave {copied}; copy it again"
        raise FileChangedError(errno.ESTALE, reason, str(source))
