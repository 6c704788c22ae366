"""What the user asks of one save, and all that can be refused without asking the store."""

import operator
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...runtime.flatten import metadata_dict
from . import names
from .retention import METRICS_KEY, Retention


@dataclass(frozen=True, kw_only=True)
class Order:
    step: int
    metrics: dict[str, float]
    rewind: bool
    incremental: bool
    retention: Retention

    def with_metrics(self, metadata: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
        """The step's metadata, from which a lost index gets the metrics back."""
        if isinstance(metadata, Mapping) and METRICS_KEY in metadata:
            raise ValueError(
                f"metadata cannot have {METRICS_KEY!r}, where the metrics go; pass those as "
                "metrics=, or use another key"
            )
        if not self.metrics or not isinstance(metadata, Mapping | None):
            return metadata
        if (name := self.retention.best_metric) and name not in self.metrics:
            message = f"metrics has no {name!r}, so keep_best will not keep such a step"
            warnings.warn(message, stacklevel=4)
        return metadata_dict(metadata) | {METRICS_KEY: self.metrics}


def checked_step(step: Any) -> int:
    try:
        number = operator.index(None if isinstance(step, bool) else step)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"A step is a whole number, not {step!r:.60}") from None
    if not 0 <= number < names.MAX_STEP:
        raise ValueError(f"A step is from 0 to below {names.MAX_STEP:.0e}, and {number} is not")
    return number
