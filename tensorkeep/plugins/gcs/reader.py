"""Ranged reads of one generation of an object, resumed where they broke off."""

import errno
import re
from collections.abc import Sequence
from http.client import HTTPResponse

from tensorkeep import filesystem as fs

from ..network.download import Download
from .checksums import crc32c, encode_crc
from .client import Client
from .errors import is_web_page, not_from_gcs
from .names import Name, object_name
from .objects import stat_of

_CRC = re.compile(r"crc32c=([^,\s]+)")


class Reader:
    def __init__(self, client: Client, path: str, *, version: fs.Version | None) -> None:
        self._client = client
        self._name = object_name(path)
        self._generation = None if version is None else str(version)

    def read(self, offset: int, out: memoryview) -> int:
        return self.read_many(offset, [out])

    def read_many(self, offset: int, buffers: Sequence[memoryview]) -> int:
        download = Download(offset, buffers)
        read = _Read(self._client, self._name, self._generation, download)
        self._client.retry.run(read.resume, progress=lambda: download.furthest)
        return download.filled


class _Read:
    """Keeps to one generation: the pinned one, or else the one that its first byte is from."""

    def __init__(self, client: Client, name: Name, pinned: str | None, download: Download) -> None:
        self._client, self._name, self._download = client, name, download
        self._pinned = self._generation = pinned

    def resume(self) -> None:
        try:
            while not self._download.is_done and self._fetch():
                pass
        except FileNotFoundError:
            if self._generation is None:
                raise
            if self._pinned is None:
                raise self._start_again("The object was replaced during the read") from None
            reason = "The object was replaced or deleted since it was opened; open it again"
            raise fs.FileChangedError(errno.ESTALE, reason) from None

    def _fetch(self) -> bool:
        """Ask for what is missing. Returns False if that lies past the end of the object."""
        client, url = self._client, f"/download{self._name.url}"
        target = client.target(url, alt="media", generation=self._generation)
        headers = {
            "Range": self._download.missing,
            "Accept-Encoding": "gzip",  # Or an object stored as gzip comes inflated, and whole.
        }
        with client.lanes, client.request("GET", target, headers, accept=[416]) as reply:
            if reply.status == 416:
                if is_web_page(reply.read()):
                    self._confirm_end()
                return False
            self._check_identity(reply)
            size = reply.getheader("X-Goog-Stored-Content-Length")
            self._download.receive(reply, stated_size=size)
        self._verify(reply)
        return True

    def _confirm_end(self) -> None:
        """What ends here may be a gateway's page."""
        described = self._client.call("GET", self._name.url, generation=self._generation)
        if stat_of(described).size > self._download.position:
            raise not_from_gcs()

    def _check_identity(self, reply: HTTPResponse) -> None:
        if not _is_an_object(reply):
            raise not_from_gcs()
        generation = reply.getheader("X-Goog-Generation", self._generation)
        if self._generation not in (None, generation):
            raise FileNotFoundError  # This server ignores the pin.
        self._generation = generation
        stored = reply.getheader("X-Goog-Stored-Content-Encoding", "identity")
        if (stored == "gzip") != (reply.getheader("Content-Encoding") == "gzip"):
            raise OSError(errno.EIO, "The object was recoded on its way here; check any proxy")

    def _verify(self, reply: HTTPResponse) -> None:
        """The stored checksum covers a whole object, so only a whole read can use it."""
        data = self._download.whole_object()
        stored = _CRC.search(reply.getheader("X-Goog-Hash", ""))
        if data and stored and stored[1] != encode_crc(crc32c(data)):
            raise self._start_again("The bytes that arrived do not have the object's CRC32C")

    def _start_again(self, reason: str) -> ConnectionError:
        self._download.start_again()
        self._generation = self._pinned
        return ConnectionError(reason)


def _is_an_object(reply: HTTPResponse) -> bool:
    """GCS names the generation. An emulator may not, but honours the range.

    So does a web server with a page from its disk, which it gives away by dating or tagging it.
    """
    headers = reply.headers
    if "X-Goog-Generation" in headers:
        return True
    is_from_disk = "ETag" in headers or "Last-Modified" in headers
    return reply.status == 206 and not (is_from_disk and headers.get_content_type() == "text/html")
