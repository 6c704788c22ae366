"""`tensorkeep ls`."""

from typing import Annotated, NamedTuple

from cyclopts import Parameter

from ..filesystem import Stat
from ..filesystem.directories import contents, descendants
from ..filesystem.location import Location
from ..filesystem.uri import as_prefix
from . import wording
from .name_tree import natural
from .operands import Operand, expand
from .options import Json, Recursive, Uri
from .terminal import Cell, Line, Style, is_terminal, show, show_json, show_table


class _Entry(NamedTuple):
    name: str
    location: Location
    stat: Stat


def ls(
    *uris: Uri,
    recursive: Recursive = False,
    long: Annotated[bool, Parameter(alias="-l")] = False,
    json: Json = False,
) -> None:
    """List files and directories.

    Args:
        uris: Directories, files or quoted patterns. By default, the current directory.
        long: Show sizes and times, even when the output is not a terminal.
    """
    operands = expand(uris or ["."])
    is_alone = len(operands) == 1 and not operands[0].is_match
    entries = [entry for operand in operands for entry in _entries(operand, recursive, is_alone)]
    if json:
        show_json({"entries": list(map(_report, entries))})
    elif long or is_terminal():
        show_table(list(map(_row, entries)), right={0})
    else:
        for entry in entries:
            show([_name(entry)])


def _entries(operand: Operand, recursive: bool, is_alone: bool) -> list[_Entry]:
    top = operand.location
    if not operand.stat.is_directory or (operand.is_match and not recursive):
        return [_Entry(str(top), top, operand.stat)]
    inside = descendants(top) if recursive else contents(top)
    return [
        _Entry(name if is_alone else str(top / name), top / name, stat)
        for name, stat in sorted(inside, key=lambda entry: list(map(natural, entry[0].split("/"))))
    ]


def _name(entry: _Entry) -> Cell:
    return (
        Cell(as_prefix(entry.name), Style.FOLDER) if entry.stat.is_directory else Cell(entry.name)
    )


def _row(entry: _Entry) -> Line:
    size = "" if entry.stat.is_directory else wording.size(entry.stat.size)
    when = wording.local_time(wording.moment(entry.stat.mtime_ns))
    return [Cell(size, Style.GOOD), Cell(when, Style.FAINT), _name(entry)]


def _report(entry: _Entry) -> dict[str, object]:
    return {
        "name": entry.name,
        "uri": str(entry.location),
        "type": "directory" if entry.stat.is_directory else "file",
        "bytes": None if entry.stat.is_directory else entry.stat.size,
        "modified": wording.moment(entry.stat.mtime_ns),
    }
