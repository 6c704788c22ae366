"""The hidden names beside a file: those of its unfinished writes, and that of its lock."""

import os
import re

_STAGED_SUFFIX = ".tensorkeep-partial"
_LOCK_SUFFIX = ".tensorkeep-lock"
_STAGED = re.compile(rf"\.(.*)\.[0-9a-f]{{16}}{re.escape(_STAGED_SUFFIX)}", re.DOTALL)
_MAX_STEM_BYTES = 100  # With what we add, within the 143 bytes that the strictest filesystems take.


def staging_path(target: str) -> str:
    directory, _, name = target.rpartition("/")
    return f"{directory}/.{stem(name)}.{os.urandom(8).hex()}{_STAGED_SUFFIX}"


def lock_path(target: str) -> str:
    """Long names that have the same stem share a lock."""
    directory, _, name = target.rpartition("/")
    return f"{directory}/.{stem(name)}{_LOCK_SUFFIX}"


def stem(name: str) -> str:
    """As much of a target's name as its hidden names have room for."""
    while len(os.fsencode(name)) > _MAX_STEM_BYTES:
        name = name[:-1]
    return name


def staged_stem(name: str) -> str | None:
    """The stem of the target that the file `name` is staged for, or None for any other file."""
    match = _STAGED.fullmatch(name)
    return match[1] if match else None


def write_id(name: str) -> str:
    """The random part of a staged file's name. A mount may list the rest in another spelling."""
    return name.removesuffix(_STAGED_SUFFIX)[-16:]


def locked_stem(name: str) -> str | None:
    """The stem of the target that `name` is the lock of, or None if it is no lock."""
    is_lock = name.endswith(_LOCK_SUFFIX) and name.startswith(".")
    return name[1 : -len(_LOCK_SUFFIX)] if is_lock else None
