"""One new object on its way to S3, in one request or in parts."""

import contextlib
import errno
import io
import logging
import math
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tensorkeep import filesystem as fs

from ..network.multipart import Stage
from .client import MAX_PART, MAX_PARTS, MIN_PART, Client, address, checksum_of
from .errors import ConflictError, NoSuchUploadError
from .objects import Reader, abort_upload, head, version_of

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


# A stream's length is unknown, so late parts grow. From 8 MiB, 10,000 parts then hold 6 TiB.
_PARTS_BEFORE_GROWTH, _PARTS_PER_DOUBLING = 5000, 500


class Writer:
    """Stages the bytes, and sends each full part in the background."""

    def __init__(
        self, client: Client, path: str, *, if_absent: bool, if_version: fs.Version | None
    ) -> None:
        self._client = client
        self._upload = Upload(client, path, if_absent=if_absent, if_version=if_version)
        self._parts = 0
        self._stage: Stage | None = None
        self._sending: list[fs.BackgroundCall[None]] = []

    def append_many(self, buffers: Sequence[memoryview]) -> None:
        if sum(map(len, buffers)) >= max(self._client.budget.limit, 2 * self._part_size()):
            buffers = self._send_in_place(buffers).buffers
        for data in buffers:
            while data:
                self._stage = self._stage or Stage(self._client.budget, self._part_size())
                data = self._stage.take(data)
                if self._stage.is_full:
                    self._send_stage(self._stage)

    def commit(self) -> None:
        stage = self._stage
        if self._parts:
            if stage:
                self._send_stage(stage)
            for part in self._sending:
                part.result()
            self._upload.complete()
        elif stage:
            stage.sending = True
            self._upload.put(stage.contents())
            stage.release()
        else:
            self._upload.put(fs.Rope())

    def abort(self) -> None:
        if self._stage:
            self._stage.release()
        for part in self._sending:
            part.cancel()
        deadline = time.monotonic() + ABORT_SECONDS
        for part in self._sending:  # A part that is in flight could outlive the abort.
            part.wait(deadline - time.monotonic())
        self._upload.abort()

    def _send_stage(self, stage: Stage) -> None:
        for part in [part for part in self._sending if part.wait(0)]:
            part.result()
            self._sending.remove(part)
        number = self._next_number()

        def send() -> None:
            try:
                self._upload.send_part(number, stage.contents())
            finally:
                stage.release()

        stage.sending, self._stage = True, None
        self._sending.append(fs.BackgroundCall(send))

    def _send_in_place(self, buffers: Sequence[memoryview]) -> fs.Rope:
        """Send more than could be staged, with no copy. Returns what is too little for a part."""
        staged = self._stage.contents().buffers if self._stage else []
        data, at = fs.Rope([*staged, *buffers]), 0
        parts = []
        while (left := len(data) - at) >= (size := self._part_size()):
            if not self._client.equal_parts:  # Spread the remainder, which would otherwise go last.
                size = min(math.ceil(left / (left // size)), MAX_PART)
            parts.append((self._next_number(), data.cut(at, at + size)))
            at += size
        workers = self._client.connections
        fs.run_parallel(lambda part: self._upload.send_part(*part), parts, workers=workers)
        if self._stage:
            self._stage.release()
            self._stage = None
        return data.cut(at)

    def _next_number(self) -> int:
        if self._parts == MAX_PARTS:
            raise OSError(errno.EFBIG, "The file needs more than 10,000 parts; raise part_size")
        if not self._parts:
            self._upload.begin()
        self._parts += 1
        return self._parts

    def _part_size(self) -> int:
        late = self._parts - _PARTS_BEFORE_GROWTH
        if late < 0 or self._client.equal_parts:
            return self._client.part_size
        return min(self._client.part_size << (1 + late // _PARTS_PER_DOUBLING), MAX_PART)


class Appender:
    """Serves mode "a". S3 cannot append, so each flush replaces the object, conditionally."""

    def __init__(self, client: Client, path: str) -> None:
        if not client.conditional_writes:
            raise io.UnsupportedOperation(
                errno.ENOTSUP,
                "Appending could lose another writer's bytes without conditional_writes",
            )
        self._client, self._path = client, path
        self._pending = bytearray()
        self._exists = False

    def append_many(self, buffers: Sequence[memoryview]) -> None:
        for data in buffers:
            if len(self._pending) + len(data) <= self._client.budget.limit:
                self._pending += data
            else:
                self.commit()
                extend(self._client, self._path, data)

    def commit(self) -> None:
        if self._pending or not self._exists:
            extend(self._client, self._path, memoryview(self._pending))
            self._pending, self._exists = bytearray(), True

    def abort(self) -> None:
        self._pending = bytearray()
