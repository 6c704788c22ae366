"""Publishing an object exactly once, even if replies get lost."""

import errno
import json
import re
import secrets
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import urlsplit

from tensorkeep import filesystem as fs

from ..network.transport import Body
from .client import Client, Resource, decode
from .errors import ThrottledError, UploadDamagedError, not_from_gcs
from .objects import Name, crc32c, describe, encode_crc

_SIGNATURES = "tensorkeep-writers"
_SIGNATURES_KEPT = 64
_INHERITED = (
    *("contentType", "contentEncoding", "contentLanguage"),
    *("contentDisposition", "cacheControl", "customTime"),
)


@dataclass
class Commit:
    """One new generation of an object, signed in its metadata so that we know it again."""

    name: Name
    condition: str | None = None
    """The generation that it must replace: "0" for none, or None for any."""
    like: Resource = field(default_factory=dict)
    """An object whose metadata it takes over, with the signatures of that object's writers."""
    signature: str = field(default_factory=lambda: secrets.token_hex(8))
    in_doubt: bool = False
    """Whether an attempt has failed in a way that leaves open if it landed."""

    @property
    def resource(self) -> Resource:
        signatures = " ".join([*signatures_on(self.like), self.signature][-_SIGNATURES_KEPT:])
        return {
            "name": self.name.key,
            "contentType": "application/octet-stream",
            **{key: self.like[key] for key in _INHERITED if key in self.like},
            "metadata": {**(self.like.get("metadata") or {}), _SIGNATURES: signatures},
        }

    def run(
        self,
        client: Client,
        attempt: Callable[[], Resource],
        progress: Callable[[], object] | None = None,
    ) -> Resource:
        """Repeat `attempt` until it lands. A refusal may be the work of an earlier attempt."""

        def watched() -> Resource:
            try:
                return attempt()
            except (ConnectionError, TimeoutError) as error:
                self.in_doubt |= not isinstance(error, ThrottledError)
                raise

        try:
            return client.retry.run(watched, progress=progress)
        except (fs.FileChangedError, FileNotFoundError) as refusal:
            current = describe(client, self.name) if self.in_doubt else None
            if current and self.signature in signatures_on(current):
                return current
            raise self.explain(refusal) from None

    def explain(self, refusal: OSError) -> OSError:
        if isinstance(refusal, fs.FileChangedError) and self.condition == "0":
            return FileExistsError(errno.EEXIST, "The object already exists")
        return refusal


def condition_for(if_absent: bool, if_version: fs.Version | None) -> str | None:
    if if_absent:
        return "0"
    return None if if_version is None else str(if_version)


def signatures_on(resource: Resource) -> list[str]:
    """The latest commits that made up an object, oldest first."""
    return str((resource.get("metadata") or {}).get(_SIGNATURES, "")).split()


QUANTUM = 256 << 10
"""Every chunk of a session but the last is a multiple of this."""
_ONE_REQUEST_BYTES = 16 << 20


def upload(client: Client, commit: Commit, data: fs.Rope) -> Resource:
    """Publish `data`. One request saves a round trip; if that fails, a session can resume."""
    session = Session(client, commit, encode_crc(crc32c(data)))
    optimistic = len(data) <= _ONE_REQUEST_BYTES

    def attempt() -> Resource:
        nonlocal optimistic
        try:
            if not optimistic:
                return session.finish(data, 0)
            optimistic = len(data) <= QUANTUM
            return _upload_at_once(client, commit, data, session.resource)
        except UploadDamagedError:
            if encode_crc(crc32c(data)) == session.crc:
                raise
            raise RuntimeError(
                "The data changed while it was being uploaded, so it was not published; "
                "pause whatever changes it, or write a copy"
            ) from None

    try:
        return commit.run(client, attempt, lambda: session.furthest)
    except BaseException:
        session.cancel()
        raise


def _upload_at_once(client: Client, commit: Commit, data: fs.Rope, resource: Resource) -> Resource:
    boundary = uuid.uuid4().hex
    opening = (
        f"--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n"
        f"{json.dumps(resource)}\r\n--{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n"
    )
    body: Body = [opening.encode(), *data.buffers, f"\r\n--{boundary}--\r\n".encode()]
    headers = {"Content-Type": f"multipart/related; boundary={boundary}"}
    target = _target(client, commit, "multipart")
    with client.lanes, client.request("POST", target, headers, body) as reply:
        return decode(reply.read())


def _target(client: Client, commit: Commit, kind: str) -> str:
    url, key = f"/upload{commit.name.bucket_url}", commit.name.key
    return client.target(url, uploadType=kind, name=key, ifGenerationMatch=commit.condition)


class Session:
    """A resumable upload. Its methods make one attempt, from wherever the server has got to."""

    def __init__(self, client: Client, commit: Commit, crc: str | None = None) -> None:
        self._client, self._commit = client, commit
        self.crc = crc
        """Of the whole object. Needed by `finish`."""
        self.furthest = 0
        self._target: str | None = None  # A credential in itself, so never shown.
        self._stored: int | None = 0  # None after a failure, until the server has told us.
        self._published: Resource | None = None

    @property
    def resource(self) -> Resource:
        return self._commit.resource | ({"crc32c": self.crc} if self.crc else {})

    def send(self, data: fs.Rope, offset: int) -> None:
        """Store `data`, which belongs at `offset` and is not the end."""
        self._deliver(data, offset, last=False)

    def finish(self, data: fs.Rope, offset: int) -> Resource:
        self._deliver(data, offset, last=True)
        assert self._published is not None
        return self._published

    def cancel(self) -> None:
        target, self._target = self._target, None
        if target and not self._published:
            self._client.tidy_up(lambda client: client.retry.run(partial(_cancel, client, target)))

    def _deliver(self, data: fs.Rope, offset: int, *, last: bool) -> None:
        if self._target is None:
            self._start()
        end = offset + len(data)
        try:
            stored = self._put(fs.Rope(), "*/*") if self._stored is None else self._stored
            while not self._published and (last or stored < end):
                if not offset <= stored <= end:
                    raise OSError(errno.EIO, "GCS lost track of the upload; write the file again")
                extent = f"{stored}-{end - 1}" if stored < end else "*"
                chunk, before = data.cut(stored - offset), stored
                stored = self._put(chunk, f"{extent}/{end if last else '*'}", last=last)
                if stored <= before and not self._published:
                    raise ConnectionError("GCS stored none of the bytes that it was sent")
        except (FileNotFoundError, UploadDamagedError) as error:
            self._target = None
            cause = "was damaged on its way" if isinstance(error, ConnectionError) else "expired"
            if offset:  # The earlier bytes are no longer at hand.
                raise OSError(errno.EIO, f"The upload {cause}; write the file again") from None
            if isinstance(error, UploadDamagedError):
                raise
            raise ConnectionError(f"The upload {cause}") from None

    def _start(self) -> None:
        client, body = self._client, [json.dumps(self.resource).encode()]
        target = _target(client, self._commit, "resumable")
        with client.request("POST", target, {"Content-Type": "application/json"}, body) as reply:
            reply.read()
        # The host stays ours: behind a gateway, the server does not know its public name.
        location = urlsplit(reply.getheader("Location", ""))
        if not location.query:
            raise not_from_gcs()
        path = client.root + location.path.removeprefix(client.root)
        self._target, self._stored = f"{path}?{location.query}", 0

    def _put(self, chunk: fs.Rope, extent: str, *, last: bool = False) -> int:
        """Send a chunk, and return how much of the object the server holds."""
        client, target, self._stored = self._client, self._target or "", None
        headers = {"Content-Range": f"bytes {extent}"}
        if last:
            headers["X-Goog-Hash"] = f"crc32c={self.crc}"
        request = client.request("PUT", target, headers, chunk.buffers, accept=[308])
        with client.lanes, request as reply:
            content = reply.read()
        if reply.status != 308:
            self._published = self._checked(decode(content))
        held = re.fullmatch(r"bytes=0-(\d+)", reply.getheader("Range", ""))
        self._stored = int(held[1]) + 1 if held else 0
        self.furthest = max(self.furthest, self._stored)
        return self._stored

    def _checked(self, published: Resource) -> Resource:
        if self.crc is None or published.get("crc32c", self.crc) != self.crc:
            raise OSError(errno.EIO, "The server published an incomplete upload; write it again")
        return published


def _cancel(client: Client, target: str) -> None:
    ended = (400, 404, 405, 410, 412, 499, 501)
    with client.request("DELETE", target, accept=ended) as reply:
        content = reply.read()
    if reply.status not in (204, *ended):
        decode(content)  # Only a session that has published its object says 200.
