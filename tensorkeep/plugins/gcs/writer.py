"""Writing a new object: whole, or as a stream of unknown length."""

from collections.abc import Sequence
from functools import partial

from tensorkeep import filesystem as fs

from ..network.spool import Spool
from .checksums import crc32c, encode_crc
from .client import Client
from .commit import Commit, condition_for
from .names import object_name
from .parts import Parts, may_stage
from .upload import QUANTUM, Session, upload

_WORTH_SPLITTING_BYTES = 16 << 20
_BATCH_BYTES = 64 << 20
_ALWAYS_HELD_BYTES = 1 << 20  # Even with the store's allowance spent, or parts would be tiny.


def write_file(
    client: Client,
    path: str,
    buffers: Sequence[memoryview],
    *,
    if_absent: bool,
    if_version: fs.Version | None,
) -> None:
    commit = Commit(object_name(path), condition_for(if_absent, if_version))
    _write_whole(client, commit, fs.Rope(buffers))


def _write_whole(client: Client, commit: Commit, data: fs.Rope) -> None:
    if len(data) <= _WORTH_SPLITTING_BYTES or not _in_parts(client, commit):
        upload(client, commit, data)
        return
    parts = Parts(client, commit.name)
    try:
        parts.add(data)
        parts.publish(commit)
    finally:
        parts.discard()


def _in_parts(client: Client, commit: Commit) -> bool:
    return client.parallel_uploads and may_stage(client, commit.name.bucket)


class Writer:
    """Sends each part in the background while the next fills, or else a session's next chunk."""

    def __init__(
        self, client: Client, path: str, *, if_absent: bool, if_version: fs.Version | None
    ) -> None:
        self._client = client
        self._commit = Commit(object_name(path), condition_for(if_absent, if_version))
        self._parts = Parts(client, self._commit.name)
        self._session: Session | None = None
        self._sent = self._crc = 0  # Of what the session has stored.
        self._held = Spool()
        self._granted = 0
        self._in_parts: bool | None = None

    def append(self, data: memoryview) -> None:
        self.append_many([data])

    def append_many(self, buffers: Sequence[memoryview]) -> None:
        total = len(self._held) + sum(map(len, buffers))
        while not (fits := self._may_hold(total)):
            if total >= _BATCH_BYTES or not self._parts.in_flight:
                break
            self._parts.land_oldest()
        if not fits:
            buffers = self._send(fs.Rope([*self._held.contents().buffers, *buffers])).buffers
            self._release()
        for buffer in buffers:
            self._held.append(buffer)
        if self._holds_a_part() and self._uses_parts:
            full, give_back = self._held, partial(self._client.allowance.give_back, self._granted)
            self._held, self._granted = Spool(), 0
            self._parts.start(full.contents(), then=give_back)

    def commit(self) -> None:
        rest, session = self._held.contents(), self._session
        if session:
            session.crc = encode_crc(crc32c(rest, self._crc))
            finish = partial(session.finish, rest, self._sent)
            self._commit.run(self._client, finish, lambda: session.furthest)
        elif self._parts:
            self._parts.add(rest)
            self._parts.publish(self._commit)
        else:
            _write_whole(self._client, self._commit, rest)
        self.abort()

    def abort(self) -> None:
        """Let go of all that is not published."""
        self._release()
        self._parts.discard()
        if self._session:
            self._session.cancel()

    @property
    def _uses_parts(self) -> bool:
        # Python 3.11's `cached_property` would hold one lock for all writers over this request.
        if self._in_parts is None:
            self._in_parts = _in_parts(self._client, self._commit)
        return self._in_parts

    def _holds_a_part(self) -> bool:
        if self._parts:
            return len(self._held) >= self._client.capabilities.request_size
        return len(self._held) > _WORTH_SPLITTING_BYTES

    def _may_hold(self, total: int) -> bool:
        wanted = total - self._granted - (0 if self._parts.in_flight else _ALWAYS_HELD_BYTES)
        if wanted > 0:
            if total >= _BATCH_BYTES or not self._client.allowance.take(wanted):
                return False
            self._granted += wanted
        return True

    def _release(self) -> None:
        self._client.allowance.give_back(self._granted)
        self._held, self._granted = Spool(), 0

    def _send(self, data: fs.Rope) -> fs.Rope:
        """Store `data`, but for an end that has to wait, which is returned."""
        if self._uses_parts:
            self._parts.add(data)
            return fs.Rope()
        session = self._session = self._session or Session(self._client, self._commit)
        chunk = data.cut(0, len(data) - len(data) % QUANTUM)
        try:
            send = partial(session.send, chunk, self._sent)
            self._client.retry.run(send, progress=lambda: session.furthest)
        except fs.FileChangedError as refusal:
            raise self._commit.explain(refusal) from None
        self._sent, self._crc = self._sent + len(chunk), crc32c(chunk, self._crc)
        return data.cut(len(chunk))
