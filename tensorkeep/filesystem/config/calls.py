"""`configure`, and how its calls reach child processes."""

import os
import threading
from collections.abc import Mapping
from typing import Any

from ...process.children import pass_to_children
from ..errors import redact
from ..registry import respelt, spellings_of
from ..uri import SCHEME, as_prefix, parse
from .options import GROUPS, Options, Setting, flatten
from .resolved import Untransferable, resolve

Calls = Mapping[str, Mapping[str, Setting]]


class _State:
    def __init__(self) -> None:
        self.calls: Calls = {}
        """The settings of each scope. Replaced and never changed, so readers need no lock."""
        self.lock = threading.RLock()


state = _State()


def configure(target: str, /, **options: Any) -> None:
    """Set options for a scheme (`"gs"`) or a prefix (`"gs://bucket"`); None restores a default.

    `cache` and `retry` take a `CacheConfig` and a `RetryPolicy`, or a dict to change single fields.
    The rest are the plugin's. Calls add up, and one that raises changes nothing. Files that are
    open keep the settings that they were opened with.
    """
    scheme, scope = scope_of(target)
    scope = respelt(scope, spellings_of(scheme))
    known = Options(scheme)
    source = f"configure({redact(target)!r})"
    with state.lock:
        settings = dict(state.calls.get(scope, {}))
        for name, value in options.items():
            if name in GROUPS and not isinstance(value, Mapping):
                settings = {n: s for n, s in settings.items() if not n.startswith(f"{name}.")}
                if value is None:
                    continue
            for setting in flatten(name, value, source):
                # In a CacheConfig, disk_dir=None is a choice: it outranks the environment.
                if setting.value is None and not isinstance(value, GROUPS["cache"]):
                    known.check_name(setting.name, source)
                    settings.pop(setting.name, None)
                else:
                    settings[setting.name] = known.parse(setting)
        resolve(scope, settings.values())
        state.calls = {s: v for s, v in {**state.calls, scope: settings}.items() if v}
    pass_to_children("configure", _Bequest())


def scope_of(target: str) -> tuple[str, str]:
    """The scheme of `target`, and what the URIs that it covers start with."""
    if not isinstance(target, str):
        raise TypeError(f"Expected a scheme or a URI prefix as a str, not {type(target).__name__}")
    name, _, prefix = target.partition("://")
    if not SCHEME.fullmatch(name):
        raise ValueError(
            f"{redact(target)!r} is neither a scheme, such as 'gs', nor a prefix, such as "
            "'gs://bucket' or 'file:///data'"
        )
    scheme, text = parse(f"{name}://{prefix}")
    return scheme, as_prefix(text)


class _Bequest:
    """Pickles as the calls made so far, and unpickles by making them the child's."""

    def __reduce__(self) -> tuple[Any, ...]:
        packed = {
            scope: [setting._replace(value=_pack(setting.value)) for setting in settings.values()]
            for scope, settings in state.calls.items()
        }
        return _inherit, (packed,)


def _inherit(packed: Mapping[str, list[Setting]]) -> _Bequest:
    inherited = {
        scope: {
            setting.name: setting._replace(value=_unpack(setting.value)) for setting in settings
        }
        for scope, settings in packed.items()
    }
    # The child has imported the main module again, whose calls are older than the parent's state,
    # but may hold a value that the parent could not send.
    for scope, settings in inherited.items():
        for name, own in state.calls.get(scope, {}).items():
            if name in settings and isinstance(settings[name].value, Untransferable):
                settings[name] = own
    state.calls = inherited
    return _Bequest()


def _pack(value: Any) -> bytes:
    import pickle

    try:
        return pickle.dumps(value)
    except Exception:  # One option must not keep every child from starting.
        return pickle.dumps(Untransferable())


def _unpack(data: bytes) -> Any:
    import pickle

    try:
        return pickle.loads(data)  # From our own parent, like the rest of the process object.
    except Exception:
        return Untransferable()


def _renew_lock() -> None:
    state.lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
