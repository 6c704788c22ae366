"""The one way that a checkpoint is loaded, once it is open."""

import inspect
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...runtime.dtypes import RAGGED, Array, cast, dtype_named
from ...runtime.into.matching import Finisher, Matching
from ...runtime.into.misfits import Findings, Misfits
from ...runtime.into.outline import Load
from ...runtime.into.remedies import brief_remedy, remedy
from ...runtime.ranks import current_job
from ...runtime.scope import Scope, Scoped
from ...runtime.tree import Node, tensors_in
from ..format.boxes import boxes_of_range
from ..format.errors import add_to_message
from .source import Fill, ReadOptions, Source
from .targets import Placement, fills_of

_COMPARED_AT_ONCE = 1 << 21
_PARTLY_OVERWRITTEN = "The targets given as into= are partly overwritten."


def restore(
    source: Source,
    options: ReadOptions,
    placement: Placement,
    scope: Scope,
    *,
    into: Any = None,
    strict: bool = True,
) -> Any:
    """`load`, from a source that is already open."""
    try:
        scoped = scope.apply(source.tree)
    except ValueError as error:
        raise ValueError(f"Cannot load {source.location}: {error}") from error
    if into is not None:
        return _LoadInto(source, options, placement, scope, into, strict).run(scoped)
    _warn_of_unmatched("select", scoped.unmatched_select, source)
    _warn_of_unmatched("exclude", scoped.unmatched_exclude, source)
    _warn_of_unmatched("rename", scoped.unmatched_rename, source)
    tensors = list(dict.fromkeys(tensors_in(scoped.tree)))
    fills, finish = placement.allocate(source, tensors)
    source.read(fills, options)
    return source.build(scoped.tree, dict(zip(tensors, finish(), strict=True)))


@dataclass
class _LoadInto:
    """One load with `into=`."""

    source: Source
    options: ReadOptions
    placement: Placement
    scope: Scope
    target: Any
    strict: bool

    def run(self, scoped: Scoped) -> Any:
        source = self.source
        if scoped.unmatched_select:
            problem = _no_match("select", scoped.unmatched_select, source)
            raise ValueError(f"{problem}, so nothing was changed")
        try:
            matching, finish_targets = self._match(scoped.tree, self.scope)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Cannot load {source.location}: {error}") from error
        self._compare_values(matching)
        found = matching.findings()
        if lines := found.lines(strict=self.strict):
            problem = f"{source.location} does not fit into=, so nothing was changed:{lines}"
            raise ValueError(_paragraphs(problem, *self._advice(found, scoped)))
        fills, finish_fresh = self.placement.allocate(source, list(matching.fresh))
        in_place = [fill for pair in matching.landings for fill in fills_of(*pair)]
        source.check(sorted({fill.tensor for fill in in_place if fill.start is None}))
        try:
            source.read(fills + in_place, self.options)
            matching.fresh.update(zip(list(matching.fresh), finish_fresh(), strict=True))
            state = finish_targets()
            # A module that has load hooks judges its names only once they have run.
            found = matching.findings()
            if lines := found.lines(strict=self.strict):
                problem = f"{source.location} does not fit into=:{lines}"
                raise ValueError(_paragraphs(problem, remedy(source.tree, self.scope, found, None)))
        except BaseException as error:
            add_to_message(error, _PARTLY_OVERWRITTEN)
            raise
        self._warn_of_rest(matching, found, scoped)
        return state

    def _match(self, tree: Node, scope: Scope) -> tuple[Matching, Finisher]:
        load = Load(
            tree=tree,
            specs=self.source.specs,
            into=self.target,
            device=self.placement.device,
            is_whole=self.strict and scope.select is None and scope.exclude is None,
            renamed=scope.name_of,
        )
        matching = Matching(load, Misfits(scope, strict=self.strict))
        return matching, matching.run()

    def _compare_values(self, matching: Matching) -> None:
        """Settle the misfits that depend on stored values, before any target changes."""
        for pair in matching.narrowed:
            if not _fits(self.source, pair.tensor, pair.landing.dtype, self.options):
                spec = self.source.specs[pair.tensor]
                matching.misfits.add_narrowed(pair.name, spec, pair.landing)
        for first, second in matching.rivals:
            if not _are_equal(self.source, first.tensor, second.tensor, self.options):
                problem = f"and {second.name!r} differ, but their targets are tied"
                matching.misfits.add(first.name, problem)

    def _advice(self, found: Findings, scoped: Scoped) -> Iterator[str]:
        if scoped.unmatched_rename:
            yield f"{_no_match('rename', scoped.unmatched_rename, self.source)}."
        # A trial asks the targets for their state again, which may wait for ranks that never come.
        is_alone = not (job := current_job()) or job.size == 1
        yield remedy(self.source.tree, self.scope, found, self._try if is_alone else None)

    def _try(self, tree: Node, scope: Scope) -> Findings:
        matching, _ = self._match(tree, scope)
        self._compare_values(matching)
        return matching.findings()

    def _warn_of_rest(self, matching: Matching, found: Findings, scoped: Scoped) -> None:
        """Say what `strict=False` let pass, and which exclusions were of no use."""
        location = self.source.location
        if found.names:
            if matching.landings or matching.fresh or not (found.missing and found.unused):
                summary = f"{location} fits into= only in part:"
            else:
                summary = f"No tensor in {location} has a name that into= has, so none is loaded:"
            _warn(_paragraphs(summary + found.lines(), brief_remedy(found, self.scope)))
        if scoped.unmatched_exclude and self.scope.exclude:
            in_no_target = self.scope.exclude.unmatched(matching.misfits.excluded)
            unmatched = [p for p in scoped.unmatched_exclude if p in in_no_target]
            _warn_of_unmatched("exclude", unmatched, self.source)


def _paragraphs(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def _no_match(option: str, patterns: list[str], source: Source) -> str:
    return f"{option}={patterns!r:.500} matches no name in {source.location}"


def _warn_of_unmatched(option: str, patterns: list[str], source: Source) -> None:
    if patterns:
        _warn(_no_match(option, patterns, source))


def _warn(message: str) -> None:
    """Warn at the line of the user's program, whether that called `load` or a manager."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("tensorkeep."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def _are_equal(source: Source, first: int, second: int, options: ReadOptions) -> bool:
    """Whether two stored tensors have the same bits, reading a few MiB at a time if need be."""
    one, other = source.specs[first], source.specs[second]
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    if (fingerprint := source.fingerprint(first)) and fingerprint == source.fingerprint(second):
        return True
    is_ragged = one.dtype in RAGGED
    return all(
        a.tolist() == b.tolist() if is_ragged else a.tobytes() == b.tobytes()
        for a, b in _in_boxes(source, [first, second], options)
    )


def _fits(source: Source, tensor: int, dtype: np.dtype[Any], options: ReadOptions) -> bool:
    """Whether `dtype` can hold every value of a stored tensor."""
    with np.errstate(all="ignore"):
        return all(
            np.array_equal(cast(narrow := cast(values, dtype), values.dtype), values)
            and np.array_equal(narrow < 0, values < 0)  # Or -1 would pass as an unsigned number.
            for (values,) in _in_boxes(source, [tensor], options)
        )


def _in_boxes(source: Source, tensors: list[int], options: ReadOptions) -> Iterator[list[Array]]:
    """The values of tensors of one dtype and shape, side by side, a few MiB at a time."""
    spec, options = source.specs[tensors[0]], ReadOptions(verify=options.verify)
    total = math.prod(spec.shape)
    for begin in range(0, total, _COMPARED_AT_ONCE):
        for box in boxes_of_range(spec.shape, begin, min(begin + _COMPARED_AT_ONCE, total)):
            arrays = [np.empty(box.shape, dtype_named(spec.dtype)) for _ in tensors]
            fills = zip(tensors, arrays, strict=True)
            source.read([Fill(tensor, array, box.start) for tensor, array in fills], options)
            yield arrays
