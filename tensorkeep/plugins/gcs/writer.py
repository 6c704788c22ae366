"""Large objects as parts: uploaded side by side as hidden objects, then composed into one."""

import collections
import contextlib
import errno
import itertools
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tensorkeep import filesystem as fs

from ..network.multipart import Spool
from . import objects
from .client import TIDY_SECONDS, Client, Resource
from .objects import (
    PARTS_PREFIX,
    Name,
    crc32c,
    delete_if_present,
    describe,
    encode_crc,
    object_name,
    split,
)
from .upload import QUANTUM, Commit, Session, condition_for, signatures_on, upload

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


def copy(client: Client, source: str, target: str, *, overwrite: bool) -> None:
    _rewrite(client, object_name(source), object_name(target), overwrite)


def rename(client: Client, source: str, target: str, *, overwrite: bool) -> None:
    """Copy, then delete the generation that was copied: a newer one is somebody else's file."""
    name = object_name(source)
    copied = _rewrite(client, name, object_name(target), overwrite)
    if source != target:
        with contextlib.suppress(fs.FileChangedError):
            delete_if_present(client, name, ifGenerationMatch=copied["generation"])


def _rewrite(client: Client, source: Name, target: Name, overwrite: bool) -> Resource:
    """Returns the generation of `source` that it copied."""
    original = describe(client, source)
    if original is None:
        raise FileNotFoundError(errno.ENOENT, "No such object")
    commit = Commit(target, None if overwrite else "0", like=original)
    url = f"{source.url}/rewriteTo{target.url.removeprefix('/storage/v1')}"
    query = {"sourceGeneration": original["generation"], "ifGenerationMatch": commit.condition}
    step: Resource = {}

    def attempt() -> Resource:
        nonlocal step
        while not step.get("done"):  # Between locations or storage classes, it takes many calls.
            token = step.get("rewriteToken")
            step = client.call("POST", url, commit.resource, rewriteToken=token, **query)
            if not step.get("done") and not step.get("rewriteToken"):
                raise OSError(errno.EIO, "GCS neither finished the copy nor said how to go on")
        return step

    commit.run(client, attempt, lambda: step.get("totalBytesRewritten"))
    return original
