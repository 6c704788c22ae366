"""`tensorkeep inspect`."""

import math
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import msgspec

from ..checkpoint.format.errors import CorruptCheckpointError
from ..checkpoint.load.source import Source
from ..checkpoint.run.aliases import open_current
from ..checkpoint.run.steps import Run
from ..checkpoint.tools.damage import check_files, merged
from ..checkpoint.tools.outline import named_tensors, named_values, no_match
from ..checkpoint.tools.usage import run_usage, sizes_below
from ..filesystem.location import Location, locate
from ..process.properties import cached_property
from ..runtime.scope.selection import Selection
from ..runtime.tree import build
from ..runtime.tree.names import printable
from ..util.units import format_size
from . import wording
from .checkpoints import holds_run, metered, selection_of, spec_report
from .problems import Status, say, say_damaged
from .terminal import Cell, Line, Style, is_terminal, show, show_json, show_table, symbol
from .wording import natural

Report = dict[str, Any]

_HEADER = ("name", "dtype", "shape", "size", "min", "max", "mean", "NaN", "inf", "")
_UNNAMED = "(unnamed)"
_DAMAGE_SHOWN = 3


def inspect(
    uri: str,
    /,
    *,
    stats: bool = False,
    select: list[str] | None = None,
    flat: bool = False,
    json: bool = False,
) -> Status:
    """Show a checkpoint's tensors, or a run's steps, reading no tensor data.

    Exits with 1 if a file of the checkpoint is missing, or is not of its size.

    Args:
        uri: A checkpoint in any format, or a run.
        stats: Read the tensors, and add their min, max, mean and NaN counts.
        select: Only the names that match this pattern, such as 'encoder*'. Repeatable.
        flat: One full name a line, as when the output is not a terminal.
        json: Report as JSON.
    """
    location = locate(uri)
    if holds_run(location):
        if stats or select:
            raise ValueError(
                f"{location} is a run, and --stats and --select are for one checkpoint; name one "
                f"of its steps, as in {location / 'step_N'}"
            )
        (show_json if json else _show_run)(_run_report(location))
        return Status.OK
    with open_current(location) as source:
        report = _checkpoint_report(source, selection_of(select), stats)
    if json:
        show_json(report)
    else:
        _show_summary(report)
        _show_entries(report, flat=flat or not is_terminal())
    sys.stdout.flush()  # So that the errors come last.
    for damage in report["damage"][:_DAMAGE_SHOWN]:
        say_damaged(**damage)
    if more := len(report["damage"][_DAMAGE_SHOWN:]):
        say(
            "error",
            f"Damage to {wording.counted(more, 'more file')} is not shown; see `tensorkeep verify`",
        )
    return Status.FOUND if report["damage"] else Status.OK


def _checkpoint_report(source: Source, selection: Selection | None, with_stats: bool) -> Report:
    named, values = named_tensors(source.tree, selection), named_values(source.tree, selection)
    if selection and (unmatched := selection.unmatched([*named, *values])):
        raise no_match(source.location, unmatched)
    firsts = {tensor: name for name, tensor in reversed(named.items())}
    tensors = {name: spec_report(source.specs[tensor]) for name, tensor in named.items()}
    errors: list[CorruptCheckpointError] = []
    check_files(source, firsts, None if with_stats else errors.append)
    found = {}
    if with_stats:
        from ..checkpoint.tools.statistics import statistics_of

        with metered("Reading") as meter:
            found = statistics_of(source, sorted(firsts), meter)
    for name, tensor in named.items():
        if firsts[tensor] != name:
            tensors[name]["tied_to"] = firsts[tensor]
        if tensor in found:
            tensors[name]["stats"] = found[tensor]._asdict()
    return {
        "uri": str(source.location),
        "type": "checkpoint",
        "format": source.format,
        "checksummed": source.checksummed,
        "elements": sum(math.prod(source.specs[tensor].shape) for tensor in firsts),
        "bytes": sum(tensors[name]["bytes"] or 0 for name in firsts.values()),
        "metadata": build(source.metadata, raw=True),
        "tensors": tensors,
        "values": values,
        "damage": msgspec.to_builtins(merged(errors)),
    }


def _show_summary(report: Report) -> None:
    stored = [tensor for tensor in report["tensors"].values() if "tied_to" not in tensor]
    dtypes = Counter(tensor["dtype"] for tensor in stored)
    facts = [
        report["format"],
        wording.counted(len(stored), "tensor"),
        f"{wording.amount(report['elements'])} elements",
        format_size(report["bytes"]),
        ", ".join(dtype for dtype, _ in dtypes.most_common(3)) + (", ..." * (len(dtypes) > 3)),
    ]
    show([Cell(report["uri"], Style.TITLE)], [symbol(" · ", " | ").join(filter(None, facts))])
    for key, value in report["metadata"].items():
        show([Cell(f"metadata {printable(key)[:200]} = ", Style.FAINT), wording.value(value)])
    show([])


def _show_entries(report: Report, *, flat: bool) -> None:
    rows = {name or _UNNAMED: _tensor_cells(entry) for name, entry in report["tensors"].items()}
    lines: list[Line] = (
        [[name, *cells] for name, cells in rows.items()] if flat else tree_rows(rows)
    )
    show_table(lines, header=_HEADER, right=range(3, 9))
    if rows and report["values"]:
        show([])
    show_table(
        [[name or _UNNAMED, f"= {wording.value(v)}"] for name, v in report["values"].items()]
    )


def _tensor_cells(tensor: Report) -> Line:
    cells: Line = [
        Cell(tensor["dtype"], Style.DTYPE),
        wording.shape(tensor["shape"]),
        Cell("" if tensor["bytes"] is None else format_size(tensor["bytes"]), Style.GOOD),
    ]
    if stats := tensor.get("stats"):
        cells += [wording.number(stats[name]) for name in ("min", "max", "mean")]
        cells.append(Cell(f"{stats['nan']:,}", Style.BAD if stats["nan"] else Style.FAINT))
        cells.append(Cell(f"{stats['infinite']:,}" if stats["infinite"] else "", Style.BAD))
    if "tied_to" in tensor:
        cells += [""] * (len(_HEADER) - 2 - len(cells))
        cells.append(Cell(f"tied to {tensor['tied_to']}", Style.FAINT))
    return cells


def _run_report(root: Location) -> Report:
    entries, sizes = Run(root, read_only=True).scored_steps(), sizes_below(root)
    steps = [
        {
            "step": entry.step,
            "uri": str(root / entry.folder),
            "time": wording.moment(entry.saved_ns),
            "metrics": entry.metrics,
            "own": usage.own,
            "shared": usage.shared,
        }
        for entry, usage in zip(entries, run_usage(root, entries, sizes).steps, strict=True)
    ]
    return {"uri": str(root), "type": "run", "bytes": sum(sizes.values()), "steps": steps}


def _show_run(report: Report) -> None:
    steps = report["steps"]
    size = format_size(report["bytes"])
    latest = f"; the latest is {steps[-1]['uri']}" if steps else ""
    show(
        [Cell(report["uri"], Style.TITLE)],
        [f"A run of {wording.counted(len(steps), 'step')} in {size}{latest}"],
    )
    metrics = list(dict.fromkeys(name for step in steps for name in step["metrics"]))
    rows: list[Line] = [
        [
            Cell(str(step["step"]), Style.TITLE),
            wording.local_time(step["time"]),
            Cell(format_size(step["own"]), Style.GOOD),
            format_size(step["shared"]) if step["shared"] else "",
            *(Cell(wording.number(step["metrics"].get(name), 6), Style.DTYPE) for name in metrics),
        ]
        for step in steps
    ]
    if rows:
        show([])
        header = ["step", "saved", "own", "shared", *metrics]
        show_table(rows, header=header, right={0, *range(2, len(header))})


_AFTER_SEPARATOR = re.compile(r"(?<=[^./][./])(?=[^./])")
_NUMBERED = re.compile(r"(\D*)(0|[1-9]\d{0,17})([./]?)")
_DEEPEST = 64
_SHORTEST_FOLD = 3


@dataclass
class _Branch:
    """Its children's labels end in their separator, unless they are leaves."""

    cells: Line = field(default_factory=list)
    children: dict[str, "_Branch"] = field(default_factory=dict)

    @cached_property
    def looks(self) -> object:
        return self.cells, {label: child.looks for label, child in self.children.items()}


def tree_rows(rows: Mapping[str, Line]) -> list[Line]:
    """Each name becomes a branch, split at `/` and `.`, and followed by its cells."""
    root = _Branch()
    for name, cells in rows.items():
        branch = root
        for label in _AFTER_SEPARATOR.split(name, _DEEPEST):
            branch = branch.children.setdefault(label, _Branch())
        branch.cells = cells
    return list(_draw(root, None))


def _draw(branch: _Branch, indent: str | None) -> Iterator[Line]:
    children = list(_folded(branch))
    for position, (label, child) in enumerate(children, 1):
        while len(only := list(_folded(child))) == 1 and not child.cells:
            label, child = label + only[0][0], only[0][1]
        if indent is None:
            lead, below = "", ""
        elif position == len(children):
            lead, below = indent + symbol("└─ ", "`- "), indent + "   "
        else:
            lead, below = indent + symbol("├─ ", "|- "), indent + symbol("│  ", "|  ")
        if child.children:
            yield [Cell(label[:-1], Style.FOLDER, lead), *child.cells]
            yield from _draw(child, below)
        else:
            yield [Cell(label, lead=lead), *child.cells]


def _folded(branch: _Branch) -> Iterator[tuple[str, _Branch]]:
    """The children, with each run of equal ones as `{0..11}`, the way a shell would take it."""
    labels = sorted(branch.children, key=natural)

    def run_of(entry: tuple[int, str]) -> object:
        position, label = entry
        if match := _NUMBERED.fullmatch(label):
            return match[1], int(match[2]) - position, match[3], branch.children[label].looks
        return label

    for _, entries in groupby(enumerate(labels), run_of):
        run = [label for _, label in entries]
        if len(run) >= _SHORTEST_FOLD and (match := _NUMBERED.fullmatch(run[0])):
            numbers = f"{{{match[2]}..{int(match[2]) + len(run) - 1}}}"
            yield f"{match[1]}{numbers}{match[3]}", branch.children[run[0]]
        else:
            yield from ((label, branch.children[label]) for label in run)
