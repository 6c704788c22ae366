"""A loader's random draws: when a resume sets the data's own generators, and what it warns of.

The workers that `Workers` does not follow cannot be set again, if they outlive an epoch or an
evaluation. A `Witness` sees whether that matters.
"""

import contextlib
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from accelerate.data_loader import DataLoaderAdapter, SeedableRandomSampler

from .own_generators import OwnGenerators, warn_of, warn_of_paths
from .position import Generators, Position
from .workers import are_persistent, inner, is_read_again, is_read_elsewhere

_SAMPLERS = "batch_sampler", "sampler", "generator"


class Draws:
    """Those of one call of `train`."""

    def __init__(self, loader: Any = None, **of_evaluation: Any) -> None:
        parts = {
            name: getattr(loader, name, None) for name in ("dataset", "collate_fn", *_SAMPLERS)
        }
        self.own = OwnGenerators(**parts, **of_evaluation)
        self._loader = loader
        self._num_workers: int = getattr(loader, "num_workers", 0)
        self._witnesses: set[tuple[str, Witness]] = set()
        self._drawing: set[str] = set()
        self._new_samplers: int | None = self.own.digest_of_samplers()
        self._expected: dict[str, int] = {}

    def watch(self, role: str, loader: Any) -> None:
        if are_persistent(loader):
            self._witnesses.add((role, Witness.of(inner(loader))))

    def note_in(self, position: Position) -> None:
        position.own_at_save = self.own.states()
        position.digests, position.new_samplers = self.own.digests(), self._new_samplers
        position.drawing = self._drawing | {role for role, it in self._witnesses if it.has_drawn}

    def is_behind(self, position: Position) -> bool:
        """Whether a sampler's lists have changed, so that each order may build on the last."""
        self._expected, self._new_samplers = position.digests, position.new_samplers
        is_new = self.own.digest_of_samplers() == self._new_samplers  # Or the program resumed it.
        return is_new and any(path.startswith(_SAMPLERS) for path in self._differing())

    def announce(self, epoch: int) -> None:
        """Call `set_epoch` as the Trainer does. Each call may draw."""
        sampler = getattr(self._loader, "batch_sampler", None)
        _set_epoch(epoch, self._loader, getattr(sampler, "batch_sampler", None))

    def set_epoch(self, epoch: int) -> None:
        """As the Trainer does, and then the loader as it starts."""
        self.announce(epoch)
        _set_epoch(epoch, self._loader)

    def seed_order(self, epoch: int) -> None:
        """Tell Accelerate's loader and sampler alone, since a data set may shuffle at each call."""
        if isinstance(loader := self._loader, DataLoaderAdapter):
            loader.iteration = epoch
            batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
            if isinstance(sampler := getattr(batches, "sampler", None), SeedableRandomSampler):
                sampler.set_epoch(epoch)

    def replay_epochs(self, position: Position, *, is_over: bool, is_behind: bool) -> None:
        """Go through the sampler for each epoch that is over, if it is behind."""
        length, _, ranks = position.batching
        epochs, sampler = position.epoch + is_over, getattr(self._loader, "batch_sampler", None)
        if not (length and is_behind):
            if epochs:
                self.set_epoch(epochs - 1)  # Some data sets make a generator in this.
            return
        batches = length * ranks + 1
        if is_read_elsewhere(self._loader):  # This rank only hands its workers their first tasks.
            batches = self._num_workers and self._num_workers * self._loader.prefetch_factor
        for epoch in range(epochs):
            if epoch == position.epoch:
                position.at_start.restore()
            self.set_epoch(epoch)
            with contextlib.suppress(Exception):  # Then `warn_of_lists` names what differs.
                # A loader draws its workers' seed before it asks the sampler.
                torch.empty((), dtype=torch.int64).random_(generator=self._loader.generator)
                deque(islice(self._loader.sampler if sampler is None else sampler, batches), 0)

    def warn_of_lists(self) -> None:
        """Once the resume has come as far as the save."""
        if paths := ", ".join(self._differing()):
            warn_of(f"what made or shuffled {paths:.500}")
        self._expected = {}

    def _differing(self) -> list[str]:
        now = self.own.digests(self._expected)
        return [path for path, digest in self._expected.items() if now.get(path) != digest]

    def resume(self, position: Position, *, is_mid_epoch: bool) -> None:
        """Go back to the save, or to the start of its epoch if that has batches left."""
        has_made_batches = position.epoch or not is_mid_epoch
        if has_made_batches and not (self._num_workers or is_read_elsewhere(self._loader)):
            self.own.rehearse(position.own_at_save)
        if is_mid_epoch:
            position.at_start.restore(self.own)
        else:
            self.own.restore(position.own_at_save)
        self._drawing = position.drawing

    def catch_up(self, position: Position) -> None:
        """Once workers have their copies. What the sampler has drawn from again is up to date."""
        now, at_start = self.own.states(), position.at_start.own
        behind = [path for path in position.own_at_save if now.get(path) == at_start.get(path)]
        self.own.restore(now | {path: position.own_at_save[path] for path in behind})

    def warn_of_resume(self, position: Position | None, epoch: int, done: int) -> None:
        """Of what no state was stored for. `done` counts the batches of an unfinished epoch."""
        is_lost = not position
        if self._num_workers:
            # Workers that start anew in each epoch get fresh copies of the data set and collator.
            is_lost &= are_persistent(self._loader)
            is_skipped = not (is_read_again(self._loader) or is_read_elsewhere(self._loader))
            if done >= self._num_workers and is_skipped:
                is_lost = not position or len(position.workers) != self._num_workers
        is_order_lost = epoch and not position
        warn_of_paths(
            path
            for path in self.own.paths()
            if (is_order_lost if path.startswith(_SAMPLERS) else is_lost)
        )
        if "evaluation" in self._drawing:
            warn_of("the persistent workers that evaluate")

    def warn_of_new_workers(self) -> None:
        """For persistent ones that start afresh, where those of the unbroken run drew on."""
        if "training" in self._drawing or not is_read_again(self._loader):
            warn_of("the persistent workers that train")


def _set_epoch(epoch: int, *targets: Any) -> None:
    for target in targets:
        if hasattr(target, "set_epoch"):
            target.set_epoch(epoch)


class Witness:
    """Stands in for a loader's `collate_fn` and `worker_init_fn`, to see if its workers draw."""

    def __init__(self, loader: Any) -> None:
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self._initialize: Callable[[int], None] | None = loader.worker_init_fn
        self._has_drawn = torch.zeros(1, dtype=torch.bool, device="cpu").share_memory_()
        self._own = OwnGenerators(loader.dataset, self._collate)
        self._at_start: Generators | None = None

    @classmethod
    def of(cls, loader: Any) -> "Witness":
        if not isinstance(witness := loader.collate_fn, cls):
            witness = loader.collate_fn = cls(loader)
            loader.worker_init_fn = witness.initialize
        return witness

    @property
    def has_drawn(self) -> bool:
        return bool(self._has_drawn)

    def initialize(self, worker: int) -> None:
        if self._initialize:
            self._initialize(worker)
        self._at_start = Generators.now(self._own)

    def __call__(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if self._at_start and Generators.now(self._own) != self._at_start:
            self._has_drawn[0], self._at_start = True, None
        return batch
