"""Describing, listing and deleting objects."""

import contextlib
import errno
import re
import uuid
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import partial

from tensorkeep import filesystem as fs

from .client import Client, Resource
from .errors import not_from_gcs
from .names import PARTS_PREFIX, Name, object_name, split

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
