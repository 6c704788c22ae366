"""The stored objects, and the rules under which they change."""

import base64
import hashlib
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from fastcrc import crc32

from .messages import ApiError

_WRITABLE = (
    *("metadata", "contentType", "contentEncoding"),
    *("contentLanguage", "contentDisposition", "cacheControl"),
)


@dataclass(frozen=True)
class Blob:
    """One generation of an object. Composites and copies share their sources' chunks."""

    chunks: Sequence[memoryview]
    resource: Mapping[str, Any]

    @property
    def size(self) -> int:
        return int(self.resource["size"])

    def slice(self, start: int, end: int) -> list[memoryview]:
        pieces = []
        for chunk in self.chunks:
            if start < len(chunk) and end > 0:
                pieces.append(chunk[max(start, 0) : end])
            start, end = start - len(chunk), end - len(chunk)
        return pieces


class Buckets:
    def __init__(self, names: Iterable[str] | None) -> None:
        self.lock = threading.RLock()
        self._any_name = names is None
        self._objects: dict[str, dict[str, Blob]] = {name: {} for name in names or ()}
        self._generation = time.time_ns() // 1000

    def create(self, bucket: str) -> None:
        self._objects.setdefault(bucket, {})

    def objects(self, bucket: str) -> dict[str, Blob]:
        if self._any_name:
            self.create(bucket)
        if bucket not in self._objects:
            raise ApiError(404, "The specified bucket does not exist.")
        return self._objects[bucket]

    def get(
        self, bucket: str, name: str, generation: object = None, if_match: object = None
    ) -> Blob:
        blob = self.objects(bucket).get(name)
        if blob is None or (generation and str(generation) != blob.resource["generation"]):
            raise ApiError(404, f"No such object: {bucket}/{name}")
        _require_generation(blob, if_match)
        return blob

    def check_write(self, bucket: str, name: str, if_match: object) -> None:
        illegal = name in ("", ".", "..") or "\r" in name or "\n" in name
        if illegal or len(name.encode()) > 1024:
            raise ApiError(400, "The specified object name is not valid.")
        _require_generation(self.objects(bucket).get(name), if_match)

    def publish(
        self,
        bucket: str,
        name: str,
        chunks: Sequence[memoryview],
        declared: Mapping[str, Any],
        if_match: object = None,
    ) -> Blob:
        """Store a new generation, if it has the hashes in `declared` and the condition holds."""
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        resource = {
            "kind": "storage#object",
            "bucket": bucket,
            "name": name,
            "size": str(sum(map(len, chunks))),
            "metageneration": "1",
            "storageClass": "STANDARD",
            "contentType": "application/octet-stream",
            "timeCreated": now,
            "updated": now,
            **{key: declared[key] for key in _WRITABLE if declared.get(key)},
            **_checked_hashes(chunks, declared),
        }
        with self.lock:
            self.check_write(bucket, name, if_match)
            self._generation += 1
            resource["generation"] = resource["etag"] = str(self._generation)
            blob = self.objects(bucket)[name] = Blob(chunks, resource)
        return blob


def _require_generation(blob: Blob | None, wanted: object) -> None:
    if wanted is not None and str(wanted) != (blob.resource["generation"] if blob else "0"):
        raise ApiError(412, "At least one of the pre-conditions you specified did not hold.")


def _checked_hashes(chunks: Sequence[memoryview], declared: Mapping[str, Any]) -> dict[str, str]:
    crc = 0
    for chunk in chunks:
        crc = crc32.iscsi(chunk, crc)
    digests = {"crc32c": crc.to_bytes(4)}
    if declared.get("md5Hash"):  # Only on request: it would be the slowest step of an upload.
        digests["md5Hash"] = hashlib.md5(b"".join(chunks), usedforsecurity=False).digest()
    hashes = {key: base64.b64encode(digest).decode() for key, digest in digests.items()}
    for key, actual in hashes.items():
        if (given := declared.get(key)) and given != actual:
            label = "CRC32C" if key == "crc32c" else "MD5 hash"
            message = f'Provided {label} "{given}" doesn\'t match calculated {label} "{actual}".'
            raise ApiError(400, message)
    return hashes
