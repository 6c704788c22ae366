"""Paths as buckets and object names, and as URLs."""

import base64
import contextlib
import errno
import re
import uuid
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import partial
from http.client import HTTPResponse
from typing import NamedTuple
from urllib.parse import quote

from fastcrc import crc32

from tensorkeep import filesystem as fs

from ..network.download import Download
from .client import Client, Resource
from .errors import is_web_page, not_from_gcs

PARTS_PREFIX = ".tensorkeep-uploads/"
"""Where, in each bucket, the parts of unfinished uploads wait. Listings leave it out."""

_BUCKET = re.compile(r"[a-z0-9][\w.-]*", re.ASCII | re.IGNORECASE)
_FORBIDDEN = re.compile(r"[\r\n\ud800-\udfff]|\A\.\.?\Z")
_MAX_NAME_BYTES = 1024


class Name(NamedTuple):
    bucket: str
    key: str

    @property
    def url(self) -> str:
        return f"{self.bucket_url}/{quote(self.key, safe='')}"

    @property
    def bucket_url(self) -> str:
        return f"/storage/v1/b/{self.bucket}/o"


def split(path: str) -> Name:
    """The bucket of `path`, and the rest, which may be empty or only the start of a name."""
    bucket, _, key = path.partition("/")
    if not _BUCKET.fullmatch(bucket):
        raise OSError(errno.EINVAL, f"{bucket!r:.80} is not a bucket name; use gs://bucket/name")
    return Name(bucket, key)


def object_name(path: str) -> Name:
    """`path` as a name that an object can have."""
    name = split(path)
    if not name.key:
        raise IsADirectoryError(errno.EISDIR, "This is a bucket; add an object's name")
    if _FORBIDDEN.search(name.key):
        reason = "An object's name must be valid Unicode without line breaks, and not '.' or '..'"
        raise OSError(errno.EINVAL, reason)
    if len(name.key.encode()) > _MAX_NAME_BYTES:
        raise OSError(errno.ENAMETOOLONG, f"An object's name is at most {_MAX_NAME_BYTES} bytes")
    return name


_LISTED = "kind,nextPageToken,prefixes,items(name,size,generation,updated)"
_DIRECTORY = fs.Stat(is_directory=True)
_BATCH_CALLS = 100
_BATCHES_AT_ONCE = 4  # Each counts as 100 writes, of the 1,000 a second that a new bucket takes.
_DELETED = re.compile(rb"Content-ID: <response-(\d+)>\s+HTTP/1\.1 (?:20[04]|404)\b", re.IGNORECASE)


def stat(client: Client, path: str) -> fs.Stat:
    if not path:
        return _DIRECTORY
    if not (name := split(path)).key:
        # The roles that reach objects do not allow asking about the bucket itself.
        client.call("GET", name.bucket_url, maxResults=1, fields="kind")
        return _DIRECTORY
    return stat_of(client.call("GET", object_name(path).url))


def stat_of(resource: Resource) -> fs.Stat:
    try:
        updated = datetime.fromisoformat(resource["updated"])
        return fs.Stat(
            size=int(resource["size"]),
            version=str(resource["generation"]),
            mtime_ns=round(updated.timestamp() * 1e6) * 1000,
        )
    except (KeyError, TypeError, ValueError):
        raise OSError(errno.EIO, "The reply describes no GCS object; check the endpoint") from None


def describe(client: Client, name: Name) -> Resource | None:
    try:
        return client.retry.run(partial(client.call, "GET", name.url))
    except FileNotFoundError:
        return None


def list_objects(client: Client, prefix: str, *, recursive: bool) -> Iterator[tuple[str, fs.Stat]]:
    start = split(prefix)
    hide_parts = not start.key.startswith(PARTS_PREFIX)
    for page in pages(client, start, delimiter=None if recursive else "/", fields=_LISTED):
        entries = [(item["name"], stat_of(item)) for item in page.get("items", ())]
        entries += [(key.removesuffix("/") + "/", _DIRECTORY) for key in page.get("prefixes", ())]
        for key, info in entries:
            if not (hide_parts and key.startswith(PARTS_PREFIX)):
                yield f"{start.bucket}/{key}", info


def pages(client: Client, start: Name, **query: object) -> Iterator[Resource]:
    """Each page of a listing. An empty page is not the end: only a missing token is."""
    token = None
    while True:
        ask = partial(client.call, "GET", start.bucket_url, prefix=start.key, pageToken=token)
        page = client.retry.run(partial(ask, **query))
        yield page
        if not (token := page.get("nextPageToken")):
            return


def delete(client: Client, path: str) -> None:
    if not split(path).key:
        raise FileNotFoundError(errno.ENOENT, "This is a bucket, not an object")
    _delete(client, object_name(path))


def _delete(client: Client, name: Name, **query: object) -> None:
    """GCS confirms with 204. Emulators say 200, but so do gateways, so then a look decides."""
    with client.request("DELETE", client.target(name.url, **query)) as reply:
        reply.read()
    if reply.status != 204:
        with contextlib.suppress(FileNotFoundError):
            client.call("GET", name.url, **query)
            raise not_from_gcs()


def delete_many(client: Client, paths: Sequence[str]) -> None:
    delete_all(client, [object_name(path) for path in paths if split(path).key])


def delete_all(client: Client, names: Sequence[Name]) -> None:
    """Delete in batches. What a batch fails to delete is tried alone, for a retry or an error."""
    batches = [names[at : at + _BATCH_CALLS] for at in range(0, len(names), _BATCH_CALLS)]
    left = fs.run_parallel(partial(_delete_batch, client), batches, workers=_BATCHES_AT_ONCE)
    fs.run_parallel(
        partial(delete_if_present, client),
        [name for batch in left for name in batch],
        workers=client.capabilities.concurrency,
    )


def delete_if_present(client: Client, name: Name, **query: object) -> bool:
    with contextlib.suppress(FileNotFoundError):
        client.retry.run(partial(_delete, client, name, **query))
        return True
    return False


def _delete_batch(client: Client, names: Sequence[Name]) -> Sequence[Name]:
    """Returns the names that are not known to be gone."""
    if len(names) == 1:
        return names
    boundary = uuid.uuid4().hex
    calls = [
        f"--{boundary}\r\nContent-Type: application/http\r\nContent-ID: <{index}>\r\n\r\n"
        f"DELETE {client.target(name.url)} HTTP/1.1\r\n\r\n\r\n"
        for index, name in enumerate(names)
    ]
    body = "".join([*calls, f"--{boundary}--\r\n"]).encode()
    headers = {"Content-Type": f"multipart/mixed; boundary={boundary}"}

    def send() -> bytes:
        target, no_such_api = client.target("/batch/storage/v1"), (400, 404, 405, 501)
        with client.request("POST", target, headers, [body], accept=no_such_api) as reply:
            return reply.read()

    gone = set(map(int, _DELETED.findall(client.retry.run(send))))
    return [name for index, name in enumerate(names) if index not in gone]


def crc32c(data: fs.Rope, so_far: int = 0) -> int:
    for buffer in data.buffers:
        so_far = crc32.iscsi(buffer, so_far)
    return so_far


def encode_crc(crc: int) -> str:
    return base64.b64encode(crc.to_bytes(4)).decode()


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
