"""A model that is stored whole, but has not yet taken the place of an older one in its folder.

An export cannot replace the weights and a config in one step. So it first stores its entry and its
side files under other names, and then replaces the old entry with a note that names those. Our
loaders follow the note. Others find no model, until the new entry replaces the note.
"""

import os
import re
from collections.abc import Container, Mapping
from typing import NamedTuple

from ...filesystem import Stat
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ..format.errors import CorruptCheckpointError
from ..load.source import SideFiles
from ..load.versions import confirm_version
from .model_files import FolderFiles
from .opening import find_file, read_start

PREFIX = "tensorkeep.export-"
ENTRY_SUFFIX = ".entry"
_NOTE = "An export has not finished. tensorkeep loads it, and another export mends this. See "
_PLACEHOLDER = b"\xff An export did not finish replacing this file. Its bytes follow this line. "
_NONCE_DIGITS = 16


class Staged(NamedTuple):
    entry: Location
    stat: Stat
    files: Mapping[str, bytes]

    def over(self, older: Mapping[str, bytes]) -> Mapping[str, bytes]:
        """The side files that a folder which has the `older` ones is going to have."""
        names = dict.fromkeys([*older, *self.files])
        return SideFiles(names, lambda name: (self.files if name in self.files else older)[name])


def new_name() -> str:
    """For the folder of the side files. The entry lies beside it, as its shards do."""
    return PREFIX + os.urandom(_NONCE_DIGITS // 2).hex()


def note_on(name: str) -> bytes:
    return f"{_NOTE}{name}\n".encode()


def placeholder(name: str, old: bytes) -> bytes:
    """What a side file holds between its `old` bytes and its new. It is no text, so never loads."""
    return b"%s%s\n%s" % (_PLACEHOLDER, name.encode(), old)


def left_displaced(stage: Location, ignoring: Container[str]) -> dict[str, bytes]:
    """The files in `stage` whose places in the model's folder still hold placeholders."""
    try:
        files, start = FolderFiles(stage, dict(stage.files())), [memoryview(_PLACEHOLDER)]
        names = [name for name in files if name not in ignoring]
        return {n: files[n] for n in names if (stage.parent / n).holds(start, whole=False)}
    except FileNotFoundError:  # Its export has finished, or was killed before it staged any.
        return {}


def staged_for(entry: Location, stat: Stat) -> Staged | None:
    """What `entry` stands for, if it is a note. Its size spares other entries a request."""
    if stat.size != len(note_on(PREFIX)) + _NONCE_DIGITS:
        return None
    note = read_start(entry, stat, stat.size, Caching.BULK)
    match = re.search(rb"%s[0-9a-f]+" % re.escape(PREFIX).encode(), note)
    if not match or note != note_on(name := match[0].decode()):
        return None
    folder, weights = entry.parent / name, entry.parent / (name + ENTRY_SUFFIX)
    found = find_file(weights)
    files = dict(folder.files()) if found else {}
    confirm_version(entry, stat)  # An export that finishes deletes them.
    if not (found and files):
        raise CorruptCheckpointError(entry, f"it stands for {name}, which is missing")
    return Staged(weights, found, FolderFiles(folder, files))
