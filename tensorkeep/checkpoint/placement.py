"""What newly loaded tensors become: whose they are, of which dtype, and on which device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..runtime.dtypes import Array, floating_name, is_floating
from ..runtime.registry import runtime_named
from ..runtime.table import Landing, RuntimeOps, Spec, finish_all
from .source import Fill, Source


def fills_of(tensor: int, landing: Landing) -> list[Fill]:
    return [
        Fill(tensor, block.data, None if tuple(block.data.shape) == landing.shape else block.start)
        for block in landing.blocks
    ]


class _Plan(NamedTuple):
    """How the tensors of one `Spec` are made."""

    runtime: RuntimeOps
    dtype: np.dtype[Any]
    land: Callable[[], Landing] | None


class Placement:
    """The `framework=`, `dtype=` and `device=` of a load."""

    def __init__(self, framework: str | None = None, dtype: Any = None, device: Any = None) -> None:
        self._runtime = None if framework is None else runtime_named(framework)
        self._dtype = None if dtype is None else floating_name(dtype)
        self.device = device

    def dtype_of(self, spec: Spec) -> str:
        return self._dtype if self._dtype and is_floating(spec.dtype) else spec.dtype

    def wrap(self, source: Source, spec: Spec, array: Array) -> Any:
        return self._runtime_for(source, spec).from_host(array, spec.kind, self.device)

    def allocate(
        self, source: Source, tensors: Sequence[int]
    ) -> tuple[list[Fill], Callable[[], list[Any]]]:
        """Memory for each tensor, and a function that makes the tensors once it is filled.

        Each has an allocation of its own, so that keeping one does not keep the others.
        """
        specs = list(map(source.specs.__getitem__, tensors))
        by_spec = {spec: self._plan(source, spec) for spec in set(specs)}
        plans = list(map(by_spec.__getitem__, specs))
        source.check(tensors)
        fills: list[Fill] = []
        landings: list[Landing] = []
        arrays: list[Array] = []
        for tensor, spec, (_, dtype, land) in zip(tensors, specs, plans, strict=True):
            if land:
                landings.append(landing := land())
                fills += fills_of(tensor, landing)
            else:
                arrays.append(array := np.empty(spec.shape, dtype))
                fills.append(Fill(tensor, array))

        def finish() -> list[Any]:
            landed, filled, device = iter(finish_all(landings)), iter(arrays), self.device
            return [
                next(landed) if land else runtime.from_host(next(filled), spec.kind, device)
                for spec, (runtime, _, land) in zip(specs, plans, strict=True)
            ]

        return fills, finish

    def _plan(self, source: Source, spec: Spec) -> _Plan:
        runtime, name = self._runtime_for(source, spec), self.dtype_of(spec)
        dtype = source.dtype_named(name)
        land = runtime.land_on and runtime.land_on(self.device, Spec(name, spec.shape, spec.kind))
        return _Plan(runtime, dtype, land)

    def _runtime_for(self, source: Source, spec: Spec) -> RuntimeOps:
        if self._runtime:
            return self._runtime
        name = spec.kind.partition(":")[0]
        try:
            return runtime_named(name)
        except (ImportError, ValueError) as error:
            raise ImportError(
                f"{source.location} holds {name!r:.60} tensors, which this process cannot make "
                f"({error}); install that library, or pass framework='numpy'"
            ) from error
