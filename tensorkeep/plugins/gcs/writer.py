"""Writing a new object: whole, or as a stream of unknown length."""

from collections.abc import Sequence
from functools import partial

from tensorkeep import filesystem as fs

from .client import Client
from .commit import Commit, condition_for
from .names import object_name
from .parts import Parts, may_stage
from .rope import Rope, encode_crc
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
    _write_whole(client, commit, Rope(buffers))


def _write_whole(client: Client, commit: Commit, data: Rope) -> None:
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
    """Gathers a batch and sends it as parallel parts, or else as a session's next chunk.

    Nothing runs between calls, so a fork, an exit or an interrupt finds no work in flight.
    """

    def __init__(
        self, client: Client, path: str, *, if_absent: bool, if_version: fs.Version | None
    ) -> None:
        self._client = client
        self._commit = Commit(object_name(path), condition_for(if_absent, if_version))
        self._parts = Parts(client, self._commit.name)
        self._session: Session | None = None
        self._sent = self._crc = 0  # Of what the session has stored.
        self._held = bytearray()
        self._granted = 0

    def append(self, data: memoryview) -> None:
        self.append_many([data])

    def append_many(self, buffers: Sequence[memoryview]) -> None:
        total = len(self._held) + sum(map(len, buffers))
        if not self._may_hold(total):
            buffers = self._send(Rope([memoryview(self._held), *buffers])).buffers
            self._release()
        for buffer in buffers:
            self._held += buffer

    def commit(self) -> None:
        rest, session = Rope([memoryview(self._held)]), self._session
        if session:
            session.crc = encode_crc(rest.crc32c(self._crc))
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

    def _may_hold(self, total: int) -> bool:
        wanted = total - _ALWAYS_HELD_BYTES - self._granted
        if wanted > 0:
            if total >= _BATCH_BYTES or not self._client.allowance.take(wanted):
                return False
            self._granted += wanted
        return True

    def _release(self) -> None:
        self._client.allowance.give_back(self._granted)
        self._held, self._granted = bytearray(), 0

    def _send(self, data: Rope) -> Rope:
        """Store `data`, but for an end that has to wait, which is returned."""
        if not self._session and (self._parts or _in_parts(self._client, self._commit)):
            self._parts.add(data)
            return Rope()
        session = self._session = self._session or Session(self._client, self._commit)
        chunk = data.cut(0, len(data) - len(data) % QUANTUM)
        try:
            send = partial(session.send, chunk, self._sent)
            self._client.retry.run(send, progress=lambda: session.furthest)
        except fs.FileChangedError as refusal:
            raise self._commit.explain(refusal) from None
        self._sent, self._crc = self._sent + len(chunk), chunk.crc32c(self._crc)
        return data.cut(len(chunk))
