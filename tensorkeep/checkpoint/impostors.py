"""The things that people have in place of a file of weights, after a download went wrong."""

from ..filesystem import Stat
from ..filesystem.location import Location
from ..filesystem.store import Caching

TELLTALE_BYTES = 512
CUT_SHORT = "as after an interrupted download or copy"


def impostor(start: bytes) -> str | None:
    """What a file really is, given its first bytes, if it plainly holds no tensors."""
    start = start[:TELLTALE_BYTES]
    if not start:
        return f"it is empty, {CUT_SHORT}"
    if start == bytes(TELLTALE_BYTES):
        return "it begins with nothing but zeros, as a download does that was never finished"
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith((b"version https://git-lfs", b"version https://hawser")):
        return "it is a Git LFS pointer and not the file itself, which `git lfs pull` would fetch"
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<body", b"<!--")):
        return "it is an HTML page, such as a server sends for an error or a login"
    if text.startswith((b"<?xml", b"<error>")) and b"<error>" in text:
        return "it is an XML error page from a server"
    return None


def impostor_at(location: Location, stat: Stat) -> str | None:
    start = memoryview(bytearray(min(stat.size, TELLTALE_BYTES)))
    with location.open(stat, Caching.REFRESH) as reader:
        return impostor(bytes(start[: reader.read(0, start)]))


def why_not_whole(location: Location, stat: Stat | None, size: int) -> str:
    """What is wrong with a file that should have `size` bytes, and has not."""
    if stat is None or stat.is_directory:
        return "it is missing"
    sizes = f"it has {stat.size:,} bytes instead of {size:,}"
    if stat.size > size:
        return impostor_at(location, stat) or sizes
    return impostor_at(location, stat) or f"{sizes}, {CUT_SHORT}"
