"""Ranges of one version of an object, streamed into the caller's buffers."""

import re
from collections.abc import Sequence
from typing import Any

from tensorkeep import filesystem as fs

from .client import Client, address
from .errors import RangeError
from .objects import head, version_of

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


class Reader:
    def __init__(self, client: Client, path: str, *, version: fs.Version | None) -> None:
        self._client, self._path, self._version = client, path, version

    def read(self, offset: int, out: memoryview) -> int:
        return self.read_many(offset, [out])

    def read_many(self, offset: int, buffers: Sequence[memoryview]) -> int:
        download = _Download(self._client, self._path, self._version, offset, fs.Rope(buffers))
        self._client.retry.run(download.resume, progress=lambda: download.filled)
        return download.filled


class _Download:
    """One range. Even if it starts unpinned, it resumes only the version that it began with."""

    def __init__(
        self, client: Client, path: str, version: fs.Version | None, offset: int, out: fs.Rope
    ) -> None:
        self.filled = 0
        self._client, self._path, self._version = client, path, version
        self._offset, self._out, self._wanted = offset, out, len(out)

    def resume(self) -> None:
        while self.filled < self._wanted:
            query = address(self._path)
            query["Range"] = f"bytes={self._offset + self.filled}-{self._offset + self._wanted - 1}"
            if self._version is not None and self._client.conditional_reads:
                query["IfMatch"] = str(self._version)
            try:
                self._client.attempt("get_object", query, self._receive)
            except RangeError:
                if self._version is not None:  # It may be a shorter successor that ends here.
                    self._check_version(head(self._client, self._path))
                return
            except FileNotFoundError:
                if self._version is None:
                    raise
                raise fs.FileChangedError from None

    def _receive(self, reply: dict[str, Any]) -> None:
        response = reply["Body"]._raw_stream
        try:
            self._check_version(reply)
            self._version = version_of(reply)
            first, end, size = _extent(reply)
            if first != self._offset + self.filled and size > self._offset:
                raise OSError("The store ignored the range that was asked for")
            self._wanted = min(self._wanted, max(size - self._offset, 0))
            # urllib3 would read into a buffer of its own and copy; the stream below it does not.
            stream = getattr(response, "_fp", response)
            self._fill(stream, min(end - self._offset, self._wanted))
            if stream.isclosed():  # Read to its end, so the connection can serve again.
                response.release_conn()
        finally:
            response.close()
            response.release_conn()

    def _fill(self, stream: Any, end: int) -> None:
        for piece in self._out.cut(self.filled, end).buffers:
            while piece:
                count = stream.readinto(piece)
                if not count:
                    raise ConnectionError("The reply from S3 broke off")
                self.filled += count
                piece = piece[count:]

    def _check_version(self, reply: dict[str, Any] | None) -> None:
        """Checked here too, for the stores that ignore If-Match."""
        if reply is None or self._version not in (None, version_of(reply)):
            raise fs.FileChangedError


def _extent(reply: dict[str, Any]) -> tuple[int, int, int]:
    """Where the reply's bytes start and end, and the size of the whole object."""
    if match := _CONTENT_RANGE.fullmatch(reply.get("ContentRange", "")):
        return int(match[1]), int(match[2]) + 1, int(match[3])
    if reply["ResponseMetadata"]["HTTPStatusCode"] != 200 or "ContentLength" not in reply:
        raise OSError("The store did not say which bytes it sent")
    return 0, reply["ContentLength"], reply["ContentLength"]
