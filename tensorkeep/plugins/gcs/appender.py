"""Appending: only the new bytes are sent, and composed onto the generation that we last saw."""

import errno

from tensorkeep import filesystem as fs

from .client import Client, Resource
from .commit import Commit, signatures_on
from .objects import describe
from .upload import upload
from .writer import Writer


class Appender(Writer):
    _uses_parts = True

    def __init__(self, client: Client, path: str) -> None:
        super().__init__(client, path, if_absent=False, if_version=None)
        self._head = describe(client, self._commit.name)

    def commit(self) -> None:
        """Publish the bytes so far. Rival appenders take turns, and none loses a byte."""
        if self._held or self._parts or not self._head:
            self._client.retry.run(self._extend, progress=lambda: self._head)
        self.abort()

    def _extend(self) -> None:
        client, name, head = self._client, self._commit.name, self._head
        commit = Commit(name, str(head["generation"]) if head else "0", like=head or {})
        held = self._held.contents()
        try:
            if not head and not self._parts:
                self._head = upload(client, commit, held)
                return
            self._parts.add(held)
            self._release()
            self._head = self._parts.publish(commit, head)
        except (FileExistsError, FileNotFoundError, fs.FileChangedError):
            self._head = describe(client, name)
            if _generation(self._head) == _generation(head):
                raise
            if commit.in_doubt and not _descends(self._head, head):
                reason = "The object was replaced, so it is not known whether the append landed"
                raise fs.FileChangedError(errno.ESTALE, reason) from None
            raise ConnectionError("Another writer changed the object first") from None


def _generation(resource: Resource | None) -> object:
    return resource and resource["generation"]


def _descends(current: Resource | None, earlier: Resource | None) -> bool:
    """Whether `current` lists every commit since `earlier`, so that ours would be among them."""
    last_seen = signatures_on(earlier or {})[-1:]
    return any(signature in signatures_on(current or {}) for signature in last_seen)
