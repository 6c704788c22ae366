"""The point of it all: a checkpoint is whole or absent, wherever its writer dies."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import tensorkeep

from ..faults import Faults
from .subject import Subject


class CheckpointContract:
    def test_a_checkpoint_comes_back_as_it_was_saved(self, subject: Subject) -> None:
        uri = subject.uri("checkpoint")
        weights = np.frombuffer(subject.large_content(), np.uint8)
        tensorkeep.save(uri, {"weights": weights, **state_at(1)})
        loaded = tensorkeep.load(uri)
        assert step_of(loaded) == 1
        assert np.array_equal(loaded["weights"], weights)

    def test_a_crash_while_creating_leaves_no_checkpoint_or_a_whole_one(
        self, subject: Subject
    ) -> None:
        faults = Faults()
        root = subject.uri_under(faults)
        uris = (f"{root}/{number}" for number in itertools.count())
        uri, steps = next(uris), []
        for crash in faults.crash_everywhere(lambda: tensorkeep.save(uri, state_at(1))):  # noqa: B023
            with _after(crash):
                try:
                    steps.append(step_of(tensorkeep.load(uri)))
                except FileNotFoundError:
                    steps.append(0)
                    tensorkeep.save(uri, state_at(2))  # The leftovers are in nobody's way.
                    assert step_of(tensorkeep.load(uri)) == 2
            uri = next(uris)
        assert set(steps) == {0, 1}

    def test_a_crash_while_overwriting_leaves_the_old_checkpoint_or_the_new(
        self, subject: Subject
    ) -> None:
        subject.needs("atomic_commit")
        faults = Faults()
        uri = f"{subject.uri_under(faults)}/checkpoint"
        tensorkeep.save(uri, state_at(1))
        steps = []
        for crash in faults.crash_everywhere(lambda: tensorkeep.save(uri, state_at(2))):
            with _after(crash):
                steps.append(step_of(tensorkeep.load(uri)))
                tensorkeep.save(uri, state_at(1))
        assert set(steps) == {1, 2}


def state_at(step: int) -> dict[str, Any]:
    return {"step": step, "layers": [np.full((50, 20), step, "f4"), np.full(7, step, "i8")]}


def step_of(state: dict[str, Any]) -> int:
    """The step that `state` is from, all of it."""
    step: int = state["step"]
    for loaded, saved in zip(state["layers"], state_at(step)["layers"], strict=True):
        np.testing.assert_array_equal(loaded, saved, strict=True)
    return step


@contextlib.contextmanager
def _after(crash: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f"After {crash}: {error}") from error
