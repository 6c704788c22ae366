"""Finding the settings of a URI. It happens for every URI, so the answers are remembered."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from ..registry import respelt, spellings_of
from ..uri import URI, as_prefix, parse
from .calls import state
from .options import CORE_OPTIONS, Options, Setting, without_secrets
from .resolved import Settings, Untransferable, resolve
from .sources import EVERY_SCHEME, from_file
from .variables import from_variables


def settings_for(scheme: str, uri: str) -> Settings:
    """The same object for as long as neither a call nor the environment has changed."""
    return _plan_of(scheme).settings_for(uri)


def scope_for(scheme: str, uri: str) -> str:
    """The narrowest prefix of `uri` that has settings of its own, or else its scheme's root."""
    return _plan_of(scheme).scope_for(uri)


def _plan_of(scheme: str) -> "_Plan":
    scheme = spellings_of(scheme)[0]
    plan = _plans.get(scheme)
    if plan is None or plan.calls is not state.calls or plan.environment != _raw_environment():
        plan = _plans[scheme] = _Plan(scheme)
    return plan


def _raw_environment() -> Mapping[Any, Any]:
    """Comparing the plain dict behind `os.environ` takes a microsecond, not a hundred."""
    return getattr(os.environ, "_data", os.environ)


class _Plan:
    """All that is set for one scheme, at one moment."""

    def __init__(self, scheme: str) -> None:
        self._options = Options(scheme)
        self.calls, self.environment = state.calls, dict(_raw_environment())
        self._root = f"{scheme}://"
        self._spellings = spellings_of(scheme)
        self._file: dict[str, list[Setting]] = {}
        for scope, settings in from_file().items():
            self._file.setdefault(respelt(scope, self._spellings), []).extend(settings)
        self._variables = list(from_variables(self._options))
        prefixes = {s for s in (*self.calls, *self._file) if s.startswith(self._root)}
        self._prefixes = sorted(prefixes - {self._root}, key=len, reverse=True)
        self._resolved: dict[str, Settings] = {}

    def scope_for(self, uri: str) -> str:
        root = self._root
        if not self._prefixes:
            return root
        uri = respelt(uri, self._spellings)
        inside = as_prefix(uri if uri.startswith(root) else root + os.path.abspath(uri))
        return next(filter(inside.startswith, self._prefixes), root)

    def settings_for(self, uri: str) -> Settings:
        scope = self.scope_for(uri)
        if scope not in self._resolved:
            self._resolved.setdefault(scope, resolve(scope, self._weakest_first(scope)))
        return self._resolved[scope]

    def _weakest_first(self, scope: str) -> Iterator[Setting]:
        scopes = [EVERY_SCHEME, self._root, *filter(scope.startswith, reversed(self._prefixes))]
        from_text = [setting for s in scopes for setting in self._file.get(s, [])]
        yield from map(self._options.parse, from_text + self._variables)
        called = {name: value for s in scopes for name, value in self.calls.get(s, {}).items()}
        for name, value, source in called.values():
            if isinstance(value, Untransferable):
                raise ValueError(
                    f"The option {name} (from {source} in the parent process) cannot be pickled, "
                    "so this process lacks it. Call configure here, or give it a plain value."
                )
        yield from called.values()


_plans: dict[str, _Plan] = {}


DEFAULT = "the default"


def describe(uri: URI) -> list[Setting]:
    """Each option for `uri`, with its value and its source. Secrets are hidden. No store starts."""
    scheme, text = parse(uri)
    settings = settings_for(scheme, text)
    values = {**Options(scheme).defaults, **settings.options}
    for name in CORE_OPTIONS:
        group, _, field = name.partition(".")
        values[name] = getattr(getattr(settings, group), field)
    return [
        Setting(name, without_secrets(name, value), settings.sources.get(name, DEFAULT))
        for name, value in values.items()
    ]


def disk_cache_dir(uri: URI) -> str | None:
    """The `disk_dir` for `uri`, if it has one. `cache.folder` measures and clears it."""
    return settings_for(*parse(uri)).cache.disk_dir
