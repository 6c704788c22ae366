"""What is in force, and why, in a form that is safe to print."""

from ..uri import URI, parse
from .options import CORE_OPTIONS, Options, Setting, without_secrets
from .settings import settings_for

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
