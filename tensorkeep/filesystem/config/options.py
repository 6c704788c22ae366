"""The options that a scheme has, under flat names such as `endpoint` and `cache.block_size`."""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

from ...cache.config import PARSERS, CacheConfig, given_fields
from ...util.units import parse_duration, suggestion
from ..errors import redact
from ..registry import table_for
from ..retry import RetryPolicy
from .values import convert

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"token|secret|pass|pwd|key|cred|auth|sas|sig|header|cookie|connection_string", re.IGNORECASE
)


class Setting(NamedTuple):
    """One option's value, and where it comes from."""

    name: str
    value: Any
    source: str


def _parse_pause(value: object) -> float:
    seconds = parse_duration(value)
    if math.isinf(seconds):
        raise ValueError("must be finite, such as 10s")
    return seconds


def _parse_timeout(value: object) -> float:
    if seconds := _parse_pause(value):
        return seconds
    raise ValueError("must be more than 0, such as 30s")


_RETRY_PARSERS = {
    "deadline": parse_duration,
    "initial_delay": _parse_pause,
    "max_delay": _parse_pause,
    "stall_timeout": _parse_timeout,
}
GROUPS: Mapping[str, type] = {"cache": CacheConfig, "retry": RetryPolicy}
CORE_OPTIONS: Mapping[str, Callable[[object], Any]] = {
    **{f"cache.{name}": parse for name, parse in PARSERS.items()},
    **{f"retry.{name}": parse for name, parse in _RETRY_PARSERS.items()},
}


class Options:
    """What can be set for one scheme: the core's options, and the keywords of its `init`."""

    def __init__(self, scheme: str) -> None:
        self.scheme = scheme
        self.parsers = dict(CORE_OPTIONS)
        self.defaults: dict[str, Any] = {}
        self.required: list[str] = []
        self.takes_any = False
        parameters = _parameters(table_for(scheme).init)
        self.takes_retry = "retry" in parameters
        for name, parameter in parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                self.takes_any = True
            elif parameter.kind is not parameter.VAR_POSITIONAL and name not in GROUPS:
                self.parsers[name] = partial(convert, _annotation(parameter))
                if parameter.default is parameter.empty:
                    self.required.append(name)
                else:
                    self.defaults[name] = parameter.default

    def check_name(self, name: str, source: str) -> None:
        if name not in self.parsers and (not self.takes_any or "." in name):
            raise ValueError(
                f"{self.scheme}:// has no option {name!r} (from {source}); "
                f"{suggest_option(name, self.parsers)}"
            )

    def parse(self, setting: Setting) -> Setting:
        """`setting` with its value typed, or a `ValueError` that names its source."""
        name, value, source = setting
        self.check_name(name, source)
        if name not in self.parsers:
            return setting
        try:
            return Setting(name, self.parsers[name](value), source)
        except ValueError as error:
            shown = without_secrets(name, value)
            raise ValueError(f"{name} = {shown!r:.80} (from {source}) {error}") from None


def suggest_option(name: str, choices: Mapping[str, Any]) -> str:
    """Also finds the option whose group was left out, such as `block_size`."""
    import difflib  # Only mistakes need it.

    by_field = {choice.rpartition(".")[2]: choice for choice in choices}
    group, _, field = name.rpartition(".")
    if close := difflib.get_close_matches(field.lower(), by_field, n=1):
        return f"did you mean {by_field[close[0]]}?"
    if siblings := [choice for choice in choices if choice.startswith(f"{group}.")]:
        return suggestion(name, siblings)
    return suggestion(name, dict.fromkeys(choice.partition(".")[0] for choice in choices))


def flatten(name: str, value: Any, source: str) -> Iterator[Setting]:
    """An option as it was given, or each field of a group that was given as one."""
    if name not in GROUPS:
        yield Setting(name, value, source)
        return
    if not isinstance(value, GROUPS[name] | Mapping):
        raise ValueError(
            f"{name} (from {source}) must be a {GROUPS[name].__name__} or a table of its fields, "
            f"not {type(value).__name__}"
        )
    if isinstance(value, CacheConfig):
        value = given_fields(value)
    elif isinstance(value, RetryPolicy):
        value = {field: getattr(value, field) for field in _RETRY_PARSERS}
    for field, item in value.items():
        yield Setting(f"{name}.{field}", item, source)


def without_secrets(name: object, value: Any) -> Any:
    """`value` as plain data that is fit to be shown. When in doubt, it hides."""
    if value is None or isinstance(value, bool):
        return value
    if _SECRET_NAME.search(str(name)):
        return HIDDEN
    if isinstance(value, Mapping):
        return {key: without_secrets(key, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(name, item) for item in value]
    if isinstance(value, str | PurePath):
        return redact(str(value))
    return value if isinstance(value, int | float) else f"<{type(value).__name__}>"


def _parameters(init: Callable[..., Any] | None) -> Mapping[str, inspect.Parameter]:
    if init is None:
        return {}
    try:
        signature = inspect.signature(init)
    except ValueError:  # Built-ins, such as `dict`, have no signature.
        return {"options": inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)}
    # One at a time, since some annotations may name what only a type checker imports.
    function = init.__init__ if isinstance(init, type) else getattr(init, "func", init)  # type: ignore[misc]
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    return {
        name: parameter.replace(annotation=_evaluated(parameter.annotation, namespace))
        for name, parameter in signature.parameters.items()
    }


def _evaluated(annotation: Any, namespace: dict[str, Any]) -> Any:
    if not isinstance(annotation, str):
        return annotation
    try:
        return eval(annotation, namespace)  # The plugin's own source, as `typing` would read it.
    except Exception:
        return inspect.Parameter.empty


def _annotation(parameter: inspect.Parameter) -> Any:
    """Without one, a default that is a number or a flag says what text should become."""
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    guesses = {bool: bool, int: int | float, float: float}
    return guesses.get(type(parameter.default), Any)
