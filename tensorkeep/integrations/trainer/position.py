"""Where a Trainer is in its data, and how to get back there.

Loading data draws from the same generators as dropout does, and runs one batch ahead of training.
So the generators' state at a save is not enough: a resume also needs the state with which the
epoch was shuffled, and the state with which the batch that was read ahead was made.
"""

import random
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, TypeAlias

import numpy as np
import torch
from msgspec import Meta, MsgspecError, Struct, field, msgpack

from ...checkpoint.format.errors import CorruptCheckpointError
from .own_generators import REFUSALS, OwnGenerators, States, as_state, check_states

_Count: TypeAlias = Annotated[int, Meta(ge=0)]
_Size: TypeAlias = Annotated[int, Meta(ge=1)]
_Offset: TypeAlias = Annotated[int, Meta(ge=0, le=624)]
"""NumPy trusts this index into its generator's key."""


class Generators(Struct, frozen=True):
    """The state of the host's global random generators, and of those that the data holds."""

    python: tuple[int, tuple[int, ...], float | None]
    numpy: tuple[str, list[int], _Offset, int, float]
    pytorch: bytes
    own: States = field(default_factory=dict)

    @classmethod
    def now(cls, own: OwnGenerators | None = None) -> "Generators":
        name, key, *rest = np.random.get_state()
        numpy: Any = (name, np.asarray(key).tolist(), *rest)
        pytorch = torch.get_rng_state().numpy().tobytes()
        return cls(random.getstate(), numpy, pytorch, own.states() if own else {})

    def restore(self, own: OwnGenerators | None = None) -> None:
        if own:
            own.restore(self.own)
        random.setstate(self.python)
        np.random.set_state(self.numpy)  # type: ignore[arg-type]
        torch.set_rng_state(as_state(self.pytorch))

    def check(self) -> None:
        """Raise what `restore` would, and change no global generator."""
        random.Random().setstate(self.python)
        np.random.RandomState().set_state(self.numpy)  # type: ignore[arg-type]
        torch.Generator().set_state(as_state(self.pytorch))
        check_states(self.own)


class Position(Struct):
    """One rank's place in its data."""

    batching: tuple[_Count | None, _Size, _Size]
    """Batches in an epoch, batches in a step, and ranks. With others, the place means nothing."""
    epoch: _Count
    first_step: _Count
    """The global step at which the epoch began."""
    at_start: Generators
    at_fetch: dict[int, Generators] = field(default_factory=dict)
    """By global step, just before the next step's batches were fetched. Only the last two stay."""
    is_closed: bool = False
    """Whether the evaluation and the callbacks of the epoch's end have run."""
    is_spent: bool = False
    """Whether the next step belongs to the next epoch."""
    workers: list[Generators] = field(default_factory=list)
    """Those of the loader's processes, after the epoch or its last whole round of batches."""
    own_at_save: States = field(default_factory=dict)
    """The Trainer itself saves the global generators."""
    drawing: set[str] = field(default_factory=set)
    """Whose persistent workers have drawn at random: "training", "evaluation", or neither."""
    digests: dict[str, int] = field(default_factory=dict)
    """Of the data's lists, at the save."""
    new_samplers: int | None = None
    """Their digest before the run's first epoch."""

    @classmethod
    def decode(cls, data: bytes, uri: Any) -> "Position":
        try:
            position = msgpack.decode(data, type=cls)
            for generators in (position.at_start, *position.at_fetch.values(), *position.workers):
                generators.check()
            check_states(position.own_at_save)
        except (MsgspecError, *REFUSALS) as error:
            problem = f"its place in the data cannot be restored: {error!s:.200}"
            raise CorruptCheckpointError(uri, problem) from None
        return position

    def note_fetch(self, step: int, own: OwnGenerators) -> None:
        kept = {at: state for at, state in self.at_fetch.items() if at == step - 1}
        self.at_fetch = kept | {step: Generators.now(own)}

    def is_through(self, step: int) -> bool:
        """Whether the epoch is known to have no batch left after `step`."""
        length, per_step, _ = self.batching
        return length is not None and (step - self.first_step) * per_step >= length

    def close(self, step: int, *, is_cut_short: bool) -> None:
        self.is_spent |= self.is_through(step) or not is_cut_short
        self.is_closed = True

    def batches_to_replay(self, done: int) -> int:
        """The last step's batches, and one before them that makes the loader read ahead."""
        return min(done, self.batching[1] + 1)

    def replay(self, batches: Iterator[Any], step: int, own: OwnGenerators) -> None:
        """Fetch those batches again, so that the loader holds what it held after `step`."""
        per_step = self.batching[1]
        if step - self.first_step > 1:
            next(batches, None)
        self.at_fetch[step - 1].restore(own)
        for _ in islice(batches, per_step):
            pass
