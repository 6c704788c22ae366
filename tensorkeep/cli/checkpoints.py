"""What the commands that read checkpoints share."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from ..checkpoint.formats.opening import find_file
from ..checkpoint.manager.inspecting import is_run
from ..checkpoint.progress import Meter
from ..filesystem.location import Location
from ..runtime.dtypes import RAGGED, byte_size
from ..runtime.table import Spec
from .terminal import progress


def holds_run(location: Location) -> bool:
    try:
        return not find_file(location) and is_run(location)
    except (PermissionError, io.UnsupportedOperation):  # It can still be read by name, or say why.
        return False


@contextlib.contextmanager
def metered(label: str) -> Iterator[Meter | None]:
    with progress(label) as report:
        yield Meter(report) if report else None


def size_of(spec: Spec) -> int | None:
    """None for strings, whose lengths are known only to their data."""
    return None if spec.dtype in RAGGED else byte_size(spec.dtype, spec.shape)


def spec_report(spec: Spec) -> dict[str, Any]:
    return {"dtype": spec.dtype, "shape": spec.shape, "bytes": size_of(spec)}
