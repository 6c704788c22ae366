"""An index made from the folders of a run that has none: a new run, or one that lost it."""

import contextlib
from collections.abc import Iterable

from ...filesystem import run_parallel
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ...runtime.tree import build
from ..format import manifest
from ..format.errors import CorruptCheckpointError
from ..format.pieces import Shard, digest
from ..load.manifest_file import ManifestFile
from ..load.versions import find_surely
from . import names
from .index import Entry, Index
from .retention import METRICS_KEY, checked_metrics


def folders_of(root: Location) -> dict[str, int]:
    """The folders that are named as a run's, each with its step."""
    steps = {
        name: names.step_of(name) for name, stat in root.children("step_") if stat.is_directory
    }
    return {name: step for name, step in steps.items() if step is not None}


def rebuild(root: Location) -> Index:
    found = run_parallel(
        lambda folder: describe(root, *folder),
        folders_of(root).items(),
        workers=root.capabilities.concurrency,
    )
    entries = sorted(filter(None, found), key=lambda entry: (entry.step, entry.time_ns))
    evidence = [entry for entry in entries if names.EVIDENCE_FOLDER.fullmatch(entry.folder)]
    steps = {entry.step: entry for entry in entries if names.STEP_FOLDER.fullmatch(entry.folder)}
    return Index(steps=list(steps.values()), evidence=evidence)


def describe(root: Location, folder: str, step: int) -> Entry | None:
    """What the folder's own manifest says, if it has one."""
    location = root / folder / manifest.NAME
    if (stat := find_surely(location)) is None:
        return None
    # A stand-in owns no file, so what a plain save wrote is listed but never deleted.
    stand_in = f"run-{digest(f'{folder} {stat}'.encode()).hex()[:20]}"
    try:
        file = ManifestFile(location, stat, Caching.REFRESH)
        pooled = pooled_names(file.shards())
    except CorruptCheckpointError:
        return Entry(step, folder, stand_in, stat.mtime_ns or 0, pooled=None)
    metrics = metrics_in(file)
    attempt = file.head.attempt if names.is_attempt(file.head.attempt) else stand_in
    return Entry(step, folder, attempt, stat.mtime_ns or 0, metrics, pooled, is_complete=True)


def metrics_in(file: ManifestFile) -> dict[str, float]:
    with contextlib.suppress(TypeError, ValueError):  # Somebody else's idea of metrics.
        return checked_metrics(build(file.head.metadata, raw=True).get(METRICS_KEY))
    return {}


def pooled_names(shards: Iterable[Shard]) -> tuple[str, ...]:
    return tuple(sorted({s.name for s in shards if s.pooled and names.attempt_of(s.name)}))
