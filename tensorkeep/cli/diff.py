"""`tensorkeep diff`."""

import math
from itertools import chain
from typing import Any

from ..checkpoint.run.aliases import open_current
from ..checkpoint.tools.comparing import Change, Comparison, compare_entries, compare_sources
from ..checkpoint.tools.outline import named_values, names_in, no_match
from ..filesystem.location import locate
from ..runtime.table import Spec
from . import wording
from .checkpoints import metered, selection_of, spec_report
from .problems import Status
from .terminal import Cell, Line, Style, show, show_json, show_table
from .wording import natural


def diff(
    a: str,
    b: str,
    /,
    *,
    select: list[str] | None = None,
    metadata: bool = False,
    json: bool = False,
) -> Status:
    """List what was added, removed and changed between two checkpoints.

    They may be in different formats. Tensors with equal checksums are not read. Exits with 1 if
    there is a difference.

    Args:
        a: The checkpoint to compare from.
        b: The checkpoint to compare to.
        select: Only the names that match this pattern, such as 'encoder*'. Repeatable.
        metadata: Compare their metadata instead of their contents.
        json: Report as JSON.
    """
    selection = selection_of(select)
    with open_current(locate(a)) as first, open_current(locate(b)) as second:
        trees = (first.metadata, second.metadata) if metadata else (first.tree, second.tree)
        if selection and (unmatched := selection.unmatched(chain(*map(names_in, trees)))):
            raise no_match("either checkpoint", unmatched)
        if metadata:
            before, after = (named_values(tree, selection) if tree[1] else {} for tree in trees)
            found = compare_entries(before, after, {})
        else:
            with metered("Comparing") as meter:
                found = compare_sources(first, second, selection, meter)
    (_show_report if json else _show)(found)
    return Status.FOUND if found.differs else Status.OK


def _show_report(found: Comparison) -> None:
    changed = {
        name: {
            "before": _entry_report(before),
            "after": _entry_report(after),
            "difference": difference and difference._asdict(),
        }
        for name, (before, after, difference) in found.changed.items()
    }
    show_json(
        {
            "equal": not found.differs,
            "added": {name: _entry_report(entry) for name, entry in found.added.items()},
            "removed": {name: _entry_report(entry) for name, entry in found.removed.items()},
            "changed": changed,
            "unchanged": found.unchanged,
            "unread": found.unread,
        }
    )


def _entry_report(entry: Any) -> dict[str, Any]:
    return spec_report(entry) if isinstance(entry, Spec) else {"value": entry}


def _show(found: Comparison) -> None:
    if not found.differs:
        show([Cell("No differences", Style.GOOD), f" ({found.unchanged:,} compared)."])
        if found.unread:
            spared = wording.counted(found.unread, "tensor")
            show([f"Equal checksums spared reading {spared}; `tensorkeep verify` finds damage."])
        return
    rows: dict[str, Line] = {}
    for name, entry in found.removed.items():
        rows[name] = [Cell(f"- {name}", Style.REMOVED), _describe(entry)]
    for name, entry in found.added.items():
        rows[name] = [Cell(f"+ {name}", Style.GOOD), _describe(entry)]
    for name, change in found.changed.items():
        rows[name] = [Cell(f"~ {name}", Style.NOTICE), _explain(change)]
    show_table([rows[name] for name in sorted(rows, key=natural)])
    counts = [f"{len(getattr(found, kind)):,} {kind}" for kind in ("added", "removed", "changed")]
    show([], [Cell(f"{', '.join(counts)}, {found.unchanged:,} unchanged.", Style.TITLE)])
    largest = {
        name: change.difference.largest
        for name, change in found.changed.items()
        if change.difference and change.difference.largest is not None
    }
    if len(largest) > 1:
        name = max(largest, key=largest.__getitem__)
        show([f"The largest difference is {wording.number(largest[name])}, in {name}."])


def _describe(entry: Any) -> str:
    if isinstance(entry, Spec):
        return f"{entry.dtype} {wording.shape(entry.shape)}"
    return wording.value(entry)


def _explain(change: Change) -> str:
    before, after, difference = change
    if difference is None:
        return f"{_describe(before)} -> {_describe(after)}"
    facts = [f"{before.dtype} -> {after.dtype}"] if before.dtype != after.dtype else []
    if difference.largest is not None:
        facts.append(f"largest difference {wording.number(difference.largest)}")
    share = f"{difference.elements:,} of {wording.counted(math.prod(before.shape), 'element')}"
    facts.append(share if difference.elements else "equal values")
    if difference.nan:
        facts.append(f"{difference.nan:,} NaN on one side")
    return ", ".join(facts)
