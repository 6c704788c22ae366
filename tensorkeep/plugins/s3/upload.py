"""One new object on its way to S3, in one request or in parts."""

import contextlib
import logging
import uuid
from collections.abc import Mapping
from typing import Any

from tensorkeep import filesystem as fs

from .checksums import checksum_of
from .client import Client, address
from .errors import ConflictError, NoSuchUploadError
from .objects import abort_upload, head, version_of

ABORT_SECONDS = 3.0
"""How long cleaning up may hold back the error, or the Ctrl-C, that caused it."""
_WRITE_ID = "tensorkeep-write"
_CARRIED_OVER = (
    *("ContentType", "ContentEncoding", "ContentLanguage", "ContentDisposition", "CacheControl"),
)
_log = logging.getLogger("tensorkeep.s3")


class Upload:
    """Either `put`, or `begin`, parts from any thread, and `complete`.

    The object carries a random ID in its metadata, by which we know it after a lost reply.
    """

    def __init__(
        self,
        client: Client,
        path: str,
        *,
        if_absent: bool = False,
        if_version: fs.Version | None = None,
        source: Mapping[str, Any] | None = None,
    ) -> None:
        """`source` is the `head` of an object whose bytes and headers this one takes over."""
        self.may_have_landed = False
        self._client, self._path, self._address = client, path, address(path)
        self._if_absent, self._if_version = if_absent, if_version
        self._source = source or {}
        self._write_id = uuid.uuid4().hex
        # Not every store gives a copied part the CRC that completing the upload would ask for.
        self._checksum = "md5" if source else client.checksum
        self._upload_id: str | None = None
        self._parts: dict[int, dict[str, Any]] = {}

    def put(self, data: fs.Rope) -> None:
        self._publish("put_object", self._headers() | self._body(data))

    def begin(self) -> None:
        request = self._address | self._headers()
        if self._checksum == "crc32":
            request["ChecksumAlgorithm"] = "CRC32"
        self._upload_id = self._client.call("create_multipart_upload", **request)["UploadId"]

    def send_part(self, number: int, data: fs.Rope) -> None:
        body = self._body(data)
        reply = self._client.call("upload_part", **self._part(number), **body)
        crc = {name: value for name, value in body.items() if name == "ChecksumCRC32"}
        self._parts[number] = {"PartNumber": number, "ETag": reply["ETag"], **crc}

    def copy_part(self, number: int, source_path: str, start: int, end: int) -> None:
        request = self._part(number) | {"CopySourceIfMatch": version_of(self._source)}
        if end - start < self._source["ContentLength"]:  # A small source may not have a range.
            request["CopySourceRange"] = f"bytes={start}-{end - 1}"
        reply = self._client.call("upload_part_copy", **request, CopySource=address(source_path))
        self._parts[number] = {"PartNumber": number, "ETag": reply["CopyPartResult"]["ETag"]}

    def complete(self) -> None:
        parts = {"Parts": [self._parts[number] for number in sorted(self._parts)]}
        request = {"UploadId": self._upload_id, "MultipartUpload": parts}
        self._publish("complete_multipart_upload", request)
        self._upload_id = None

    def abort(self) -> None:
        if self._upload_id is None:
            return
        upload, self._upload_id = fs.Upload(self._path, self._upload_id), None
        # In the background, since the caller's transfer may have been cancelled.
        request = fs.BackgroundCall(lambda: abort_upload(self._client, upload))
        with contextlib.suppress(OSError):
            if request.wait(ABORT_SECONDS):
                request.result()
                return
        request.cancel()
        _log.warning("An unfinished upload of %r may remain in its bucket", self._path)

    def _publish(self, operation: str, request: dict[str, Any]) -> None:
        request |= self._address
        if self._if_absent:
            request["IfNoneMatch"] = "*"
        if self._if_version is not None:
            request["IfMatch"] = self._if_version
            # The header decides races. This look is for stores that overlook it on a missing key.
            self._check_condition(head(self._client, self._path))

        def attempt() -> ConflictError | None:
            try:
                self._client.attempt(operation, request)
            except ConflictError as conflict:
                if self._upload_id is None:
                    raise
                return conflict  # It voids the parts, so only a whole new upload can help.
            except (ConnectionError, TimeoutError):
                self.may_have_landed = True
                raise
            return None

        try:
            conflict = self._client.retry.run(attempt)
        except (fs.FileChangedError, FileNotFoundError, NoSuchUploadError) as error:
            self._settle(error)
        else:
            if conflict:
                self._settle(conflict)

    def _settle(self, failure: OSError) -> None:
        """Return if the commit that was refused is in fact our own, from an earlier try."""
        refused = isinstance(failure, fs.FileChangedError)
        if self.may_have_landed or not refused:
            current = head(self._client, self._path)
            metadata = current.get("Metadata", {}) if current else {}
            if self._write_id in metadata.values():
                return
            self._check_condition(current)
        raise FileExistsError if refused and self._if_absent else failure

    def _check_condition(self, current: Mapping[str, Any] | None) -> None:
        if self._if_absent and current:
            raise FileExistsError
        if self._if_version not in (None, current and version_of(current)):
            raise fs.FileChangedError

    def _headers(self) -> dict[str, Any]:
        headers = {name: self._source[name] for name in _CARRIED_OVER if name in self._source}
        headers |= self._client.object_parameters
        metadata = self._source.get("Metadata", {}) | headers.get("Metadata", {})
        metadata = {name.lower(): value for name, value in metadata.items()}
        return headers | {"Metadata": metadata | {_WRITE_ID: self._write_id}}

    def _part(self, number: int) -> dict[str, Any]:
        return {**self._address, "UploadId": self._upload_id, "PartNumber": number}

    def _body(self, data: fs.Rope) -> dict[str, Any]:
        return {"Body": data, "ContentLength": len(data), **checksum_of(data, self._checksum)}
