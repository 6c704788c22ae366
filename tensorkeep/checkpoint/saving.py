"""`save`."""

from collections.abc import Mapping
from typing import Any

from ..filesystem.location import Location, locate
from ..filesystem.uri import URI
from ..runtime.flatten import flatten, flatten_metadata
from . import limits
from .formats import WRITERS, format_for
from .progress import Progress, metering
from .source import Contents


def save(
    uri: URI,
    state: Any,
    *,
    metadata: Mapping[str, Any] | None = None,
    overwrite: bool = True,
    format: str | None = None,
    progress: Progress = False,
) -> None:
    """Store `state`, a tensor or any tree of tensors and plain values, all or nothing.

    When this returns the checkpoint is durable. Until then, readers get the previous one.

    Args:
        uri: A folder, or a name ending in `.safetensors` for one standard file.
        metadata: Small values that `open_checkpoint` gives without reading any tensor.
        overwrite: If False, raise `FileExistsError` where a checkpoint exists. Of several writers
            exactly one wins.
        format: Overrides the format that the name implies.
        progress: True for a bar on standard error, or a function of (bytes done, bytes in all).
    """
    location = locate(uri)
    write = WRITERS[format_for(location, format)]
    contents = contents_of(location, state, metadata)
    with metering(progress, "Saving") as meter:
        write(location, contents, overwrite=overwrite, meter=meter)


def contents_of(location: Location, state: Any, metadata: Mapping[str, Any] | None) -> Contents:
    """Take `state` apart, or refuse it before anything is written."""
    try:
        tree, tensors = flatten(state)
        limits.check_tensor_count(len(tensors))
        return Contents(tree, flatten_metadata(metadata), tensors)
    except (TypeError, ValueError) as error:
        error.args = (f"Cannot save to {location}: {error}",)
        raise
