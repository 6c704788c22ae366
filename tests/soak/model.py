"""What a checkpoint and a run should do, one call at a time, with nothing stored anywhere.

An *effect* maps a state to the states that can follow it, and to none if the call's answer is
impossible there. `is_hurt(number)` says whether damage was injected into that save.
"""

from itertools import combinations

from .contents import loss_of
from .journal import OK

MISSING, DAMAGED = "FileNotFoundError", "CorruptCheckpointError"


def perhaps(effect):
    return lambda state: [state, *effect(state)]


def requires(holds):
    return lambda state: [state] if holds(state) else []


class Model:
    """Has a method for each kind of call, which gives its effects."""

    initial = None

    def collect(self, call, is_hurt):
        return [requires(lambda state: state == self.initial)] if call.outcome == MISSING else []


class CheckpointModel(Model):
    """The state is the number of the save that stands."""

    def save(self, call, is_hurt):
        def commit(state):
            may = call.arguments["overwrite"] or state is None
            return [call.arguments["number"]] if may else []

        if call.outcome == OK:
            return [commit]
        if call.outcome == "FileExistsError":
            # Its own may have landed unbeknown, but then a rival has replaced it since.
            is_rivals = requires(lambda state: state not in (None, call.arguments["number"]))
            return [perhaps(commit), is_rivals]
        return [perhaps(commit)]

    def load(self, call, is_hurt):
        answers = {
            OK: lambda state: state == call.value,
            MISSING: lambda state: state is None,
            DAMAGED: lambda state: state is not None and is_hurt(state),
        }
        return [requires(answers[call.outcome])] if call.outcome in answers else []


class RunModel(Model):
    """The state is the steps in order, each as (step, saves).

    The last of the saves is what the step holds. There are several only after a rewind to that
    very step has replaced its contents, and has not gone on to delete the later ones.
    """

    initial = ()

    def __init__(self, keep_last=None, keep_every=None, keep_best=None, best_metric=None):
        self._last, self._every, self._best = keep_last, keep_every, keep_best

    def save_step(self, call, is_hurt):
        step, number, rewind = (call.arguments[name] for name in ("step", "number", "rewind"))

        def commit(state):
            for steps in _less_some_damaged(state, is_hurt):
                earlier = [entry for entry in steps if entry[0] < step]
                if rewind or earlier == steps:
                    yield self._retained([*earlier, (step, (number,))])

        def replace(state):
            return [tuple((s, (*saves, number) if s == step else saves) for s, saves in state)]

        if call.outcome == "ValueError":
            return [requires(lambda state: not rewind and any(s >= step for s, _ in state))]
        effects = [commit if call.outcome == OK else perhaps(commit)]
        return effects + [perhaps(replace)] * rewind

    def steps(self, call, is_hurt):
        def holds(state):
            return set(_sound(state, is_hurt)) <= set(call.value) <= dict(state).keys()

        return [requires(holds)] if call.outcome == OK else []

    def restore(self, call, is_hurt):
        wanted = call.arguments["step"]

        def is_found(state):
            if call.value is None:
                return not state
            step, number = call.value
            is_right = step == wanted or all(s <= step for s in _sound(state, is_hurt))
            return is_right and dict(state).get(step, [None])[-1] == number

        def is_damaged(state):
            candidates = [entry for entry in state if wanted in (None, entry[0])]
            return candidates and not _sound(candidates, is_hurt)

        def is_missing(state):
            return wanted is not None and wanted not in _sound(state, is_hurt)

        answers = {OK: is_found, DAMAGED: is_damaged, MISSING: is_missing}
        # Beside a whole step that came too late for the index, a run without steps does not start.
        answers["ValueError"] = lambda state: not state
        return [requires(answers[call.outcome])] if call.outcome in answers else []

    def _retained(self, steps):
        if not (self._last or self._every or self._best):
            return tuple(steps)
        kept = steps[-(self._last or 1) :]
        kept += sorted(steps, key=lambda entry: loss_of(entry[1][0]))[: self._best or 0]
        kept += [entry for entry in steps if self._every and entry[0] % self._every == 0]
        return tuple(entry for entry in steps if entry in kept)


def _sound(state, is_hurt):
    return [step for step, saves in state if not any(map(is_hurt, saves))]


def _less_some_damaged(state, is_hurt):
    """A save sets aside whichever damaged steps have been noticed."""
    damaged = dict(state).keys() - _sound(state, is_hurt)
    for count in range(len(damaged) + 1):
        for gone in combinations(damaged, count):
            yield [entry for entry in state if entry[0] not in gone]
