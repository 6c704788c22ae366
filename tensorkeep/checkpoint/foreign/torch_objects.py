"""Stand-ins for the values of a torch.save file that are not plain data, such as its tensors.

That includes objects of the classes that the program has allowed with
`torch.serialization.add_safe_globals`. Only those are ever made, and only they need PyTorch.
"""

import sys
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

from msgspec import Struct, structs

from ...process.properties import cached_property
from ...runtime.table import Shape, Spec
from .extents import Extent
from .pickles import Call

_NEVER_ALLOWED = ("os.", "sys.", "posix.", "nt.")  # As in torch's own weights-only loader.


class View(Struct, frozen=True):
    """A tensor, as a view of the storage in `extent`. Equal views are tied."""

    spec: Spec
    extent: Extent
    first: int
    strides: Shape
    is_conjugate: bool = False
    is_negative: bool = False


class Composite(Struct, eq=False):
    """A sparse or quantized tensor, taken apart as the codec `torch.composite` stores one."""

    layout: dict[str, Any]
    parts: dict[str, Any]


class Unreadable(Struct, eq=False):
    """A value that cannot be made. It blocks only the loads that ask for it."""

    reason: str


class Doubtful(Struct, eq=False):
    """A value that was made, but that a tree may be unable to hold, as when it has no codec."""

    value: Any


class TrustedObjects:
    """Makes allowed objects. They are given tensors of the meta device, since no data is read."""

    def __init__(self) -> None:
        self._storages: dict[View, Any] = {}
        self._views: dict[Any, View] = {}

    def find(self, name: str) -> Any:
        """The class or function of this name, if it is allowed."""
        return None if name.startswith(_NEVER_ALLOWED) else self._allowed.get(name)

    def call(self, call: Call) -> Doubtful | Unreadable:
        def make(args: Any, items: Any, pairs: Any, state: Any) -> Any:
            function = call.function
            made = function.__new__(function, *args) if call.is_new else function(*args)
            for item in items:
                made.append(item)
            for key, value in pairs:
                made[key] = value
            return _with_state(made, state)

        return self._attempt(make, call.args, call.items, call.pairs, call.state)

    def subclass(self, cls: Any, data: Any, state: Any) -> Doubtful | Unreadable:
        """A tensor of a subclass that keeps its values as a plain one does."""
        return self._attempt(lambda t, state: _with_state(t.as_subclass(cls), state), data, state)

    def wrapper(self, cls: Any, spec: Spec, strides: Shape, state: Any) -> Doubtful | Unreadable:
        """A tensor of a subclass that keeps its values in its attributes."""
        torch = sys.modules["torch"]

        def make(state: Any) -> Any:
            shell = torch.Tensor._make_wrapper_subclass(
                cls, spec.shape, strides, dtype=getattr(torch, spec.dtype), device="cpu"
            )
            return _with_state(shell, state)

        return self._attempt(make, state)

    def view_of(self, tensor: Any) -> View:
        """Where the values are of a tensor that an allowed object holds. Raises `TypeError`."""
        try:
            whole = self._views[tensor.untyped_storage()]
        except (AttributeError, KeyError, RuntimeError):
            raise TypeError("it holds a tensor that is not stored as such in the file") from None
        spec = Spec(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), whole.spec.kind)
        return structs.replace(
            whole,
            spec=spec,
            first=tensor.storage_offset(),
            strides=tensor.stride(),
            is_conjugate=whole.is_conjugate != tensor.is_conj(),
            is_negative=whole.is_negative != tensor.is_neg(),
        )

    @cached_property
    def _allowed(self) -> dict[str, Any]:
        torch = sys.modules.get("torch")  # A program that has not imported it has allowed nothing.
        entries = torch.serialization.get_safe_globals() if torch else ()
        named = (
            e if type(e) is tuple else (e, f"{e.__module__}.{e.__qualname__}") for e in entries
        )
        return {name: allowed for allowed, name in named}

    def _attempt(self, make: Callable[..., Any], *parts: Any) -> Doubtful | Unreadable:
        try:
            return Doubtful(make(*map(self._real, parts)))
        except _UnreadablePartError as error:
            return Unreadable(str(error))
        except Exception as error:  # Another library's constructor may raise anything.
            return Unreadable(f"its class could not make it ({error!r:.200})")

    def _real(self, value: Any) -> Any:
        """`value` as an allowed class expects it, with none of this module's stand-ins."""
        kind = type(value)
        if kind is Unreadable:
            raise _UnreadablePartError(value.reason)
        if kind is Doubtful:
            return self._real(value.value)
        if kind is View:
            return self._meta_tensor(value)
        if kind in (list, tuple, set, frozenset):
            return kind(map(self._real, value))
        if kind in (dict, OrderedDict, Counter):
            return kind({self._real(key): self._real(item) for key, item in value.items()})
        return value

    def _meta_tensor(self, view: View) -> Any:
        torch = sys.modules["torch"]
        if (storage := self._storages.get(view)) is None:
            storage = self._storages[view] = torch.UntypedStorage(view.extent.size, device="meta")
            self._views[storage] = view
        tensor = torch.empty(0, dtype=getattr(torch, view.spec.dtype), device="meta")
        return tensor.set_(storage, view.first, view.spec.shape, view.strides)


class _UnreadablePartError(Exception):
    pass


def _with_state(made: Any, state: Any) -> Any:
    """What pickle's BUILD does. The `__setstate__` of `torch.Tensor` is for another purpose."""
    if state is None:
        return made
    set_state = getattr(type(made), "__setstate__", None)
    if set_state not in (None, sys.modules["torch"].Tensor.__setstate__):
        made.__setstate__(state)
        return made
    attributes, slots = state if type(state) is tuple else (state, None)
    if attributes:
        vars(made).update(attributes)
    for name, value in (slots or {}).items():
        setattr(made, name, value)
    return made
