"""What newly loaded tensors become: whose they are, of which dtype, and on which device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from ...runtime.dtypes import Array, floating_name, is_floating
from ...runtime.registry import runtime_named
from ...runtime.table import Landing, RuntimeOps, Spec, finish_all
from ...runtime.tree import parts_of_tensors
from .source import Fill, Source


def fills_of(tensor: int, landing: Landing) -> list[Fill]:
    return [
        Fill(tensor, block.data, None if tuple(block.data.shape) == landing.shape else block.start)
        for block in landing.blocks
    ]


class _Plan(Struct):
    """How the tensors of one `Spec` are made."""

    runtime: RuntimeOps
    dtype: np.dtype[Any]
    land: Callable[[], Landing] | None
    """Makes the memory for one, if the runtime wants other memory than a NumPy array."""


class Placement:
    """The `framework=`, `dtype=` and `device=` of a load."""

    def __init__(self, framework: str | None = None, dtype: Any = None, device: Any = None) -> None:
        self._runtime = None if framework is None else runtime_named(framework)
        self._dtype = None if dtype is None else floating_name(dtype)
        self.device = device

    def specs_of(self, source: Source, tensors: Sequence[int]) -> list[Spec]:
        """What these tensors become. A quantized one's parts, such as its scales, are not cast."""
        specs = list(map(source.specs.__getitem__, tensors))
        if self._dtype is None:
            return specs
        parts = set(parts_of_tensors(source.tree))
        return [
            Spec(self._dtype, spec.shape, spec.kind)
            if is_floating(spec.dtype) and tensor not in parts
            else spec
            for tensor, spec in zip(tensors, specs, strict=True)
        ]

    def wrap(self, source: Source, spec: Spec, array: Array) -> Any:
        return self._runtime_for(source, spec).from_host(array, spec.kind, self.device)

    def allocate(
        self, source: Source, tensors: Sequence[int]
    ) -> tuple[list[Fill], Callable[[], list[Any]]]:
        """Memory for each tensor, and a function that makes the tensors once it is filled.

        Each has an allocation of its own, so that keeping one does not keep the others.
        """
        specs = self.specs_of(source, tensors)
        by_spec = {spec: self._plan(source, spec) for spec in set(specs)}
        plans = list(map(by_spec.__getitem__, specs))
        source.check(tensors)
        fills: list[Fill] = []
        landings: list[Landing] = []
        arrays: list[Array] = []
        for tensor, spec, plan in zip(tensors, specs, plans, strict=True):
            if plan.land:
                landings.append(landing := plan.land())
                fills += fills_of(tensor, landing)
            else:
                arrays.append(array := np.empty(spec.shape, plan.dtype))
                fills.append(Fill(tensor, array))

        def finish() -> list[Any]:
            landed, filled, device = iter(finish_all(landings)), iter(arrays), self.device
            return [
                next(landed) if how.land else how.runtime.from_host(next(filled), spec.kind, device)
                for spec, how in zip(specs, plans, strict=True)
            ]

        return fills, finish

    def _plan(self, source: Source, spec: Spec) -> _Plan:
        runtime, dtype = self._runtime_for(source, spec), source.dtype_named(spec.dtype)
        land = runtime.land_on and runtime.land_on(self.device, spec)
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
