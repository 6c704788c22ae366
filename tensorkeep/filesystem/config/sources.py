"""Settings from a TOML file, however its editor saved it."""

import codecs
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from ...process.imports import import_module
from ...util.units import suggestion
from ..errors import redact
from ..registry import schemes
from .calls import scope_of
from .options import CORE_OPTIONS, GROUPS, Setting, flatten, suggest_option
from .variables import FILE_VARIABLE, text_of

EVERY_SCHEME = ""
_LARGEST_FILE = 1 << 20


def file_path() -> str:
    """The file that is read. Unless a variable names it, it need not exist."""
    if named := text_of(FILE_VARIABLE):
        return os.path.expanduser(named)
    folder: str = import_module("platformdirs").user_config_dir("tensorkeep")  # Slow to import.
    return os.path.join(folder, "config.toml")


def from_file() -> Mapping[str, list[Setting]]:
    """The settings of each scope. The file is read once, so an edit cannot break a running job."""
    return _load(file_path(), required=bool(text_of(FILE_VARIABLE)))


@functools.lru_cache(maxsize=1)
def _load(path: str, *, required: bool) -> Mapping[str, list[Setting]]:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        # A container often runs under another user's home, which it may not even look into.
        if not required and not os.path.exists(path):
            return {}
        origin = f"named by {FILE_VARIABLE}" if required else "of this user"
        # Not an OSError, which would read as the absence or denial of the URI being opened.
        raise ValueError(
            f"The configuration file {origin}, {path}, cannot be read: {error.strerror}"
        ) from None
    if len(data) > _LARGEST_FILE:
        raise ValueError(f"{path} is over 1 MiB, so it is not a configuration file")
    scopes: dict[str, list[Setting]] = {}
    for scope, setting in _settings(_parse(data, path), os.path.abspath(path)):
        scopes.setdefault(scope, []).append(setting)
    return scopes


def _parse(data: bytes, path: str) -> dict[str, Any]:
    tomllib = import_module("tomllib")
    text = _decode(data, path).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    try:
        return dict(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        if any(mark in text for mark in "\u2018\u2019\u201c\u201d\xa0"):
            hint = "Replace its curly quotes and no-break spaces with plain ones"
        elif "\\" in text:
            hint = "Put a path with backslashes in 'single quotes'"
        else:
            hint = 'Text goes in quotes, as in block_size = "4MiB" and ["gs://bucket"]'
        raise ValueError(f"{path} is not valid TOML: {redact(str(error))}. {hint}.") from None


def _decode(data: bytes, path: str) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    raise ValueError(f"{path} is not text in a known encoding; save it as UTF-8")


def _settings(document: Mapping[str, Any], path: str) -> Iterator[tuple[str, Setting]]:
    for title, table in document.items():
        source = f"[{redact(title)}] in {path}"
        if not isinstance(table, dict):
            raise ValueError(
                f"{title} in {path} must be in a table such as [cache], [retry] or a scheme's; "
                f"{suggest_option(title, CORE_OPTIONS)}"
            )
        if title.lower() in GROUPS:
            scope, table = EVERY_SCHEME, {title.lower(): table}
        else:
            scope = _scope(title, table, source)
        for name, value in table.items():
            for setting in flatten(name, value, source):
                yield scope, _anchored(setting, os.path.dirname(path))


def _scope(title: str, table: Mapping[str, Any], source: str) -> str:
    try:
        scheme, scope = scope_of(title)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    # Any word could be a scheme that is served on demand, unless it holds our own fields.
    fields = {name.rpartition(".")[2] for name in CORE_OPTIONS} - {"block_size"}
    if scheme not in schemes() and "://" not in title:
        import difflib

        if difflib.get_close_matches(scheme, GROUPS, cutoff=0.7) or fields & set(table):
            raise ValueError(f"{source} is no known table; {suggestion(scheme, GROUPS)}")
    return scope


def _anchored(setting: Setting, directory: str) -> Setting:
    """A relative folder is beside the file, wherever the program was started."""
    name, value, _ = setting
    if name == "cache.disk_dir" and isinstance(value, str) and value and "://" not in value:
        return setting._replace(value=os.path.join(directory, os.path.expanduser(value)))
    return setting
