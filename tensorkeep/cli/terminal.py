"""The only way that text reaches the screen, and so the place where it is made inert.

Tables are laid out here, not by rich, which takes seconds over the rows of a large checkpoint.
"""

import contextlib
import enum
import json
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TextIO

from .wording import plain_data

_WIDEST_COLUMN = 100  # A longer cell overflows its own row, and does not widen the column.


class Style(enum.StrEnum):
    PLAIN = ""
    TITLE = "1"
    FAINT = "2"
    BAD = "1;31"
    REMOVED = "31"
    GOOD = "32"
    NOTICE = "33"
    FOLDER = "1;34"
    DTYPE = "36"


class Cell(NamedTuple):
    text: str
    style: Style = Style.PLAIN
    lead: str = ""
    """Faint text before it, such as the branches of a tree."""


Line = list[Cell | str]


def inert(text: str, keep: str = "") -> str:
    """`text` with an escape for each character that could move, hide or reorder others."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def is_terminal() -> bool:
    return sys.stdout.isatty()


def symbol(fancy: str, plain: str) -> str:
    return fancy if sys.stdout.encoding.lower().startswith("utf") else plain


def show(*lines: Line, file: TextIO | None = None) -> None:
    file = file or sys.stdout
    paint = _painter(file)
    file.writelines("".join(paint(_inert_cell(cell)) for cell in line) + "\n" for line in lines)


def show_table(
    rows: Sequence[Line], *, header: Sequence[str] = (), right: Collection[int] = ()
) -> None:
    """The columns with numbers in `right` are aligned to the right. Empty columns are left out."""
    table = [list(map(_inert_cell, row)) for row in rows]
    widths: dict[int, int] = {}
    for row in table:
        for column, cell in enumerate(row):
            if width := _width(cell):
                widths[column] = max(widths.get(column, 0), width if width < _WIDEST_COLUMN else 1)
    if header and table:
        table.insert(0, [Cell(inert(title), Style.FAINT) for title in header])
        widths = {at: max(width, _width(table[0][at])) for at, width in widths.items()}
    paint = _painter(sys.stdout)
    for row in table:
        parts = []
        for column, cell in enumerate(row):
            if column in widths:
                gap = " " * (widths[column] - _width(cell))
                parts.append(gap + paint(cell) if column in right else paint(cell) + gap)
        sys.stdout.write("  ".join(parts).rstrip(" ") + "\n")


def show_json(report: Mapping[str, object]) -> None:
    """In ASCII alone, which escapes whatever a terminal would act on."""
    sys.stdout.write(json.dumps(plain_data(report), indent=2, allow_nan=False) + "\n")


@contextlib.contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], object] | None]:
    """A bar that is gone when the work is done, if standard error is a terminal."""
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield None
        return
    from ..checkpoint.progress import progress_bar

    with progress_bar(label, transient=True) as report:
        yield report


def _inert_cell(cell: Cell | str) -> Cell:
    if isinstance(cell, str):
        return Cell(inert(cell))
    return cell if cell.text.isprintable() else cell._replace(text=inert(cell.text))


def _width(cell: Cell) -> int:
    if cell.text.isascii():
        return len(cell.lead) + len(cell.text)
    from rich.cells import cell_len

    return len(cell.lead) + cell_len(cell.text)


def _painter(file: TextIO) -> Callable[[Cell], str]:
    if not file.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return lambda cell: cell.lead + cell.text
    return lambda cell: _styled(cell.lead, Style.FAINT) + _styled(cell.text, cell.style)


def _styled(text: str, style: Style) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if text and style else text
