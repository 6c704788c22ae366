"""A subclass's own `get_resumed_dataloader`, which an unbroken run never calls.

Whatever it draws must be undone. It cannot be asked to start a few batches early, since it may go
to a place that it has stored, whatever number it is given. So we watch what it does instead. The
resume is exact if it calls `super()`, skips with Accelerate, or reads its way through a loader
that has no workers. Any other way is warned of.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

from accelerate.data_loader import DataLoaderAdapter, SkipBatchSampler

from .draws import Draws
from .position import Generators

Skip: TypeAlias = Callable[[Any, int], Any]
"""A Trainer's `get_resumed_dataloader`."""
_Read: TypeAlias = Callable[[Iterator[Any]], Iterator[Any]]


class OwnSkipping:
    """Made just before the subclass's method is called."""

    def __init__(self, draws: Draws, epoch: int, done: int) -> None:
        self.done = done
        """How many batches it is asked to skip."""
        self.is_followed = False
        """Whether the data's draws are known to be those of an unbroken run."""
        self.is_over = False
        """Whether the first batches are fetched, after which no generator may be set back."""
        self._has_read = False
        self._own = draws.own
        self._before = Generators.now(self._own)
        # This may seed a generator that was set back, so it comes before a subclass reads a batch.
        draws.announce(epoch)
        self._at_start = Generators.now(self._own)

    def watched(self, loader: Any, read: _Read) -> Any:
        """A twin of `loader` that undoes the subclass's draws, and passes its batches to `read`.

        It shares the loader's class and attributes, since a subclass may inspect or change them.
        """
        members = {"__slots__": ("_read",), "__iter__": lambda self: self._read()}
        twin: Any = object.__new__(type(type(loader).__name__, (type(loader),), members))
        twin.__dict__, twin._read = vars(loader), partial(self._read, loader, read)
        return twin

    def undo_draws(self, resumed: Any) -> None:
        """Once the method has returned."""
        if self._has_read:
            self.is_followed = False  # A replay would not know of the batches that it has taken.
        elif hasattr(resumed, "set_epoch"):  # The Trainer is about to call it.
            self._go_back(self._before)
        elif not isinstance(resumed, Iterator):  # That may have drawn the seed of its own loader.
            self._go_back(self._at_start)

    def _read(self, loader: Any, read: _Read) -> Iterator[Any]:
        is_at_start = not self.is_over and self._go_back(self._at_start)
        self._has_read = True
        yield from read(iter(loader)) if is_at_start else loader

    def _go_back(self, generators: Generators) -> bool:
        """Returns whether all were set, since a subclass may set the data's own on purpose."""
        is_whole = self.is_followed or self._own.states() == self._at_start.own
        generators.restore(self._own if is_whole else None)
        return is_whole


def skip_of_accelerate(resumed: Any, loader: Any, done: int) -> Skip | None:
    """If `resumed` is `skip_first_batches(loader, done)`, a way to have it skip another number."""
    are_prepared = isinstance(resumed, DataLoaderAdapter) and isinstance(loader, DataLoaderAdapter)
    if not (are_prepared and resumed.dataset is loader.dataset):
        return None
    sampler = resumed.batch_sampler
    is_sampled = type(sampler) is SkipBatchSampler and sampler.batch_sampler is loader.batch_sampler
    skipper = sampler if is_sampled else resumed

    def skip(_: Any, batches: int) -> Any:
        skipper.skip_batches = batches
        return resumed

    return skip if skipper.skip_batches == done else None
