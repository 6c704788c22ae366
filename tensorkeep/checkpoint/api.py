"""The public calls that save and load: their arguments, and the choice of a format."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from msgspec.structs import asdict

from ..filesystem.location import Location, locate
from ..filesystem.uri import URI
from ..runtime.scope import Scope
from ..runtime.scope.renaming import Rename
from .foreign.writers import WRITERS, format_for
from .load.pipeline import load as load_from
from .load.targets import Placement
from .load.versions import again_if_stale
from .progress import Progress
from .ranks.team import Team
from .run.aliases import open_current
from .run.guarding import spare_runs
from .save import background, pipeline
from .save.commit import Destination, Ticket, folder_destination
from .save.payloads import Contents, SendOptions, WriteOptions
from .save.preflight import Preflight
from .save.report import SaveReport

_NATIVE = "tensorkeep"


def save(
    uri: URI,
    state: Any,
    *,
    metadata: Mapping[str, Any] | None = None,
    files: Mapping[str, bytes] | None = None,
    overwrite: bool = True,
    format: str | None = None,
    compress: bool = False,
    progress: Progress = False,
    collective: bool = False,
    from_rank0: str | Iterable[str] = (),
) -> SaveReport:
    """Store `state`, a tensor or any tree of tensors and plain values, all or nothing.

    When this returns the checkpoint is durable. Until then, readers get the previous one. If
    `state` holds tensors that are spread over several ranks, every rank must make this call.

    Args:
        uri: A folder, or a name ending in `.safetensors` for one standard file.
        metadata: Small values that `open_checkpoint` gives without reading any tensor.
        files: Side files by name, such as a model's config, which are committed with the tensors.
        overwrite: If False, raise `FileExistsError` where a checkpoint exists. Of several writers
            exactly one wins.
        format: Overrides the format that the name implies.
        compress: Store the tensors compressed, without loss, for a store that is slow or dear.
        progress: True for a bar on standard error, or a function of (bytes done, bytes in all).
        collective: True if every rank makes this call with the same plain tensors, as under DDP.
            They then share the writing.
        from_rank0: Patterns, as for `select`, over the values that may differ between ranks and
            of which rank 0's are to be kept.
    """
    preflight = Preflight(state, collective=collective, from_rank0=from_rank0)
    request = _request(preflight, uri, metadata, files, format, overwrite, compress)
    return pipeline.save(background.PLAIN, request, progress)


def save_async(
    uri: URI,
    state: Any,
    *,
    metadata: Mapping[str, Any] | None = None,
    files: Mapping[str, bytes] | None = None,
    overwrite: bool = True,
    format: str | None = None,
    compress: bool = False,
    overlap: bool = False,
    collective: bool = False,
    from_rank0: str | Iterable[str] = (),
) -> Future[SaveReport]:
    """Like `save`, but returns as soon as it has a snapshot, and `state` may change again.

    One save is in flight at a time: this first waits for the previous one, and if that failed and
    nobody has asked its future, this stores `state` and then raises the failure. The process waits
    for the save before it exits. A collective save also waits until every rank has come, and
    each rank copies only what it is to write.

    Args:
        overlap: Return before the snapshot is copied. The next optimizer step waits for the copy.
            What is stored is still the state at this call, or else the save fails.
    """
    preflight = Preflight(state, collective=collective, from_rank0=from_rank0)
    request = _request(preflight, uri, metadata, files, format, overwrite, compress)
    return pipeline.save_async(background.PLAIN, request, overlap=overlap)


def _request(
    preflight: Preflight,
    uri: URI,
    metadata: Mapping[str, Any] | None,
    files: Mapping[str, bytes] | None,
    format: str | None,
    overwrite: bool,
    compress: bool,
) -> pipeline.Request:
    with preflight:
        location = locate(uri)
        contents = preflight.flatten(location, metadata, files)
        format = _format(location, format, preflight, compress)
    team = preflight.join()
    target = _target(location, format, team, overwrite, compress)
    return pipeline.Request(location, contents, target, team, preflight.begun_at)


def _format(location: Location, format: str | None, preflight: Preflight, compress: bool) -> str:
    format = format_for(location, format)
    if compress and format != _NATIVE:
        raise ValueError(
            f"Cannot save to {location}: the {format} format cannot hold compressed tensors; "
            "leave out compress=, or save to a folder in the default format"
        )
    if preflight.is_shared and format != _NATIVE:
        raise ValueError(
            f"Cannot save to {location}: several ranks cannot write the {format} format; save to "
            "a folder in the default format, and convert that"
        )
    return format


def _target(
    location: Location, format: str, team: Team, overwrite: bool, compress: bool
) -> Destination[Ticket] | pipeline.Export:
    def export(contents: Contents, sending: SendOptions) -> None:
        options = WriteOptions(overwrite=overwrite, guard=spare_runs, **asdict(sending))
        WRITERS[format](location, contents, options)

    if format != _NATIVE:
        return export
    return folder_destination(
        location, team, overwrite=overwrite, guard=spare_runs, compress=compress
    )


def load(
    uri: URI,
    *,
    framework: str | None = None,
    subtree: str | None = None,
    rename: Rename | None = None,
    select: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    dtype: Any = None,
    device: Any = None,
    into: Any = None,
    strict: bool = True,
    verify: bool = True,
    progress: Progress = False,
) -> Any:
    """The state that was saved at `uri`, with the same structure and the same kinds of tensor.

    Args:
        framework: Whose tensors to return: "numpy", "torch", "jax", "tensorflow", or another's.
        subtree: The name of the part to load. All other names are then relative to it.
        rename: A dict of old prefixes and new ones, or a function from a stored name to a new one.
        select: fnmatch patterns over the new names, in which `*` crosses `/`. Other dict entries
            are left out, and other list items are None.
        exclude: Patterns likewise, for names that are neither loaded nor required.
        dtype: Casts the floating-point tensors, and no others.
        device: Where to place the tensors, as their framework names it.
        into: A tree like the saved one. Its tensors and modules are filled in place, and the rest
            is replaced. Names and shapes are checked before anything changes.
        strict: If False, `into` may have entries that the checkpoint lacks, and lack some. A
            warning names them.
        verify: If False, skip the checksums, to salvage what is left of a damaged checkpoint.
        progress: True for a bar on standard error, or a function of (bytes done, bytes in all).
    """
    placement = Placement(framework, dtype, device)
    scope = Scope.of(subtree=subtree, rename=rename, select=select, exclude=exclude)
    opener = partial(open_current, location := locate(uri))
    options: dict[str, Any] = {"into": into, "strict": strict, "verify": verify}
    read = partial(load_from, opener, placement, scope, progress=progress, **options)
    # Without `strict`, a target that the new version lacks would keep the old one's values.
    return again_if_stale(location, read) if strict or into is None else read()
