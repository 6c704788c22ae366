"""The state of a Trainer's callbacks."""

import json
from typing import Any

from transformers import EarlyStoppingCallback
from transformers.trainer_callback import ExportableState


def clear_states(trainer: Any) -> None:
    """The stock save fails on a callback that is new, and never empties a class's list."""
    trainer.state.stateful_callbacks = {
        name: [] if len(found) > 1 else {} for name, found in _stateful(trainer).items()
    }


def restore_states(trainer: Any) -> None:
    """In place, so that callbacks keep their order and the user's references."""
    for name, callbacks in _stateful(trainer).items():
        stored = trainer.state.stateful_callbacks.get(name, [])
        # The stock Trainer appends to this list at every save.
        states = stored[-len(callbacks) :] if isinstance(stored, list) else [stored]
        for callback, state in zip(callbacks, states, strict=False):
            if callback is not trainer.control:
                _restore(callback, state)


def is_finished(trainer: Any) -> bool:
    """Whether it has taken its last step, or has stopped early."""
    return trainer.state.global_step >= trainer.state.max_steps or any(
        callback.early_stopping_patience_counter >= max(callback.early_stopping_patience, 1)
        for callback in trainer.callback_handler.callbacks
        if isinstance(callback, EarlyStoppingCallback)
    )


def _stateful(trainer: Any) -> dict[str, list[Any]]:
    by_class: dict[str, list[Any]] = {}
    for callback in (*trainer.callback_handler.callbacks, trainer.control):
        if isinstance(callback, ExportableState):
            by_class.setdefault(type(callback).__name__, []).append(callback)
    return by_class


def _restore(callback: Any, state: dict[str, Any]) -> None:
    # A callback may keep its progress in its constructor's arguments. Early stopping's are
    # settings, which users change in order to train on.
    arguments = state.get("args", {})
    is_settings = isinstance(callback, EarlyStoppingCallback)
    if not is_settings and arguments != json.loads(json.dumps(callback.state().get("args", {}))):
        vars(callback).update(vars(type(callback)(**arguments)))
    for name, value in state.get("attributes", {}).items():
        setattr(callback, name, value)
