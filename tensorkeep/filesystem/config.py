"""The settings in force for each scheme and prefix."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .retry import RetryPolicy
from .uri import as_prefix, parse

_configured: dict[str, dict[str, Any]] = {}


@dataclass(frozen=True)
class Settings:
    """All that one store is built from."""

    options: Mapping[str, Any]
    retry: RetryPolicy


def configure(target: str, /, **options: Any) -> None:
    """Set options for a scheme (`"gs"`) or a prefix (`"gs://bucket"`); None restores a default."""
    scope = as_prefix(parse(target if "://" in target else f"{target}://")[1])
    merged = _configured.get(scope, {}) | options
    _configured[scope] = {name: value for name, value in merged.items() if value is not None}


def settings_for(scheme: str, uri: str) -> tuple[str, Settings]:
    """The narrowest configured scope that holds `uri`, and its settings."""
    inside = as_prefix(uri)
    scopes = sorted({f"{scheme}://", *filter(inside.startswith, list(_configured))}, key=len)
    options = {name: value for s in scopes for name, value in _configured.get(s, {}).items()}
    retry = options.pop("retry", RetryPolicy())
    return scopes[-1], Settings(options, retry)
