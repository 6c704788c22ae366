"""The rules that a table must meet before it is registered."""

import dataclasses
import difflib
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from .errors import PluginError
from .ops import (
    ABI_VERSION,
    API_VERSION,
    LISTING_SLOTS,
    READER_SLOTS,
    SETUP_SLOTS,
    STORE_SLOTS,
    WRITER_SLOTS,
    Capabilities,
    FilesystemOps,
    RandomAccessFileOps,
    WritableFileOps,
)
from .uri import SCHEME

_REQUIRED = {
    *("stat", "list", "delete", "new_random_access_file", "new_writable_file"),
    *("read", "append", "commit", "abort"),
}
_SUBTABLES: dict[str, type] = {
    "capabilities": Capabilities,
    "random_access_file": RandomAccessFileOps,
    "writable_file": WritableFileOps,
}
_Table = TypeVar("_Table")


def validated(scheme: str, ops: object) -> FilesystemOps:
    """A private copy of `ops`, or a `PluginError` that lists all that is wrong with it."""
    if not isinstance(ops, FilesystemOps):
        raise _refusal(scheme, [f"expected a FilesystemOps, not {type(ops).__name__}"])
    # Each stage relies on the one before it.
    for check in (_check_versions, _check_subtables, _check_contents):
        if problems := list(check(ops)):
            raise _refusal(scheme, problems)
    if ops.api_version > API_VERSION:
        warnings.warn(
            f"The {scheme}:// plugin was built for API {ops.api_version} and this tensorkeep has "
            f"API {API_VERSION}, so its newer ops go unused. Upgrade tensorkeep to use them.",
            stacklevel=3,
        )
    subtables: dict[str, Any] = {
        name: _copy(kind, getattr(ops, name)) for name, kind in _SUBTABLES.items()
    }
    data = {"environment": dict(ops.environment), "aliases": tuple(ops.aliases)}
    return _copy(FilesystemOps, ops, **data, **subtables)


def check_capabilities(scheme: str, ops: FilesystemOps) -> None:
    """For those that `capabilities_of` gives, which registration could not see."""
    if problems := list(_check_subtables(ops)) or list(_check_capabilities(ops)):
        raise _refusal(scheme, problems)


def _refusal(scheme: str, problems: list[str]) -> PluginError:
    return PluginError(f"The {scheme}:// plugin was refused: {'; '.join(problems)}.")


def _copy(kind: type[_Table], table: object, **changes: Any) -> _Table:
    return kind(**{name: getattr(table, name) for name in _field_names(kind)} | changes)


def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _check_versions(ops: FilesystemOps) -> Iterator[str]:
    for name in ("abi_version", "api_version"):
        number = getattr(ops, name)
        if type(number) is not int or number < 0:
            yield f"{name} must be the number that the plugin was built for, not {number!r}"
            return
    if ops.abi_version != ABI_VERSION:
        older = "tensorkeep" if ops.abi_version > ABI_VERSION else "the plugin"
        yield (
            f"it was built for ABI {ops.abi_version} and this tensorkeep has ABI {ABI_VERSION}, "
            f"so upgrade {older}"
        )


def _check_subtables(ops: FilesystemOps) -> Iterator[str]:
    for name, kind in _SUBTABLES.items():
        if not isinstance(getattr(ops, name), kind):
            yield f"{name} must be a {kind.__name__}"


def _check_contents(ops: FilesystemOps) -> Iterator[str]:
    yield from _check_slots(ops, SETUP_SLOTS | STORE_SLOTS)
    yield from _check_slots(ops.random_access_file, READER_SLOTS)
    yield from _check_slots(ops.writable_file, WRITER_SLOTS)
    if ops.api_version <= API_VERSION:
        for table in (ops, *(getattr(ops, name) for name in _SUBTABLES)):
            yield from _check_spelling(table)
    if ops.init is not None and not callable(ops.init):
        yield "init is not callable"
    elif _is_deferred("init", ops.init):
        yield "init must be a plain function"
    if not isinstance(ops.environment, Mapping) or not all(map(_is_pair, ops.environment.values())):
        yield "environment must be a mapping of variables to (option, template)"
    if not isinstance(ops.aliases, tuple | list) or not all(map(_is_scheme, ops.aliases)):
        yield "aliases must be a tuple of schemes in lower case"
    yield from _check_capabilities(ops)
    if ops.new_appendable_file and not ops.writable_file.flush:
        yield "new_appendable_file needs writable_file.flush"
    if bool(ops.list_uploads) != bool(ops.abort_upload):
        yield "list_uploads and abort_upload need each other"


def _check_capabilities(ops: FilesystemOps) -> Iterator[str]:
    for field in dataclasses.fields(Capabilities):
        value = getattr(ops.capabilities, field.name)
        if field.type is bool and type(value) is not bool:
            yield f"capabilities.{field.name} must be True or False, not {value!r}"
        if field.type is int and (type(value) is not int or value < 1):
            yield f"capabilities.{field.name} must be a positive integer, not {value!r}"
    if ops.capabilities.real_directories and not (ops.create_dir and ops.delete_dir):
        yield "real_directories needs create_dir and delete_dir"


def _is_pair(entry: object) -> bool:
    return isinstance(entry, tuple | list) and [type(item) for item in entry] == [str, str]


def _is_scheme(name: object) -> bool:
    return isinstance(name, str) and name.islower() and bool(SCHEME.fullmatch(name))


def _check_slots(table: object, slots: Mapping[str, str]) -> Iterator[str]:
    for name, parameters in slots.items():
        function = getattr(table, name)
        if function is None:
            if name in _REQUIRED:
                yield f"the required op {name} is missing"
        elif not callable(function):
            yield f"{name} is not callable"
        elif _is_deferred(name, function):
            yield f"{name} must be a plain function, which has done its work when it returns"
        elif not _accepts(function, parameters):
            yield f"{name} must accept ({', '.join(parameters.split())})"


def _is_deferred(slot: str, function: Any) -> bool:
    """Calling an `async def` or a generator runs none of it, so a commit would seem to succeed."""
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    return is_async or (inspect.isgeneratorfunction(function) and slot not in LISTING_SLOTS)


def _accepts(function: Any, parameters: str) -> bool:
    positional, _, keywords = parameters.partition("*")
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some compiled functions have no signature to check.
        return True
    try:
        signature.bind(*positional.split(), **dict.fromkeys(keywords.split()))
    except TypeError:
        return False
    return True


def _check_spelling(table: object) -> Iterator[str]:
    for name in getattr(table, "_unknown", ()):
        close = difflib.get_close_matches(name, _field_names(table), n=1)
        hint = f" (did you mean {close[0]}?)" if close else ""
        yield f"API {API_VERSION} has no {name} in {type(table).__name__}{hint}"
