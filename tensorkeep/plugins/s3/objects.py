"""Describing, listing, deleting and reading objects, and finding unfinished uploads."""

import contextlib
import errno
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from http.client import HTTPResponse
from typing import Any

from tensorkeep import filesystem as fs

from ..network.download import Download, RangedReader
from ..network.errors import UploadGoneError, unexpected_reply
from ..network.roles import PROBE
from .client import Client, address, is_directory_bucket, split
from .errors import RangeError, refusal

_DIRECTORY = fs.Stat(is_directory=True)
_DELETE_BATCH = 1000
_NOT_IN_XML = re.compile("[\x00-\x1f\ufffe\uffff]")


def head(client: Client, path: str) -> dict[str, Any] | None:
    """The headers of the object at `path`, or None if S3 says that there is none."""
    try:
        return dict(client.call("head_object", **address(path)))
    except FileNotFoundError:
        return None


def version_of(entry: Mapping[str, Any]) -> str:
    """The ETag, which some stores quote in headers and not in listings."""
    if not entry.get("ETag"):
        raise OSError(errno.EIO, "The reply has no ETag, so it is not S3's; check the endpoint")
    return '"{}"'.format(entry["ETag"].strip('"'))


def stat(client: Client, path: str) -> fs.Stat:
    if "/" in path:
        reply = client.call("head_object", **address(path))
        return _stat_of(reply, reply["ContentLength"])
    if path:
        client.call("list_objects_v2", Bucket=split(path)[0], MaxKeys=1)
    return _DIRECTORY


def list_objects(client: Client, prefix: str, *, recursive: bool) -> Iterator[tuple[str, fs.Stat]]:
    if "/" not in prefix:
        yield from _list_buckets(client, prefix, recursive)
        return
    bucket, key = split(prefix)
    query = _listing(bucket, key) | ({} if recursive else {"Delimiter": "/"})
    for page in _pages(client, "list_objects_v2", query, "ContinuationToken"):
        for entry in page.get("Contents", ()):
            # A process that is killed while it probes the store leaves an empty object.
            is_probe = entry["Key"].rpartition("/")[2].startswith(f"{PROBE}-")
            if entry["Key"].startswith(key) and not is_probe:
                yield f"{bucket}/{entry['Key']}", _stat_of(entry, entry["Size"])
        for entry in page.get("CommonPrefixes", ()):
            if entry["Prefix"].startswith(key):
                yield f"{bucket}/{entry['Prefix']}", _DIRECTORY


def _listing(bucket: str, key: str) -> dict[str, str]:
    """The query for the names that start with `key`. It may give others too."""
    prefix = key[: key.rfind("/") + 1] if is_directory_bucket(bucket) else key
    return {"Bucket": bucket, "Prefix": prefix}


def _list_buckets(client: Client, prefix: str, recursive: bool) -> Iterator[tuple[str, fs.Stat]]:
    names = (bucket["Name"] for bucket in client.call("list_buckets").get("Buckets", ()))
    for name in names:
        if name.startswith(prefix):
            yield name, _DIRECTORY
            if recursive:
                yield from list_objects(client, f"{name}/", recursive=True)


def delete(client: Client, path: str) -> None:
    client.call("head_object", **address(path))  # S3 would report success for a missing key.
    _remove(client, "delete_object", "head_object", address(path))


def _remove(client: Client, operation: str, probe: str, subject: Mapping[str, str]) -> None:
    """S3 confirms with 204. Some stores say 200, as gateways do, so then `probe` checks."""

    def attempt() -> None:
        if client.attempt(operation, subject)["ResponseMetadata"]["HTTPStatusCode"] != 204:
            with contextlib.suppress(FileNotFoundError, UploadGoneError):
                client.attempt(probe, subject)
                raise unexpected_reply()

    client.retry.run(attempt)


def delete_many(client: Client, paths: Sequence[str]) -> None:
    by_bucket: dict[str, list[str]] = {}
    batches: list[list[str]] = []
    for path in paths:
        if not split(path)[1]:  # A bucket has no marker.
            continue
        if client.bulk_delete and not _NOT_IN_XML.search(path):
            by_bucket.setdefault(split(path)[0], []).append(path)
        else:
            batches.append([path])
    for group in by_bucket.values():
        batches += (group[at : at + _DELETE_BATCH] for at in range(0, len(group), _DELETE_BATCH))
    # More batches at once than this would only run into S3's rate limit.
    workers = 3 if by_bucket else client.connections
    fs.run_parallel(lambda batch: _delete_batch(client, batch), batches, workers=workers)


def _delete_batch(client: Client, paths: list[str]) -> None:
    bucket, left = split(paths[0])[0], [split(path)[1] for path in paths]

    def attempt() -> None:
        order = {"Objects": [{"Key": key} for key in left], "Quiet": True}
        reply = client.attempt("delete_objects", {"Bucket": bucket, "Delete": order})
        errors = {entry["Key"]: refusal(entry, 200) for entry in reply.get("Errors", ())}
        left[:] = (key for key, error in errors.items() if type(error) is not FileNotFoundError)
        if left:
            # A lasting refusal is reported once the keys worth another try are gone.
            key = next((k for k in left if isinstance(errors[k], ConnectionError)), left[0])
            why = errors[key].args[-1] if errors[key].args else "it changed"
            raise type(errors[key])(f"{len(left)} not deleted, among them {key!r}: {why}")

    with contextlib.suppress(FileNotFoundError):
        if len(paths) == 1:
            _remove(client, "delete_object", "head_object", address(paths[0]))
        else:
            client.retry.run(attempt, progress=lambda: len(left))


def list_uploads(client: Client, prefix: str) -> Iterator[fs.Upload]:
    bucket, key = split(prefix)

    def pages(key: str) -> Iterator[Any]:
        query = _listing(bucket, key)
        return _pages(client, "list_multipart_uploads", query, "KeyMarker", "UploadIdMarker")

    found = list(pages(key))
    # MinIO matches a whole name or everything, but no prefix.
    if key and found[0]["ResponseMetadata"]["HTTPHeaders"].get("server") == "MinIO":
        found = list(pages(""))
    for entry in (entry for page in found for entry in page.get("Uploads", ())):
        if entry["Key"].startswith(key):
            started = _nanoseconds(entry.get("Initiated"))
            yield fs.Upload(f"{bucket}/{entry['Key']}", entry["UploadId"], started)


def abort_upload(client: Client, upload: fs.Upload) -> None:
    subject = address(upload.path) | {"UploadId": upload.id}
    with contextlib.suppress(UploadGoneError):
        _remove(client, "abort_multipart_upload", "list_parts", subject)


def _pages(client: Client, operation: str, query: dict[str, str], *markers: str) -> Iterator[Any]:
    """Each page of a listing. A short or empty page need not be the last."""
    while True:
        page = client.call(operation, **query)
        yield page
        if not page.get("IsTruncated"):
            return
        onward = query | {name: page[f"Next{name}"] for name in markers if f"Next{name}" in page}
        if onward == query:
            raise OSError("S3 cut a listing short without saying where it continues")
        query = onward


def _stat_of(entry: Mapping[str, Any], size: int) -> fs.Stat:
    version = version_of(entry) if entry.get("ETag") else None
    return fs.Stat(size=size, version=version, mtime_ns=_nanoseconds(entry.get("LastModified")))


def _nanoseconds(moment: datetime | None) -> int | None:
    # Whole seconds, so that a listing agrees with the header that `stat` reads.
    return int(moment.timestamp()) * 10**9 if moment else None


class Reader(RangedReader):
    def __init__(self, client: Client, path: str, *, version: fs.Version | None) -> None:
        super().__init__(client.retry, version)
        self._client, self._path = client, path

    def _fetch(self, download: Download) -> None:
        def receive(reply: HTTPResponse) -> None:
            download.receive(reply, version_of({"ETag": reply.getheader("ETag")}))

        query = address(self._path)
        if download.version is not None and self._client.conditional_reads:
            query["IfMatch"] = download.version
        try:
            self._client.read_range(query, download.range_header, receive)
        except RangeError:
            self._confirm_end(download)

    def _stat(self, download: Download) -> fs.Stat:
        reply = self._client.attempt("head_object", address(self._path))
        return _stat_of(reply, reply["ContentLength"])
