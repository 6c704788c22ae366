"""Ranged reads of one version of an object, resumed where they broke off."""

from collections.abc import Sequence
from http.client import HTTPResponse

from tensorkeep import filesystem as fs

from ..network.download import Download
from .client import Client, address
from .errors import RangeError
from .objects import head, version_of
from .replies import not_from_s3


class Reader:
    def __init__(self, client: Client, path: str, *, version: fs.Version | None) -> None:
        self._client, self._path, self._version = client, path, version

    def read(self, offset: int, out: memoryview) -> int:
        return self.read_many(offset, [out])

    def read_many(self, offset: int, buffers: Sequence[memoryview]) -> int:
        download = Download(offset, buffers)
        read = _Read(self._client, self._path, self._version, download)
        self._client.retry.run(read.resume, progress=lambda: download.furthest)
        return download.filled


class _Read:
    """Even if it starts unpinned, it resumes only the version that it began with."""

    def __init__(
        self, client: Client, path: str, version: fs.Version | None, download: Download
    ) -> None:
        self._client, self._path, self._version, self._download = client, path, version, download

    def resume(self) -> None:
        while not self._download.is_done:
            query = address(self._path) | {"Range": self._download.missing}
            if self._version is not None and self._client.conditional_reads:
                query["IfMatch"] = str(self._version)
            try:
                self._client.attempt("get_object", query, self._receive)
            except RangeError:
                self._confirm_end()
                return
            except FileNotFoundError:
                if self._version is None:
                    raise
                raise fs.FileChangedError from None

    def _confirm_end(self) -> None:
        """What ends here may be a shorter successor, or a gateway's page."""
        current = head(self._client, self._path)
        if self._version not in (None, current and version_of(current)):
            raise fs.FileChangedError from None
        if current and current["ContentLength"] > self._download.position:
            raise not_from_s3() from None

    def _receive(self, reply: HTTPResponse) -> None:
        version = version_of({"ETag": reply.getheader("ETag")})
        if self._version not in (None, version):  # Some stores ignore If-Match.
            raise fs.FileChangedError
        self._version = version
        self._download.receive(reply)
