"""The random generators of a data loader's worker processes.

Workers take batches in turn, and each draws from generators of its own. They run ahead of training,
so after each batch a worker notes their state in shared memory, where a save finds the right one. A
resume starts the workers from a whole round of batches, and drops the few that were used since.
Persistent workers draw on from one epoch to the next, so an epoch's last notes also start the next.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import DataLoaderDispatcher
from msgspec import msgpack, structs
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from .own_generators import OwnGenerators
from .position import Generators, Position

_NOTE_BYTES = 64 << 10
"""For the global generators, which take 12 KiB, and for those that a worker will make."""
_SPARE_ROUNDS = 4
"""Beyond the loader's prefetching: the round under way, and what Accelerate reads ahead."""


class Workers:
    """Stands in for a loader's `collate_fn` and `worker_init_fn` while its workers live."""

    def __init__(self, loader: Any, length: int | None, resumed: list[Generators]) -> None:
        self.outlive_the_epoch: bool = loader.persistent_workers
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self._initialize: Callable[[int], None] | None = loader.worker_init_fn
        self._count: int = loader.num_workers
        self._length = length or sys.maxsize
        self._ahead: int = self._count * loader.prefetch_factor + 1  # Accelerate reads one more.
        self._resumed = resumed if len(resumed) == self._count else []
        shape = self._count, loader.prefetch_factor + _SPARE_ROUNDS
        self._own = OwnGenerators(loader.dataset, self._collate)
        size = _NOTE_BYTES + len(msgpack.encode(self._own.states()))
        self._notes = torch.zeros(*shape, size, dtype=torch.uint8, device="cpu")
        self._labels = torch.zeros(*shape, 2, dtype=torch.int64, device="cpu")
        """For each note: how many batches its worker had made, and its size."""
        self._notes.share_memory_()
        self._labels.share_memory_()
        self._made = self._taken = self._surplus = 0
        self._made_earlier = [0] * self._count

    def begin_next_epoch(self) -> None:
        """Workers finish what they were asked for, even if the last epoch was cut short."""
        self._made_earlier = self._made_after(min(self._taken + self._ahead, self._length))
        self._taken = 0

    def batches_to_skip(self, done: int) -> int:
        self.outlive_the_epoch = False  # The loader that skips is a copy, with workers of its own.
        self._surplus = done % self._count
        self._length -= done - self._surplus
        return done - self._surplus

    def drop_surplus(self, batches: Iterator[Any]) -> None:
        self.note_taken(sum(1 for _ in islice(batches, self._surplus)))
        self._surplus = 0

    def note_taken(self, batches: int) -> None:
        self._taken += batches

    def generators(self) -> list[Generators]:
        """After the epoch, or else its last whole round that was taken. Empty if unknown."""
        is_through = self._taken >= self._length
        batches = self._taken if is_through else self._taken - self._taken % self._count
        found = [self._noted(*each) for each in enumerate(self._made_after(batches))]
        return list(filter(None, found)) if all(found) else []

    def _made_after(self, batches: int) -> list[int]:
        """How many each worker has made in its life, once this epoch has had that many."""
        earlier = enumerate(self._made_earlier)
        return [made + len(range(worker, batches, self._count)) for worker, made in earlier]

    def _noted(self, worker: int, made: int) -> Generators | None:
        if not made:
            return self._resumed[worker] if self._resumed else None
        at = worker, made % self._notes.shape[1]
        note, (label, size) = self._notes[at].numpy().tobytes(), self._labels[at].tolist()
        # The label is another's if a subclass has gone around the count.
        return msgpack.decode(note[:size], type=Generators) if label == made else None

    def initialize(self, worker: int) -> None:
        if self._initialize:
            self._initialize(worker)
        if self._resumed:
            self._own.rehearse(self._resumed[worker].own)
            self._resumed[worker].restore(self._own)

    def collate(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if info := get_worker_info():
            self._made += 1
            at = info.id, self._made % self._notes.shape[1]
            note = np.frombuffer(self._note(), np.uint8)
            self._labels.numpy()[at] = self._made, len(note)  # First, so no torn note is trusted.
            self._notes.numpy()[at][: len(note)] = note
        return batch

    def _note(self) -> bytes:
        now = Generators.now(self._own)
        if len(note := msgpack.encode(now)) <= self._notes.shape[2]:
            return note
        # An empty state makes a resume warn.
        return msgpack.encode(structs.replace(now, own=dict.fromkeys(list(now.own)[:1], b"")))


def are_persistent(prepared: Any) -> bool:
    return bool(getattr(prepared, "persistent_workers", False))


def is_dispatched(prepared: Any) -> bool:
    """Whether one rank reads a batch for each rank, and sends them out."""
    return isinstance(prepared, DataLoaderDispatcher) and not prepared.split_batches


def is_read_elsewhere(prepared: Any) -> bool:
    """Whether another rank makes this one's batches."""
    return isinstance(prepared, DataLoaderDispatcher) and not prepared.state.is_main_process


def is_read_again(prepared: Any) -> bool:
    """Whether a resume reads the batches that it skips, which repeats their draws."""
    return isinstance(getattr(prepared, "dataset", None), IterableDataset) or is_dispatched(
        prepared
    )


def start_unnoticed(prepared: Any) -> None:
    """Keep persistent workers from drawing a seed that the unbroken run drew before the save.

    That draw would shift every later one, such as those that shuffle the epoch.
    """
    if are_persistent(loader := inner(prepared)):
        state = (loader.generator or torch.default_generator).get_state()
        loader.generator = torch.Generator().set_state(state)


def inner(prepared: Any) -> Any:
    return getattr(prepared, "base_dataloader", prepared)


@contextlib.contextmanager
def watching(
    prepared: Any, position: Position, earlier: Workers | None
) -> Iterator[Workers | None]:
    """Around an epoch of a loader that Accelerate has prepared. `earlier` is the last epoch's."""
    loader = inner(prepared)
    if type(loader) is not DataLoader or not loader.num_workers or is_read_again(prepared):
        yield None
        return
    if earlier and earlier.outlive_the_epoch:
        (workers := earlier).begin_next_epoch()
    else:
        workers = Workers(loader, position.batching[0], position.workers)
    before = loader.collate_fn, loader.worker_init_fn
    loader.collate_fn, loader.worker_init_fn = workers.collate, workers.initialize
    try:
        yield workers
        position.workers = workers.generators()
    finally:
        loader.collate_fn, loader.worker_init_fn = before
