"""Many settings made into the one value that a store is built from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...cache import CacheConfig
from ..retry import RetryPolicy
from .options import Setting


class Untransferable:
    """Stands in a child for a value that could not be sent, so that no default takes its place."""


@dataclass(frozen=True)
class Settings:
    """All that one store is built from."""

    scope: str = field(repr=False)
    """The narrowest prefix that has settings. The URIs under it share a store."""
    options: Mapping[str, Any] = field(repr=False)
    retry: RetryPolicy
    cache: CacheConfig
    sources: Mapping[str, str] = field(compare=False, repr=False)
    """Where each option that is not at its default comes from."""

    def explain(self, complaint: str) -> str:
        """`complaint`, with the sources of the options that it mentions."""
        return _explain(complaint, self.sources, "")


def resolve(scope: str, settings: Iterable[Setting]) -> Settings:
    """Later settings win."""
    winners = {setting.name: setting for setting in settings}
    sources = {name: setting.source for name, setting in winners.items()}
    groups: dict[str, dict[str, Any]] = {"": {}, "cache": {}, "retry": {}}
    for name, setting in winners.items():
        group, _, option = name.rpartition(".")
        groups[group][option] = setting.value
    try:
        cache = CacheConfig(**groups["cache"])
    except ValueError as error:
        raise ValueError(_explain(str(error), sources, "cache.")) from None
    return Settings(scope, groups[""], RetryPolicy(**groups["retry"]), cache, sources)


def _explain(complaint: str, sources: Mapping[str, str], prefix: str) -> str:
    blamed = [
        f"{name} is from {source}"
        for name, source in sources.items()
        if name.startswith(prefix) and name.removeprefix(prefix) in complaint
    ]
    return f"{complaint} ({'; '.join(blamed)})" if blamed else complaint
