"""The names of files that are still being written: hidden, and beside their targets."""

import os
import re

_SUFFIX = ".tensorkeep-partial"
_STAGED = re.compile(rf"\.(.*)\.[0-9a-f]{{16}}{re.escape(_SUFFIX)}", re.DOTALL)
_MAX_STEM_BYTES = 100  # With what we add, within the 143 bytes that the strictest filesystems take.


def staging_path(target: str) -> str:
    directory, name = os.path.split(target)
    return os.path.join(directory, f".{stem(name)}.{os.urandom(8).hex()}{_SUFFIX}")


def stem(name: str) -> str:
    """As much of a target's name as its staging name has room for."""
    while len(os.fsencode(name)) > _MAX_STEM_BYTES:
        name = name[:-1]
    return name


def staged_stem(name: str) -> str | None:
    """The stem of the target that the file `name` is staged for, or None for an ordinary file."""
    match = _STAGED.fullmatch(name)
    return match[1] if match else None
