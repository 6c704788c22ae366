"""Writes that arrive piece by piece."""

import errno
import io
import math
import time
from collections.abc import Sequence

from tensorkeep import filesystem as fs

from .client import MAX_PART, MAX_PARTS, Client
from .staging import Stage
from .transfers import extend
from .upload import ABORT_SECONDS, Upload

# A stream's length is unknown, so late parts grow. From 8 MiB, 10,000 parts then hold 6 TiB.
_PARTS_BEFORE_GROWTH, _PARTS_PER_DOUBLING = 5000, 500


class Writer:
    """Stages the bytes, and sends each full part in the background."""

    def __init__(
        self, client: Client, path: str, *, if_absent: bool, if_version: fs.Version | None
    ) -> None:
        self._client = client
        self._upload = Upload(client, path, if_absent=if_absent, if_version=if_version)
        self._parts = 0
        self._stage: Stage | None = None
        self._sending: list[fs.BackgroundCall[None]] = []

    def append_many(self, buffers: Sequence[memoryview]) -> None:
        if sum(map(len, buffers)) >= max(self._client.budget.limit, 2 * self._part_size()):
            buffers = self._send_in_place(buffers).buffers
        for data in buffers:
            while data:
                self._stage = self._stage or Stage(self._client.budget, self._part_size())
                data = self._stage.take(data)
                if self._stage.is_full:
                    self._send_stage(self._stage)

    def commit(self) -> None:
        stage = self._stage
        if self._parts:
            if stage:
                self._send_stage(stage)
            for part in self._sending:
                part.result()
            self._upload.complete()
        elif stage:
            stage.sending = True
            self._upload.put(stage.contents())
            stage.release()
        else:
            self._upload.put(fs.Rope())

    def abort(self) -> None:
        if self._stage:
            self._stage.release()
        for part in self._sending:
            part.cancel()
        deadline = time.monotonic() + ABORT_SECONDS
        for part in self._sending:  # A part that is in flight could outlive the abort.
            part.wait(deadline - time.monotonic())
        self._upload.abort()

    def _send_stage(self, stage: Stage) -> None:
        for part in [part for part in self._sending if part.wait(0)]:
            part.result()
            self._sending.remove(part)
        number = self._next_number()

        def send() -> None:
            try:
                self._upload.send_part(number, stage.contents())
            finally:
                stage.release()

        stage.sending, self._stage = True, None
        self._sending.append(fs.BackgroundCall(send))

    def _send_in_place(self, buffers: Sequence[memoryview]) -> fs.Rope:
        """Send more than could be staged, with no copy. Returns what is too little for a part."""
        staged = self._stage.contents().buffers if self._stage else []
        data, at = fs.Rope([*staged, *buffers]), 0
        parts = []
        while (left := len(data) - at) >= (size := self._part_size()):
            if not self._client.equal_parts:  # Spread the remainder, which would otherwise go last.
                size = min(math.ceil(left / (left // size)), MAX_PART)
            parts.append((self._next_number(), data.cut(at, at + size)))
            at += size
        workers = self._client.connections
        fs.run_parallel(lambda part: self._upload.send_part(*part), parts, workers=workers)
        if self._stage:
            self._stage.release()
            self._stage = None
        return data.cut(at)

    def _next_number(self) -> int:
        if self._parts == MAX_PARTS:
            raise OSError(errno.EFBIG, "The file needs more than 10,000 parts; raise part_size")
        if not self._parts:
            self._upload.begin()
        self._parts += 1
        return self._parts

    def _part_size(self) -> int:
        late = self._parts - _PARTS_BEFORE_GROWTH
        if late < 0 or self._client.equal_parts:
            return self._client.part_size
        return min(self._client.part_size << (1 + late // _PARTS_PER_DOUBLING), MAX_PART)


class Appender:
    """Serves mode "a". S3 cannot append, so each flush replaces the object, conditionally."""

    def __init__(self, client: Client, path: str) -> None:
        if not client.conditional_writes:
            raise io.UnsupportedOperation(
                errno.ENOTSUP,
                "Appending could lose another writer's bytes without conditional_writes",
            )
        self._client, self._path = client, path
        self._pending = bytearray()
        self._exists = False

    def append_many(self, buffers: Sequence[memoryview]) -> None:
        for data in buffers:
            if len(self._pending) + len(data) <= self._client.budget.limit:
                self._pending += data
            else:
                self.commit()
                extend(self._client, self._path, data)

    def commit(self) -> None:
        if self._pending or not self._exists:
            extend(self._client, self._path, memoryview(self._pending))
            self._pending, self._exists = bytearray(), True

    def abort(self) -> None:
        self._pending = bytearray()
