"""Writes whose whole content is at hand: in the caller's buffers, in the store, or in both."""

import errno
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensorkeep import filesystem as fs

from .client import MAX_PART, MAX_PARTS, MIN_PART, Client, address
from .objects import head, version_of
from .reader import Reader
from .upload import Upload

_COPY_PART = 64 << 20
_HEADROOM = 512 << 10  # For the header that comes with a request's worth of data.


def part_size_for(size: int, preferred: int) -> int:
    """The size near `preferred` that splits `size` evenly, so that all parts end together."""
    if size > MAX_PART * MAX_PARTS:
        raise OSError(errno.EFBIG, "S3 takes at most 10,000 parts of 5 GiB")
    count = min(max(round(size / preferred), math.ceil(size / MAX_PART), 1), MAX_PARTS)
    return max(math.ceil(size / count), MIN_PART)


def write_file(
    client: Client,
    path: str,
    buffers: Sequence[memoryview],
    *,
    if_absent: bool,
    if_version: fs.Version | None,
) -> None:
    data = fs.Rope(buffers)
    upload = Upload(client, path, if_absent=if_absent, if_version=if_version)
    if len(data) <= min(client.request_size + _HEADROOM, MAX_PART):
        upload.put(data)
    else:
        step = part_size_for(len(data), client.part_size)
        _assemble(client, upload, _sent_parts(upload, data, step))


def copy(client: Client, source: str, target: str, *, overwrite: bool) -> None:
    original = client.call("head_object", **address(source))
    size = original["ContentLength"]
    step = part_size_for(size, max(_COPY_PART, client.part_size))
    if overwrite and size <= step and not client.object_parameters:
        origin = {"CopySource": address(source), "CopySourceIfMatch": version_of(original)}
        client.call("copy_object", **address(target), **origin)
        return
    # Many stores ignore a condition on a plain copy, yet honour it on an upload.
    upload = Upload(client, target, if_absent=not overwrite, source=original)
    if size:
        _assemble(client, upload, _copied_parts(upload, source, size, step))
    else:
        upload.put(fs.Rope())


def extend(client: Client, path: str, data: memoryview) -> None:
    """Replace the object by one with `data` added, starting over if a rival gets in between."""

    def attempt() -> None:
        original = head(client, path)
        if original and not data:
            return
        version = version_of(original) if original else None
        upload = Upload(client, path, if_absent=not original, if_version=version, source=original)
        try:
            _extend_version(client, upload, path, original, data)
        except (FileExistsError, fs.FileChangedError, ConnectionError):
            if upload.may_have_landed:  # Another try might add the bytes twice.
                raise fs.FileChangedError(
                    "A reply was lost while another writer changed the file; check whether the "
                    "last bytes were appended"
                ) from None
            raise ConnectionError("Another writer keeps changing the file") from None

    client.retry.run(attempt)


def _extend_version(
    client: Client, upload: Upload, path: str, original: dict[str, Any] | None, data: memoryview
) -> None:
    """The server copies the whole parts; what is left over comes here and goes back."""
    size = original["ContentLength"] if original else 0
    step = max(client.part_size, math.ceil((size + len(data)) / MAX_PARTS))
    tail = memoryview(bytearray(size % step))
    kept = size - len(tail)
    if original:
        Reader(client, path, version=version_of(original)).read(kept, tail)
    rest = fs.Rope([tail, data])
    if not kept and len(rest) <= step:
        upload.put(rest)
    else:
        copied = _copied_parts(upload, path, kept, step)
        _assemble(client, upload, copied + _sent_parts(upload, rest, step, len(copied) + 1))


def _sent_parts(
    upload: Upload, data: fs.Rope, step: int, first: int = 1
) -> list[Callable[[], None]]:
    starts = enumerate(range(0, len(data), step), first)
    return [partial(upload.send_part, n, data.cut(at, at + step)) for n, at in starts]


def _copied_parts(upload: Upload, source: str, size: int, step: int) -> list[Callable[[], None]]:
    starts = enumerate(range(0, size, step), 1)
    return [partial(upload.copy_part, n, source, at, min(at + step, size)) for n, at in starts]


def _assemble(client: Client, upload: Upload, parts: list[Callable[[], None]]) -> None:
    try:
        upload.begin()
        fs.run_parallel(lambda part: part(), parts, workers=client.connections)
        upload.complete()
    except BaseException:
        upload.abort()
        raise
