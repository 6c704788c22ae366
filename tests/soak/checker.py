"""Judging a history: each answer needs its cause, and all must fit the model in some order."""

import errno
import re
from functools import cache, partial
from typing import NamedTuple

from . import denials
from .journal import KILLED, OK, PINNED
from .model import DAMAGED, MISSING, Requires
from .worker import MIRROR_WRITES, WRITES

_ANSWERS = {
    "save": {"FileExistsError"},
    "save_step": {"ValueError"},
    "collect": {MISSING},
    "load": {MISSING, DAMAGED},
    "restore": {MISSING, DAMAGED},
    "pin": {MISSING},
    "delete": {MISSING, PINNED},
    "trim_mirror": {MISSING},
}
_UNSETTLED = {KILLED, "DeadlineExceededError", "PermissionError", "OSError"}


class _Event(NamedTuple):
    end: float
    start: int
    call: object
    effect: object


def violations(history, model, contents):
    """What is wrong with `history`, as sentences."""
    for call in history.calls:
        if call.outcome in _UNSETTLED and call.start < history.calm:
            call.end = history.calm  # Its requests may land at any time until then.
    wrong = [call for call in history.calls if not _has_cause(call, history)]
    found = [f"Nothing explains: {call}\n      {call.origin}" for call in wrong]
    if not found and (call := _first_misfit(_events(history, model, contents), model.initial)):
        found.append(f"No order of the calls allows: {call}")
    return found


def _has_cause(call, history):
    faults = {kind for line, kind in history.faults if line < call.end}
    excuses = [text for text in call.warnings if text.startswith("Unused files remain")]
    excuses += call.value if call.name == "collect" and call.outcome == OK else []
    if not all(_names_a_fault(excuse, call, history, faults) for excuse in excuses):
        return False
    warnings = [
        text
        for text in call.warnings
        if text not in excuses and not _points_out_only(_late_steps(call, history), text)
    ]
    if warnings and not _damage_before(call, history):
        return False
    if call.outcome == "ValueError" and call.name in ("restore", "steps"):
        excusable = _late_steps(call, history) | _stranded_steps(call, history)
        return _points_out_only(excusable, call.value)
    if call.outcome == "ValueError":
        return call.name == "save_step" and "whose latest step is" in call.value
    if call.outcome == "FileExistsError" and call.name == "sync":
        return "--overwrite" in call.value and _may_have_diverged(call, history)
    if call.outcome == "FileExistsError":
        return call.name == "save" and not call.arguments["overwrite"]
    if call.outcome == OK or call.outcome in _ANSWERS.get(call.name, ()):
        return True
    if call.outcome == "PermissionError" and _needed_what_was_denied(call, history):
        return True
    if call.start > history.calm:
        return False
    rivals = {"sync": WRITES | MIRROR_WRITES, "trim_mirror": MIRROR_WRITES}.get(call.name, WRITES)
    others = [other for other in history.calls if other is not call and other.name in rivals]
    has_rival = any(other.start < call.end and call.start < other.end for other in others)
    is_cancelled = call.name in ("save", *MIRROR_WRITES) and f"[Errno {errno.ECANCELED}]" in str(
        call.value
    )
    causes = {
        KILLED: not call.faults.isdisjoint({"kill", "kill in a commit"}),
        "FileChangedError": has_rival,
        "DeadlineExceededError": "://" in str(call.value),
        "PermissionError": "denial" in faults
        or (denials.READ_ONLY in faults and call.name in WRITES),
        "OSError": "Injected" in str(call.value) or (is_cancelled and has_rival),
    }
    return causes.get(call.outcome, False)


def _may_have_diverged(call, history):
    """A mirror that is ahead of its source, after a deletion there, is refused."""
    return any(other.name == "delete" and other.start < call.end for other in history.calls)


def _names_a_fault(excuse, call, history, faults):
    """Whether the reason for which dead files were left in place is one that we gave."""
    if "Injected" in excuse:
        return True
    symptoms = {
        denials.READ_ONLY: "Permission denied",
        "denial": "403|denied|AccessDenied",
        "error reply": "kept failing",
    }
    seen = [symptom for kind, symptom in symptoms.items() if kind in faults]
    return call.start < history.calm and any(re.search(symptom, excuse) for symptom in seen)


def _needed_what_was_denied(call, history):
    """Reading needs no right to write, and saving none to delete or to list uploads."""
    if call.name == "collect":
        return not call.faults.isdisjoint(denials.KINDS)
    return call.name in WRITES | MIRROR_WRITES and denials.SAVE in call.faults


def _points_out_only(folders, text):
    """Whether `text` is about whole steps that the index lacks, and these are among `folders`."""
    match = re.match(r"The index of \S+ does not list ([^;]+);", text)
    return bool(match) and set(match[1].split(", ")) <= folders


def _late_steps(call, history):
    """The folders of the saves before `call` whose shards came late."""
    sent = history.late_shards.values()
    saves = _saves_before(call, history)
    return {_folder_of(save) for save in saves if any(save.start < n < save.end for n in sent)}


def _stranded_steps(call, history):
    """Those of the killed rewinds and overtaken saves, which may lie whole behind a listed step."""
    saves = _saves_before(call, history)

    def was_overtaken(save):
        later = (other for other in saves if other.arguments["step"] > save.arguments["step"])
        return any(save.start < other.end for other in later)

    killed = (save for save in saves if save.outcome == KILLED)
    return {_folder_of(save) for save in killed if save.arguments["rewind"] or was_overtaken(save)}


def _saves_before(call, history):
    return [save for save in history.calls if save.name == "save_step" and save.start < call.end]


def _folder_of(save):
    return f"step_{save.arguments['step']}"


def _damage_before(call, history):
    return [other for other in history.calls if other.name == "damage" and other.start < call.end]


def _events(history, model, contents):
    marks_of = cache(contents.marks)

    def is_hurt(marks, number):
        return not marks.isdisjoint(marks_of(number))

    events = []
    for call in history.calls:
        if rule := getattr(model, call.name, None):
            marks = {mark for damage in _damage_before(call, history) for mark in damage.value}
            effects = rule(call, partial(is_hurt, marks))
            events += [_Event(call.end, call.start, call, effect) for effect in effects]
    return sorted(events, key=lambda event: event.end)


def _first_misfit(events, initial):
    """Search for an order of instants, each within its call, that the model allows.

    Returns None if there is one, and else the call at which the longest attempt got stuck.
    """
    everything = tuple(range(len(events)))
    stack, seen, furthest = [(everything, initial)], set(), 0
    while stack:
        left, state = stack.pop()
        if not left:
            return None
        furthest = max(furthest, left[0])
        ready = [at for at in reversed(left) if events[at].start <= events[left[0]].end]
        # An answer that fits now changes nothing, so taking it first rules out no order.
        fitting = [at for at in ready if _fits(events[at].effect, state)]
        for at in fitting[:1] or ready:
            following = set(events[at].effect(state))
            # Doing nothing can wait until the call ends.
            if at != left[0] and not fitting and events[at].call.outcome in _UNSETTLED:
                following.discard(state)
            rest = tuple(other for other in left if other != at)
            fresh = {(rest, after) for after in following} - seen
            seen |= fresh
            stack += sorted(fresh, key=lambda pair: pair[1] == state)
    return events[furthest].call


def _fits(effect, state):
    return isinstance(effect, Requires) and effect.holds(state)
