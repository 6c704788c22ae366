"""The range, the mean and the NaNs of stored tensors."""

from collections.abc import Iterable

from ...runtime.dtypes import Array, dtype_named
from ..load.source import Fill, ReadOptions, Source
from ..progress import Meter
from .numbers import Statistics, is_numeric, merge_statistics, summarize
from .streaming import Sink, strips


def statistics_of(
    source: Source, tensors: Iterable[int], meter: Meter | None = None
) -> dict[int, Statistics]:
    """For those of the tensors that hold numbers."""
    specs = {tensor: source.specs[tensor] for tensor in tensors}
    sinks = {
        tensor: Sink(spec.dtype, spec.shape, _summarize)
        for tensor, spec in specs.items()
        if is_numeric(dtype_named(spec.dtype))
    }
    source.check(list(sinks))
    source.read([Fill(tensor, sink) for tensor, sink in sinks.items()], ReadOptions(meter=meter))
    return {tensor: merge_statistics(sink.results()) for tensor, sink in sinks.items()}


def _summarize(index: tuple[slice, ...], values: Array) -> Statistics:
    return merge_statistics(map(summarize, strips(values)))
