"""Names drawn as a tree, in which numbered layers that are alike appear once."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby

from ..process.properties import cached_property
from .terminal import Cell, Line, Style, symbol

_AFTER_SEPARATOR = re.compile(r"(?<=[^./][./])(?=[^./])")
_NUMBERED = re.compile(r"(\D*)(0|[1-9]\d{0,17})([./]?)")
_DIGITS = re.compile(r"([0-9]{1,18})")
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


def natural(name: str) -> list[str | int]:
    """Sorts `step_9` before `step_10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(_DIGITS.split(name))]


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
