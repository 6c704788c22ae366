"""Codecs: how a type that is neither a tensor nor a container becomes a tree, and back.

A checkpoint holds only a codec's name. What that name runs is up to the program that loads it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Codec:
    """Stores the instances of exactly `cls` as the tree that `encode` returns."""

    cls: type
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]
    update: Callable[[Any, Any], object] | None = None
    """(target, decoded) sets a target of `into=` in place. By default it is replaced."""


def taking(kind: type, decode: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`decode`, for a stored tree of just this type. Given a range, `list` might never return."""

    def checked(tree: Any) -> Any:
        if type(tree) is not kind:
            raise TypeError(f"a {type(tree).__name__} is stored in place of a {kind.__name__}")
        return decode(tree)

    return checked


class UnknownCodecError(ValueError):
    """A tree needs a codec that this process has not registered."""


_by_type: dict[type, Codec] = {}
_by_name: dict[str, Codec] = {}


def register_codec(
    cls: type[_Value],
    *,
    name: str,
    encode: Callable[[_Value], Any],
    decode: Callable[[Any], _Value],
) -> None:
    """Save instances of `cls` as `encode(value)`, which may hold tensors; `decode` undoes that.

    `name` is stored, so keep it for good. Registering it again, as a notebook does when it
    redefines a class, replaces the codec.
    """
    if not isinstance(cls, type) or not callable(encode) or not callable(decode):
        raise TypeError("register_codec takes a class, and functions for encode= and decode=")
    if not isinstance(name, str) or not name or not name.isprintable():
        raise ValueError(f"A codec's name is printable text, not {name!r}")
    if any(codec.name == name for codec in _standard()):
        raise ValueError(f"The codec name {name!r} is built in; choose another")
    _by_type[cls] = _by_name[name] = Codec(cls, name, encode, decode)


def codec_of(value: object) -> Codec | None:
    from .registry import runtimes_in_use

    kind = type(value)
    if codec := _by_type.get(kind) or next((c for c in _standard() if c.cls is kind), None):
        return codec
    return next((c for ops in runtimes_in_use() for c in ops.codecs if c.cls is kind), None)


def codec_named(name: str) -> Codec:
    from .registry import is_runtime, runtime_named

    codec = _by_name.get(name) or _find(name, _standard())
    if codec is None and is_runtime(runtime := name.partition(".")[0]):
        try:
            codec = _find(name, runtime_named(runtime).codecs)
        except ImportError:  # Any checkpoint loads with NumPy alone, so the plain tree must do.
            codec = Codec(object, name, _unchanged, _unchanged)
    if codec is None:
        raise UnknownCodecError(
            f"it holds a value saved by the codec {name!r:.80}; call tensorkeep.register_codec "
            "with that name first, or leave the value out with select="
        )
    return codec


def _unchanged(tree: Any) -> Any:
    return tree


def _find(name: str, codecs: Iterable[Codec]) -> Codec | None:
    return next((codec for codec in codecs if codec.name == name), None)


def _standard() -> Iterable[Codec]:
    from .standard_codecs import CODECS  # On need: it imports a dozen modules.

    return CODECS
