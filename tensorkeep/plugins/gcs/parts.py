"""Large objects as parts: uploaded side by side as hidden objects, then composed into one."""

import errno
import itertools
import uuid
from collections.abc import Iterator, Sequence
from functools import partial

from tensorkeep import filesystem as fs

from . import objects
from .client import Client, Resource
from .commit import Commit
from .names import PARTS_PREFIX, Name, split
from .rope import Rope
from .upload import upload

_MAX_SOURCES = 32
_MAX_PARTS_AT_ONCE = _MAX_SOURCES**2
_TARGET = "tensorkeep-target"


def may_stage(client: Client, bucket: str) -> bool:
    """Whether we could remove parts again, which roles confined to a prefix or to creating cannot.

    Deleting a name that nobody uses finds out, and changes nothing.
    """
    if bucket not in client.may_stage:
        try:
            objects.delete_if_present(client, Name(bucket, PARTS_PREFIX + uuid.uuid4().hex))
            client.may_stage[bucket] = True
        except PermissionError:
            return False  # Not remembered: the denial may pass.
    return client.may_stage[bucket]


class Parts:
    """The parts of one object, in order."""

    def __init__(self, client: Client, target: Name) -> None:
        self._client, self._target = client, target
        self._folder = f"{PARTS_PREFIX}{uuid.uuid4().hex}/"
        self._numbers = itertools.count()
        self._landed: list[Resource] = []
        self._litter: set[Name] = set()  # Every part that may exist.

    def __bool__(self) -> bool:
        return bool(self._landed)

    def add(self, data: Rope) -> None:
        limits = self._client.capabilities
        count = min(-(-len(data) // limits.request_size), _MAX_PARTS_AT_ONCE)

        def send(index: int) -> Resource:
            part = data.cut(len(data) * index // count, len(data) * (index + 1) // count)
            return upload(self._client, self._new_part(), part)

        self._landed += fs.run_parallel(send, range(count), workers=limits.concurrency)

    def publish(self, commit: Commit, head: Resource | None = None) -> Resource:
        """Compose the parts, behind `head` if given. Parts are used up only without a head."""
        workers = self._client.capabilities.concurrency
        while len(landed := self._landed) + bool(head) > _MAX_SOURCES:
            groups = [landed[at : at + _MAX_SOURCES] for at in range(0, len(landed), _MAX_SOURCES)]
            self._landed = fs.run_parallel(
                lambda group: self._merge(self._new_part(), group), groups, workers=workers
            )
        if head:
            return self._compose(commit, [head, *landed], consume=False)
        return self._merge(commit, landed)

    def discard(self) -> None:
        litter, self._litter, self._landed = sorted(self._litter), set(), []
        if litter:
            self._client.tidy_up(partial(objects.delete_all, names=litter))

    def _new_part(self) -> Commit:
        name = Name(self._target.bucket, f"{self._folder}{next(self._numbers)}")
        self._litter.add(name)
        return Commit(name, "0", like={"metadata": {_TARGET: self._target.key}})

    def _merge(self, commit: Commit, parts: Sequence[Resource]) -> Resource:
        client = self._client
        try:
            merged = self._compose(commit, parts, consume=True)
        except FileNotFoundError:
            reason = "The upload's parts were deleted before it finished; write the file again"
            raise OSError(errno.EIO, reason) from None
        names = [Name(self._target.bucket, part["name"]) for part in parts]

        def learn(hurried: Client) -> None:
            client.compose_deletes = not objects.describe(hurried, names[0])

        if not client.compose_deletes:
            client.tidy_up(learn)
        if client.compose_deletes:
            self._litter.difference_update(names)
        return merged

    def _compose(self, commit: Commit, sources: Sequence[Resource], *, consume: bool) -> Resource:
        order = {
            "sourceObjects": [{"name": s["name"], "generation": s["generation"]} for s in sources],
            "destination": commit.resource,
            "deleteSourceObjects": consume,  # Which also spares them the cost of soft deletion.
        }
        call = partial(self._client.call, "POST", f"{commit.name.url}/compose", order)
        return commit.run(self._client, partial(call, ifGenerationMatch=commit.condition))


def list_uploads(client: Client, prefix: str) -> Iterator[fs.Upload]:
    """The uploads that have parts. Sessions cannot be listed, cost nothing, and expire."""
    bucket, key = split(prefix)
    try:
        parts = list(_parts_under(client, Name(bucket, PARTS_PREFIX)))
    except PermissionError:
        # An account confined to `prefix` makes no parts. Any other denial is raised again here.
        next(objects.pages(client, Name(bucket, key), maxResults=1))
        return
    newest: dict[tuple[str, str], int] = {}
    for part in parts:
        target = (part.get("metadata") or {}).get(_TARGET)
        if target and target.startswith(key):
            which = f"{bucket}/{target}", part["name"].split("/")[1]
            newest[which] = max(newest.get(which, 0), objects.stat_of(part).mtime_ns or 0)
    yield from (fs.Upload(path, folder, mtime) for (path, folder), mtime in newest.items())


def abort_upload(client: Client, unfinished: fs.Upload) -> None:
    bucket = split(unfinished.path).bucket
    parts = _parts_under(client, Name(bucket, f"{PARTS_PREFIX}{unfinished.id}/"))
    objects.delete_all(client, [Name(bucket, part["name"]) for part in parts])


def _parts_under(client: Client, folder: Name) -> Iterator[Resource]:
    for page in objects.pages(client, folder):
        yield from page.get("items", ())
