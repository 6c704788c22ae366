"""What a checkpoint and a run should do, one call at a time, with nothing stored anywhere.

An *effect* maps a state to the states that can follow it, and to none if the call's answer is
impossible there. `is_hurt(number)` says whether damage was injected into that save.
"""

from itertools import combinations
from typing import NamedTuple

from .contents import loss_of
from .journal import OK, PINNED

MISSING, DAMAGED = "FileNotFoundError", "CorruptCheckpointError"


def perhaps(effect):
    return lambda state: [state, *effect(state)]


class Requires(NamedTuple):
    """The effect of a call that changes nothing."""

    holds: object

    def __call__(self, state):
        return [state] if self.holds(state) else []


class Model:
    """Has a method for each kind of call, which gives its effects."""

    initial = None

    def collect(self, call, is_hurt):
        return [Requires(lambda state: state == self.initial)] if call.outcome == MISSING else []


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
            is_rivals = Requires(lambda state: state not in (None, call.arguments["number"]))
            return [perhaps(commit), is_rivals]
        return [perhaps(commit)]

    def load(self, call, is_hurt):
        answers = {
            OK: lambda state: state == call.value,
            MISSING: lambda state: state is None,
            DAMAGED: lambda state: state is not None and is_hurt(state),
        }
        return [Requires(answers[call.outcome])] if call.outcome in answers else []


class RunState(NamedTuple):
    """A step is known by the number of its first save, which no other has."""

    steps: tuple = ()
    """In order, each as (step, saves). The last of the saves is what the step holds. There are
    several only after a rewind to that very step has replaced its contents, and has not gone on to
    delete the later ones."""
    pins: frozenset = frozenset()
    """Each as (holder, save)."""
    spared: frozenset = frozenset()
    scored: frozenset = frozenset()
    doubted: frozenset = frozenset()
    """The saves that a rewind has set out to replace, so that their losses may be outdated."""
    rescored: frozenset = frozenset()
    """Each as (save, the one that had replaced it when it was last scored, whose loss counts)."""

    @property
    def pinned(self):
        return {save for _, save in self.pins}

    def save_at(self, step):
        return dict(self.steps).get(step, [None])[0]

    def without(self, saves):
        return self._replace(steps=tuple(e for e in self.steps if e[1][0] not in saves))


class RunModel(Model):
    initial = RunState()

    def collect(self, call, is_hurt):
        return [Requires(lambda state: not state.steps)] if call.outcome == MISSING else []

    def __init__(self, keep_last=None, keep_every=None, keep_best=None, best_metric=None):
        self._last, self._every, self._best = keep_last, keep_every, keep_best

    def save_step(self, call, is_hurt):
        step, number, rewind = (call.arguments[name] for name in ("step", "number", "rewind"))

        def commit(state):
            for steps in _less_some_damaged(state.steps, is_hurt):
                earlier = [entry for entry in steps if entry[0] < step]
                if rewind or earlier == steps:
                    steps = [*earlier, (step, (number,))]
                    retired = self._retired(steps, state)
                    after = state._replace(steps=steps, spared=retired & state.pinned)
                    yield after.without(retired - state.pinned)

        def doubt(state):
            saves = {state.save_at(step)} - {None} if self._best else set()
            return [state._replace(doubted=state.doubted | saves)]

        def replace(state):
            steps = ((s, (*saves, number) if s == step else saves) for s, saves in state.steps)
            return doubt(state._replace(steps=tuple(steps)))

        def vanish(state):
            """Readers that may not commit it either list it only for as long as it is whole."""
            return [state.without({number})] if state.steps == ((step, (number,)),) else []

        if call.outcome == "ValueError":
            return [Requires(lambda state: not rewind and any(s >= step for s, _ in state.steps))]
        effects = [commit if call.outcome == OK else perhaps(commit)]
        if call.outcome == "PermissionError" and is_hurt(number):
            effects.append(perhaps(vanish))
        return effects + [perhaps(doubt), perhaps(replace)] * rewind

    def steps(self, call, is_hurt):
        def holds(state):
            return set(_sound(state.steps, is_hurt)) <= set(call.value) <= dict(state.steps).keys()

        if call.outcome == "ValueError":  # It points out an unlisted step, rather than return none.
            return [Requires(lambda state: not _sound(state.steps, is_hurt))]
        return [Requires(holds)] if call.outcome == OK else []

    def restore(self, call, is_hurt):
        wanted = call.arguments["step"]

        def is_found(state):
            if call.value is None:
                return not state
            step, number, _ = call.value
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

        def holds(state):
            if call.outcome == OK and call.value:
                step, number, is_scored = call.value
                if state.save_at(step) == number and is_scored != (number in state.scored):
                    return False
            return answers[call.outcome](state.steps)

        return [Requires(holds)] if call.outcome in answers else []

    def pin(self, call, is_hurt):
        step, holder = call.arguments["step"], call.arguments["holder"]

        def take(state):
            if (save := state.save_at(step)) is None:
                return []
            return [state._replace(pins=state.pins | {(holder, save)})]

        if call.outcome == MISSING:
            return [Requires(lambda state: state.save_at(step) is None)]
        return [take] if call.outcome == OK else [perhaps(take), *self.unpin(call, is_hurt)]

    def unpin(self, call, is_hurt):
        def release(state):
            return [
                self._keeping(state, {p for p in state.pins if p[0] != call.arguments["holder"]})
            ]

        return [release if call.outcome == OK else perhaps(release)]

    def expire(self, call, is_hurt):
        return [lambda state: [self._keeping(state, ())]]

    def score(self, call, is_hurt):
        def add(state):
            save, rescored = dict(state.pins).get(holder), dict(state.rescored)
            if save != number and any((s[0], s[-1]) == (save, number) for _, s in state.steps):
                rescored[save] = number
            scored = state.scored | {save}
            return [state._replace(scored=scored, rescored=frozenset(rescored.items()))]

        holder, number = call.arguments["holder"], call.arguments["number"]
        return [add if call.outcome == OK else perhaps(add)]

    def delete(self, call, is_hurt):
        step = call.arguments["step"]

        def remove(state):
            return [] if (save := state.save_at(step)) in state.pinned else [state.without({save})]

        if call.outcome == MISSING:
            return [Requires(lambda state: state.save_at(step) is None)]
        if call.outcome == PINNED:
            return [Requires(lambda state: state.save_at(step) in state.pinned)]
        return [remove if call.outcome == OK else perhaps(remove)]

    def _keeping(self, state, pins):
        """`state` once it has only these pins."""
        state = state._replace(pins=frozenset(pins))
        freed = state.spared - state.pinned
        state = state._replace(spared=state.spared - freed)
        return state.without(freed & self._retired(state.steps, state))

    def _retired(self, steps, state):
        if not (self._last or self._every or self._best):
            return frozenset()
        kept = list(steps[-(self._last or 1) :])
        doubted, rescored = state.doubted, dict(state.rescored)

        def loss(entry):
            return loss_of(rescored.get(entry[1][0], entry[1][0]))

        for own in (None, *doubted):
            rivals = [entry for entry in steps if entry[1][0] not in doubted - {own}]
            kept += sorted(rivals, key=loss)[: self._best or 0]
        kept += [entry for entry in steps if self._every and entry[0] % self._every == 0]
        return frozenset(entry[1][0] for entry in steps if entry not in kept)


def _sound(state, is_hurt):
    return [step for step, saves in state if not any(map(is_hurt, saves))]


def _less_some_damaged(state, is_hurt):
    """A save sets aside whichever damaged steps have been noticed."""
    damaged = dict(state).keys() - _sound(state, is_hurt)
    for count in range(len(damaged) + 1):
        for gone in combinations(damaged, count):
            yield [entry for entry in state if entry[0] not in gone]
