"""Following a Trainer through its data, and taking a resumed one back to its place there.

A resume within an epoch has four stages:

1. `before_training` goes through the epochs that are over, for samplers that build on them.
2. `epoch` sets the generators as they were at the epoch's start, so that it has the same order.
3. `skip` passes over the batches that were trained on, all but the last few.
4. `fetch` makes those few again and drops them, and then sets the generators as at the save.
"""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from accelerate.data_loader import DataLoaderAdapter, SkipBatchSampler
from accelerate.utils import gather_object
from transformers.trainer_utils import has_length

from .callbacks import is_finished
from .draws import Draws
from .own_generators import warn_of
from .position import Generators, Position
from .run import Start
from .side_files import position_in
from .workers import (
    Workers,
    are_persistent,
    inner,
    is_dispatched,
    is_read_again,
    start_unnoticed,
    watching,
)

_Skip: TypeAlias = Callable[[Any, int], Any]
"""A Trainer's `get_resumed_dataloader`."""


class Cursor:
    """The place in the data during one call of `train`. Its methods are in the order of use."""

    def __init__(self, trainer: Any) -> None:
        self.start: Start | None = None
        self._trainer = weakref.proxy(trainer)  # A cycle would keep the model in memory.
        self._batching: tuple[int | None, int, int] = (None, 1, 1)
        self._draws = Draws()
        self._position: Position | None = None
        self._workers: Workers | None = None
        self._last_step = 0
        self._must_replay = False
        """From when a resumed loader is made until its first batch is fetched."""
        self._has_generators = False
        """Whether the resumed epoch has set the random generators, and must not do so again."""
        self._has_own_skipping = False
        """Whether a subclass's method skips this epoch's batches, as far as we can tell."""
        self._asked: tuple[Any, int] | None = None
        """The loader and the number that it was given, for as long as it runs."""
        self._skipping: Any = None
        """What `skip` has made of those."""

    def follow(self, loader: Any, args: Any) -> None:
        """Take note of the loader that training will read."""
        trainer, length = self._trainer, len(loader) if has_length(loader) else None
        self._batching = length, args.gradient_accumulation_steps, args.world_size
        self._draws = Draws(
            loader, eval_dataset=trainer.eval_dataset, data_collator=trainer.data_collator
        )

    def locate(self, epochs: int, batches: int) -> tuple[int, int]:
        """The epochs and further batches that are done, given the stock Trainer's guess."""
        state = self._trainer.state
        self._last_step, self._position = state.global_step, None
        if not self.start:
            return epochs, batches
        self._position = position = self._stored_position(self.start)
        if is_finished(self._trainer) and not (position and not position.is_closed):
            return state.num_train_epochs, 0  # The stock Trainer would take one more step.
        if not position:
            return epochs, batches
        if position.is_spent and position.is_closed:
            return position.epoch + 1, 0
        steps = state.global_step - position.first_step
        return position.epoch, steps * self._trainer.args.gradient_accumulation_steps

    def _stored_position(self, start: Start) -> Position | None:
        args = self._trainer.args
        position = None if args.ignore_data_skip else position_in(start, args)
        if position and position.batching != self._batching:
            warnings.warn(
                f"{start.place} was saved with {position.batching} as its batches in an epoch, "
                f"batches in a step and ranks, and these are now {self._batching}. The resume goes "
                "by the step's number alone, and may repeat or miss samples",
                stacklevel=2,
            )
            return None
        return position

    def before_training(self) -> None:
        """Set the data's generators before `on_epoch_begin`, in which a callback may seed them."""
        position, draws, has_ended = self._position, self._draws, is_finished(self._trainer)
        # The ranks replay together, since a sampler may send its order from one to the others.
        is_behind = any(
            gather_object([bool(position and not has_ended and draws.is_behind(position))])
        )
        if not position:
            return
        is_over = position.is_spent or position.is_through(self._step)
        draws.replay_epochs(position, is_over=is_over or has_ended, is_behind=is_behind)
        if position.is_spent and position.is_closed:
            draws.resume(position, is_mid_epoch=False)
        if is_over:
            draws.warn_of_lists()

    @contextlib.contextmanager
    def epoch(self, arguments: dict[str, Any], *, has_own_skipping: bool) -> Iterator[None]:
        """Around `_run_epoch`, whose `arguments` this may change."""
        epoch, loader = arguments["epoch"], arguments["train_dataloader"]
        is_resumed = bool(self.start) and epoch == arguments["epochs_trained"]
        has_ended = is_resumed and is_finished(self._trainer)
        done = arguments["steps_trained_in_current_epoch"] if is_resumed else 0
        steps_done = done // self._trainer.args.gradient_accumulation_steps
        stored = self._position if done else None
        self._has_generators = self._must_replay = self._has_own_skipping = False
        if has_ended or (stored and stored.is_spent):
            self._trainer.control.should_training_stop = has_ended
            arguments["num_update_steps_per_epoch"] = steps_done  # Only the epoch's end is left.
        if is_read_again(loader):
            self._draws.watch("training", loader)
        if is_resumed:
            is_mid_epoch = bool(done) and steps_done != arguments["num_update_steps_per_epoch"]
            self._has_own_skipping = is_mid_epoch and has_own_skipping
            if self._has_own_skipping:
                self._draws.seed_order(epoch)  # What a subclass returns may have no `set_epoch`.
            if stored:
                self._draws.resume(stored, is_mid_epoch=is_mid_epoch)
            if not is_mid_epoch:
                self._load_generators()
            if not has_ended:
                self._draws.warn_of_resume(self._position, epoch, done if is_mid_epoch else 0)
        self._position = position = stored or self._new_position(loader, epoch, steps_done)
        if self.start and epoch and are_persistent(loader):
            start_unnoticed(loader)
            are_running = self._workers and self._workers.outlive_the_epoch
            if not (are_running or position.workers or has_ended):
                self._draws.warn_of_new_workers()
        position.is_closed = False
        with watching(loader, position, self._workers) as self._workers:
            yield

    def _new_position(self, loader: Any, epoch: int, steps_done: int) -> Position:
        last, at_start = self._position, Generators.now(self._draws.own)
        position = Position(self._batching, epoch, self._step - steps_done, at_start)
        # Workers of an epoch that was cut short have gone on past their last notes.
        if last and are_persistent(loader) and last.is_through(self._step):
            position.workers = last.workers
        return position

    def resumed_loader(self, skip: _Skip, loader: Any, done: int) -> Any:
        """Around a subclass's method. The resume is exact if that returns what `super()` gives."""
        if self._has_generators:  # Only the epoch's end is left, so there is nothing to skip.
            if self._workers:
                self._workers.outlive_the_epoch = False  # None will start.
            return []
        if not (self._has_own_skipping and self._position):
            return skip(loader, done)
        own = self._draws.own
        before = Generators.now(own)
        # A subclass may read the loader, and only Accelerate's calls `set_epoch` as it starts.
        if not isinstance(loader, DataLoaderAdapter):
            self._draws.announce(self._position.epoch)
        at_start, self._asked, self._skipping = Generators.now(own), (loader, done), None
        resumed = skip(loader, done)
        is_ours, self._asked, self._skipping = resumed is self._skipping, None, None
        self._has_own_skipping = not is_ours
        if is_ours:  # An unbroken run never calls the method, so undo what a look at a batch did.
            before.restore(own)
            for each in filter(are_persistent, (loader, resumed)):
                inner(each)._iterator = None
            return self._start_early(resumed, loader, done)
        if Generators.now(own) == at_start and hasattr(resumed, "set_epoch"):
            before.restore(own)  # The Trainer is about to make that call itself.
        return resumed

    def skip(self, stock_skip: _Skip, loader: Any, done: int) -> Any:
        """Beneath a subclass's method, which gets just what the stock one gives."""
        resumed = stock_skip(loader, done)
        if not self._has_own_skipping:
            return self._start_early(resumed, loader, done)
        if self._asked and loader is self._asked[0] and done == self._asked[1]:
            self._skipping = resumed
        return resumed

    def _start_early(self, resumed: Any, loader: Any, done: int) -> Any:
        """Make the stock loader start a few batches early, which `fetch` then drops."""
        position = self._position
        if self._workers:
            done = self._workers.batches_to_skip(done)
        elif position and self._step - 1 in position.at_fetch:
            self._must_replay = True
            done -= position.batches_to_replay(done)
        samplers = (getattr(inner(resumed), name, None) for name in ("batch_sampler", "sampler"))
        skipper = next((it for it in samplers if isinstance(it, SkipBatchSampler)), resumed)
        # Accelerate's sampler would skip only one rank's share, so read the batches and drop them.
        if is_dispatched(loader):
            skipper.skip_batches, skipper = 0, resumed
        skipper.skip_batches = done
        # `set_epoch` must reach what it does in an unbroken run, and not stop at the sampler that
        # skips. The loader inside Accelerate's still takes its batches from that one.
        if isinstance(resumed, DataLoaderAdapter) and position:
            resumed.batch_sampler, resumed.iteration = loader.batch_sampler, position.epoch
        if hasattr(loader, "set_epoch"):
            resumed.set_epoch = loader.set_epoch
        return resumed

    def fetch(self, batches: Iterator[Any], stock_fetch: Callable[[], Any]) -> Any:
        """One step's batches, as `get_batch_samples` returns them."""
        if position := self._position:
            own = self._draws.own
            if self._must_replay:
                self._must_replay = False
                position.replay(batches, self._step, own)
                own.restore(position.own_at_save)
                self._load_generators()
            position.note_fetch(self._step, own)
        if self._workers:
            self._workers.drop_surplus(batches)
        fetched = stock_fetch()
        if self._workers:
            self._workers.note_taken(len(fetched[0]))
        return fetched

    def load_generators_once(self, stock_load: Callable[[], None]) -> None:
        """The stock Trainer loads them only after its first fetch, and we may have done so."""
        if self._has_generators:
            return
        stock_load()
        if self._workers and self._position:
            self._draws.catch_up(self._position)
        if self._has_own_skipping:
            warn_of("the data, since get_resumed_dataloader skips or reads batches in its own way")
        self._draws.warn_of_lists()

    def _load_generators(self) -> None:
        assert self.start
        self._trainer._load_rng_state(str(self.start.folder))  # A subclass may load more.
        self._has_generators = True

    def before_evaluation(self, loader: Any) -> None:
        self._draws.watch("evaluation", loader)
        if self.start and are_persistent(loader) and self.start.has_evaluated:
            start_unnoticed(loader)

    def after_step(self) -> None:
        """The Trainer comes here a second time at an epoch's end."""
        if self._position and self._step == self._last_step:
            is_cut_short = self._trainer.control.should_training_stop
            self._position.close(self._step, is_cut_short=is_cut_short)
        self._last_step = self._step

    def position_to_save(self) -> Position | None:
        if position := self._position:
            position.is_spent |= self._trainer.control.should_epoch_stop
            position.workers = self._workers.generators() if self._workers else []
            self._draws.note_in(position)
        return position

    @property
    def _step(self) -> int:
        return int(self._trainer.state.global_step)
