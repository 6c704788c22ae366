"""The methods with which a Trainer saves to a run, and resumes from one.

The Trainer still goes through its own save and resume, and so do the methods that a subclass
overrides. We wrap the trainer's class from both sides. `_Below` keeps the stock methods from
writing or reading tensors, so that a `checkpoint-N` folder gets only small files. `_Above` stores
those as a step's side files, with the tensors, and puts them in a folder again to resume.
Whatever concerns the place in the data is passed on to a `Cursor`.
"""

import contextlib
import dataclasses
import inspect
import json
import numbers
import signal
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import gather_object
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel

from ...checkpoint.api import load
from ...checkpoint.format.errors import CorruptCheckpointError
from ...checkpoint.run.manager import CheckpointManager
from . import callbacks, folders
from .cursor import Cursor
from .run import Start, TrainerRun, best_metric, step_in
from .side_files import SideFiles
from .weights import Weights


def attach(trainer: Any, run: TrainerRun, handle_sigterm: bool | None) -> None:
    if not isinstance(trainer, _Above):
        kind = type(trainer)
        bases = (_Above, _Below) if kind is transformers.Trainer else (_Above, kind, _Below)
        trainer.__class__ = type(kind.__name__, bases, {"__module__": kind.__module__})
    trainer._tensorkeep = _Attachment(run, handle_sigterm, Cursor(trainer))


@dataclasses.dataclass
class _Attachment:
    """All that we keep on a trainer."""

    run: TrainerRun
    handle_sigterm: bool | None
    cursor: Cursor
    scratch: Path | None = None
    """Set during `train`."""
    listener: CheckpointManager | None = None
    start: Start | None = None
    has_loaded: bool = False
    is_saving: bool = False
    is_preempted: bool = False
    has_saved: bool = False
    evaluation: tuple[int, dict[str, float]] = (-1, {})
    side_files: SideFiles = dataclasses.field(default_factory=SideFiles)
    weights: Weights | None = None


class _Preempted(BaseException):
    """Leaves an epoch without the evaluation and the save that the Trainer makes at its end."""


class _Renamed(Exception):
    """Saving gave the weights other names, which the stock resume would pass over."""


if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = transformers.Trainer


class _Below(_Trainer):  # type: ignore[misc]
    """What a subclass reaches through `super()`."""

    _tensorkeep: _Attachment

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        start = self._tensorkeep.start  # A subclass's `train` may not have passed it on.
        folder = resume_from_checkpoint or (start and str(start.folder))
        return super().train(folder, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if _is_staging(self, output_dir):
            self._save(output_dir)  # The stock method would first gather FSDP's shards.
        else:
            super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not _is_staging(self, output_dir):
            super()._save(output_dir, state_dict)
        elif self.args.should_save:
            _weights(self).write_configs(_folder(self))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not _is_staging(self, output_dir):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        try:
            if not _is_copy(self, resume_from_checkpoint):
                super()._load_from_checkpoint(resume_from_checkpoint, model)
        except _Renamed:
            _weights(self).load_converting(resume_from_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if _is_copy(self, checkpoint):
            return
        is_sharded = checkpoint and Path(checkpoint, "optimizer_0").is_dir()
        if is_sharded and isinstance(self.model, FullyShardedDataParallel):
            # Accelerate loads only the moments that exist, and a new optimizer has none until this.
            get_optimizer_state_dict(self.model, _training_state(self)["optimizer"])
        super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        run, state = self._tensorkeep.run, self.state
        wanted = step_in(state.best_model_checkpoint)
        step = gather_object([run.best_left(wanted)])[0]  # The ranks must not choose apart.
        if step != wanted:
            instead = "the last weights" if step is None else f"step {step}, the best that is left"
            warnings.warn(
                f"The best step, {wanted}, was deleted or outscored from outside, so the model "
                f"has {instead}",
                stacklevel=2,
            )
        if step is None:
            state.best_model_checkpoint = None
            return
        found, metric = run.manager.restore(step=step, exclude="*"), best_metric(self.args)
        assert found and metric
        _weights(self).load(found.uri)
        if step != wanted:
            state.best_model_checkpoint, state.best_global_step = str(run.place_of(step)), step
            state.best_metric = found.metrics[metric]

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        if self._tensorkeep.start and load_result.missing_keys and load_result.unexpected_keys:
            raise _Renamed
        super()._issue_warnings_after_load(load_result)

    def _load_callback_state(self) -> None:
        callbacks.restore_states(self)  # The stock Trainer does so only if its arguments ask.

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return self._tensorkeep.cursor.skip(super().get_resumed_dataloader, dataloader, num_batches)


class _Above:
    """What is called before any subclass."""

    _tensorkeep: _Attachment

    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (args[0] if args else kwargs.get("trial")) is not None:
            raise ValueError("The trials of a hyperparameter search cannot share one run's URI")
        inner = super().train  # type: ignore[misc]
        # The Trainer loads in stages, and cannot turn to an earlier step between them. A lone
        # process can begin again if it meets damage. Ranks cannot, so they verify a step first.
        if self.args.world_size == 1 and resume_from_checkpoint in (None, True):
            try:
                return _train(self, inner, resume_from_checkpoint, args, kwargs, verify=False)
            except CorruptCheckpointError:
                if self._tensorkeep.has_loaded:
                    raise
            if hook := getattr(self, "neftune_hook_handle", None):
                hook.remove()  # Each call of `train` adds one, and two would double the noise.
        return _train(self, inner, resume_from_checkpoint, args, kwargs, verify=True)

    def _load_from_checkpoint(
        self: Any, resume_from_checkpoint: str, *args: Any, **kwargs: Any
    ) -> None:
        own, inner = self._tensorkeep, super()._load_from_checkpoint  # type: ignore[misc]

        def load_from(start: Start) -> None:
            if start.is_step:
                _weights(self).load(start.place.uri)
            inner(str(start.folder), *args, **kwargs)

        if not (own.scratch and own.start):
            inner(resume_from_checkpoint, *args, **kwargs)
            return
        # The best checkpoint of a run that we take over must outlive the disk that it is on.
        if (metric := best_metric(self.args)) and (
            best := own.run.best_elsewhere(own.start, own.scratch)
        ):
            load_from(best)
            _weights(self).write_configs(configs := Path(tempfile.mkdtemp(dir=own.scratch)))
            files = folders.read(configs) | own.side_files.of_processor(self)
            files[folders.STATE] = json.dumps(best.state).encode()
            metrics = {metric: own.start.state["best_metric"]}
            state = _weights(self).to_save()
            own.run.save(best.step, state, resumable=False, metrics=metrics, files=files)
            own.run.manager.wait()
        load_from(own.start)

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        start, run = self._tensorkeep.start, self._tensorkeep.run
        # Only by now does the run have the best weights of one that FSDP takes over.
        if start and (best := start.best_step) is not None:
            is_kept = best in run.manager.steps()
            is_named = is_kept or self.args.load_best_model_at_end  # That takes the next best.
            self.state.best_model_checkpoint = str(run.place_of(best)) if is_named else None
            if not is_kept:
                warnings.warn(f"The best step so far, {best}, is gone or damaged", stacklevel=2)
        if _is_copy(self, checkpoint) and start.has_optimizer:
            # The model is not loaded again. It gives each moment the name of its parameter.
            into = _training_state(self) | {"model": _weights(self).model}
            load(start.place.uri, into=into, exclude=_weights(self).subtrees)
        elif _is_copy(self, checkpoint) and not callbacks.is_finished(self):
            warnings.warn(
                f"{start.place} was saved with save_only_model, so the optimizer and the learning "
                "rate's schedule start afresh",
                stacklevel=2,
            )
        super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        self._tensorkeep.has_loaded = True

    def set_initial_training_values(self: Any, args: Any, dataloader: Any, *rest: Any) -> Any:
        self._tensorkeep.cursor.follow(dataloader, args)
        return super().set_initial_training_values(args, dataloader, *rest)  # type: ignore[misc]

    def _init_training_state(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = self._tensorkeep
        epochs, batches = super()._init_training_state(*args, **kwargs)  # type: ignore[misc]
        if own.start:
            own.evaluation = own.start.step, own.start.metrics
        return own.cursor.locate(epochs, batches)

    def _run_epoch(self: Any, **kwargs: Any) -> None:
        try:
            with self._tensorkeep.cursor.epoch(kwargs, has_own_skipping=_has_own_skipping(self)):
                super()._run_epoch(**kwargs)  # type: ignore[misc]
        except _Preempted:
            if not _returns_when_preempted(self):
                raise
            self.control.should_training_stop = True

    def get_resumed_dataloader(self: Any, dataloader: Any, num_batches: int) -> Any:
        inner = super().get_resumed_dataloader  # type: ignore[misc]
        return self._tensorkeep.cursor.resumed_loader(inner, dataloader, num_batches)

    def get_batch_samples(self: Any, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        inner = partial(super().get_batch_samples, epoch_iterator, *args, **kwargs)  # type: ignore[misc]
        return self._tensorkeep.cursor.fetch(epoch_iterator, inner)

    def _load_rng_state(self: Any, checkpoint: str | None) -> None:
        inner = partial(super()._load_rng_state, checkpoint)  # type: ignore[misc]
        self._tensorkeep.cursor.load_generators_once(inner)

    def get_eval_dataloader(self: Any, *args: Any, **kwargs: Any) -> Any:
        loader = super().get_eval_dataloader(*args, **kwargs)  # type: ignore[misc]
        self._tensorkeep.cursor.before_evaluation(loader)
        return loader

    def _determine_best_metric(self: Any, metrics: Any, *args: Any, **kwargs: Any) -> Any:
        numeric = {k: float(v) for k, v in (metrics or {}).items() if isinstance(v, numbers.Real)}
        self._tensorkeep.evaluation = self.state.global_step, numeric
        return super()._determine_best_metric(metrics, *args, **kwargs)  # type: ignore[misc]

    def _maybe_log_save_evaluate(self: Any, *args: Any, **kwargs: Any) -> None:
        own, step = self._tensorkeep, self.state.global_step
        own.cursor.after_step()
        own.has_saved, evaluation = False, own.evaluation
        own.is_preempted = bool(own.listener and own.listener.should_stop())
        super()._maybe_log_save_evaluate(*args, **kwargs)  # type: ignore[misc]
        if own.is_preempted and not own.has_saved:
            self._save_checkpoint(self.model_wrapped, None)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
        # A step can be saved before its epoch's evaluation, and retention needs the metrics.
        is_late = own.evaluation is not evaluation and own.run.last_step == step
        is_ranked = own.run.ranks_steps or self.state.best_global_step == step
        if is_late and is_ranked and not own.has_saved:
            self._save_checkpoint(self.model_wrapped, None)
        own.side_files.unstage()
        if own.is_preempted:
            raise _Preempted

    def _save_checkpoint(self: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        own, step, folder = self._tensorkeep, self.state.global_step, _folder(self)
        if self.args.should_save:
            folders.clear(folder)
            folder.mkdir(parents=True, exist_ok=True)
        self.accelerator.wait_for_everyone()
        best = self.state.best_model_checkpoint
        callbacks.clear_states(self)
        own.is_saving = True
        try:
            with _no_rotation(self.args):
                super()._save_checkpoint(model, trial, *args, **kwargs)  # type: ignore[misc]
        finally:
            own.is_saving = False
        is_best = self.state.best_global_step == step
        self.state.best_model_checkpoint = str(own.run.place_of(step)) if is_best else best
        files = own.side_files.gather(self, folder, own.cursor.position_to_save())
        state = _weights(self).to_save()
        if not self.args.save_only_model:
            state |= _training_state(self)
        metrics = own.evaluation[1] if own.evaluation[0] == step else None
        # After a best evaluation that was not saved, the Trainer holds on to the best before it.
        # A step that beats only that one must not take its place in retention.
        kept = step_in(self.state.best_model_checkpoint)
        must_stay = self.args.load_best_model_at_end or not own.run.has_own_best
        if must_stay and own.run.ranks_steps and kept not in (None, self.state.best_global_step):
            metrics = None
        own.run.save(step, state, metrics=metrics, files=files, overlap=_may_overlap(self))
        own.has_saved = True
        if not own.scratch:
            own.run.manager.wait()
            own.side_files.unstage()

    def _finalize_training(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._tensorkeep.run.manager.wait()
        with _no_rotation(self.args):
            return super()._finalize_training(*args, **kwargs)  # type: ignore[misc]


def _train(
    trainer: Any, inner: Callable[..., Any], asked: Any, args: Any, kwargs: Any, *, verify: bool
) -> Any:
    own = trainer._tensorkeep
    own = trainer._tensorkeep = _Attachment(own.run, own.handle_sigterm, Cursor(trainer))
    with contextlib.ExitStack() as stack:
        own.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory("-tensorkeep")))
        stack.callback(setattr, own, "scratch", None)
        own.start = own.cursor.start = own.run.start(asked, own.scratch, verify=verify)
        own.has_loaded = not own.start
        if len(steps := set(gather_object([own.start and own.start.step]))) > 1:
            raise ValueError(f"The ranks see different checkpoints, at the steps {steps}")
        is_main = threading.current_thread() is threading.main_thread()
        if own.handle_sigterm or (own.handle_sigterm is None and is_main):
            own.listener = stack.enter_context(
                CheckpointManager(
                    own.run.root.uri, handle_sigterm=True, collective=trainer.args.world_size > 1
                )
            )
        if own.start:  # One more evaluation would count against early stopping's patience.
            stack.enter_context(_setting(trainer.args, "eval_on_start", False))
            stack.enter_context(_after_train_begin(trainer, own.cursor.before_training))
        folder = own.start and str(own.start.folder)
        if args:
            args = (folder, *args)
        elif folder and inspect.signature(inner).parameters:
            kwargs = kwargs | {"resume_from_checkpoint": folder}
        with own.run.manager:
            stack.callback(own.side_files.unstage)
            with contextlib.suppress(_Preempted):
                output = inner(*args, **kwargs)
        # The signal may also have come after the last step.
        own.is_preempted |= bool(own.listener and own.listener.should_stop())
    if own.is_preempted and not _returns_when_preempted(trainer):
        if callable(signal.getsignal(signal.SIGTERM)):
            signal.raise_signal(signal.SIGTERM)  # For the program's own handler.
        raise SystemExit(128 + signal.SIGTERM)
    return output


def _folder(trainer: Any) -> Path:
    return Path(trainer._get_output_dir(trial=None), f"checkpoint-{trainer.state.global_step}")


def _is_staging(trainer: Any, output_dir: str | None) -> bool:
    """Whether this is the folder of the step being saved. A subclass may also export elsewhere."""
    return bool(trainer._tensorkeep.is_saving and Path(output_dir or "") == _folder(trainer))


def _is_copy(trainer: Any, folder: str | None) -> bool:
    """Whether this is our copy of a step's side files, and not a stock checkpoint."""
    scratch = trainer._tensorkeep.scratch
    return bool(folder and Path(folder).parent == scratch)


def _weights(trainer: Any) -> Weights:
    own = trainer._tensorkeep
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if isinstance(trainer.model, FullyShardedDataParallel):
        model = trainer.model  # Only the wrapper knows what its flat parameters hold.
    if not (own.weights and own.weights.model is model):
        own.weights = Weights(model)
    return own.weights  # type: ignore[no-any-return]


def _training_state(trainer: Any) -> dict[str, Any]:
    optimizer = trainer.optimizer
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return {"optimizer": optimizer, "scheduler": trainer.lr_scheduler}


def _may_overlap(trainer: Any) -> bool:
    """Whether the next step may begin before the snapshot is copied.

    A write to the weights by anything but the optimizer's step could fail such a save, or go
    unseen if it is through a raw address. So all that runs between two steps must be known.
    """
    own = trainer._tensorkeep
    if own.is_preempted or trainer.control.should_training_stop or not own.scratch:
        return False
    actors = [trainer, _training_state(trainer)["optimizer"], *trainer.callback_handler.callbacks]
    modules = list(trainer.model.modules())
    known = ("torch.", "transformers.", "peft.", "bitsandbytes.nn.")
    return (
        all(type(actor).__module__.startswith(known) for actor in (*actors, *modules))
        and not any(getattr(module, "max_norm", None) for module in modules)
        and not any(hasattr(module, "_orig_mod") for module in modules)
        and not trainer.args.torch_compile
    )


@contextlib.contextmanager
def _setting(args: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(args, name)
    setattr(args, name, value)
    try:
        yield
    finally:
        setattr(args, name, before)


@contextlib.contextmanager
def _after_train_begin(trainer: Any, action: Callable[[], None]) -> Iterator[None]:
    """Act once every callback's `on_train_begin` has run. The Trainer has no method for that."""
    begin = trainer.callback_handler.on_train_begin

    def on_train_begin(*args: Any, **kwargs: Any) -> Any:
        control = begin(*args, **kwargs)
        action()
        return control

    trainer.callback_handler.on_train_begin = on_train_begin
    try:
        yield
    finally:
        del trainer.callback_handler.on_train_begin


def _no_rotation(args: Any) -> contextlib.AbstractContextManager[None]:
    """The stock Trainer would count our small folders, and delete whole checkpoints for them."""
    return _setting(args, "save_total_limit", None)


def _has_own_skipping(trainer: Any) -> bool:
    holders = (trainer, *type(trainer).__mro__)
    others = (each for each in holders if each not in (_Above, _Below, transformers.Trainer))
    return any("get_resumed_dataloader" in vars(each) for each in others)


def _returns_when_preempted(trainer: Any) -> bool:
    """Unless the program expects otherwise, it must not go on as if training had finished."""
    return bool(trainer._tensorkeep.handle_sigterm or trainer.args.enable_jit_checkpoint)
