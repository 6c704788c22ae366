"""Large objects as parts: uploaded side by side as hidden objects, then composed into one."""

import collections
import errno
import itertools
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tensorkeep import filesystem as fs

from . import objects
from .client import TIDY_SECONDS, Client, Resource
from .commit import Commit
from .names import PARTS_PREFIX, Name, split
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
        self._flying = collections.deque[fs.BackgroundCall[list[Resource]]]()
        self._litter: set[Name] = set()  # Every part that may exist.

    def __bool__(self) -> bool:
        return bool(self._landed or self._flying)

    @property
    def in_flight(self) -> bool:
        return bool(self._flying)

    def add(self, data: fs.Rope) -> None:
        """Send `data`, and return once it and all before it have landed."""
        parts = self._upload(data)
        self._land_all()
        self._landed += parts

    def start(self, data: fs.Rope, then: Callable[[], None]) -> None:
        """Send `data` in the background. `then` is called once its memory is no longer needed."""

        def send() -> list[Resource]:
            try:
                return self._upload(data)
            finally:
                then()

        self._flying.append(fs.BackgroundCall(send))
        while self._flying and self._flying[0].wait(0):  # So that a failure shows early.
            self.land_oldest()

    def land_oldest(self) -> None:
        """Wait for the earliest data in flight, and raise its failure."""
        self._landed += self._flying[0].result()
        self._flying.popleft()

    def publish(self, commit: Commit, head: Resource | None = None) -> Resource:
        """Compose the parts, behind `head` if given. Parts are used up only without a head."""
        self._land_all()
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
        for call in self._flying:
            call.cancel()
        deadline = time.monotonic() + TIDY_SECONDS
        while self._flying:  # A part that is on its way could land after the clean-up.
            self._flying.pop().wait(deadline - time.monotonic())
        litter, self._litter, self._landed = sorted(self._litter), set(), []
        if litter:
            self._client.tidy_up(partial(objects.delete_all, names=litter))

    def _upload(self, data: fs.Rope) -> list[Resource]:
        limits = self._client.capabilities
        count = min(round(len(data) / limits.request_size) or bool(data), _MAX_PARTS_AT_ONCE)

        def send(index: int) -> Resource:
            part = data.cut(len(data) * index // count, len(data) * (index + 1) // count)
            return upload(self._client, self._new_part(), part)

        return fs.run_parallel(send, range(count), workers=limits.concurrency)

    def _land_all(self) -> None:
        while self._flying:
            self.land_oldest()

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
            raise OSError(errno.ECANCELED, reason) from None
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
