"""Reading every byte of a checkpoint or a run, and listing all that is wrong with it."""

import warnings
from collections.abc import Iterator
from functools import partial

from msgspec import Struct, field

from ...filesystem import FileChangedError
from ...filesystem.layers.caching import reading_the_store
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ..foreign.detect import open_file
from ..foreign.folders import find_entry, is_index
from ..foreign.huggingface import read_index
from ..foreign.opening import find_file
from ..format.errors import CorruptCheckpointError
from ..load.native import NativeSource
from ..load.source import ReadOptions, Source
from ..progress import Meter
from ..run.aliases import open_current
from ..run.index import Entry
from ..run.steps import Run
from .damage import Damage, merged

_IF_DELETED = "if you deleted it, `tensorkeep prune` takes it off the index"


class Verdict(Struct):
    """About one checkpoint, or the index of a run."""

    uri: str
    step: int | None = None
    format: str | None = None
    checksummed: bool | None = None
    tensor_count: int = 0
    bytes: int = 0
    damage: list[Damage] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """Tensors of a kind that cannot be read."""


@reading_the_store()
def verify_checkpoint(location: Location, meter: Meter | None = None) -> Verdict:
    verdict = Verdict(str(location))
    try:
        with open_current(location) as source:
            verdict.uri = str(source.location)  # Name the file that was chosen within a folder.
            _read_all(source, verdict, meter)
    except CorruptCheckpointError as error:
        damage = [] if verdict.format else _damage_to_shards(location, meter)
        verdict.damage += damage
        if all(found.uri != error.uri for found in damage):
            verdict.damage += merged([error])
    return verdict


def _damage_to_shards(location: Location, meter: Meter | None) -> list[Damage]:
    """A folder of whole files does not open if one is damaged, so each is verified by itself."""
    found = Verdict(str(location))
    for shard, tensors in _listed_shards(location):
        try:
            if (stat := find_file(shard)) is None:
                raise CorruptCheckpointError(shard, "it is missing")
            with open_file(shard, stat, is_shard=True) as source:
                _read_all(source, found, meter)
                if absent := sorted(set(tensors) - set(source.leaves.names)):
                    problem = "it lacks tensors that the index says it has"
                    found.damage.append(Damage(str(shard), problem, absent))
        except CorruptCheckpointError as error:
            found.damage.append(Damage(str(shard), error.problem, sorted(tensors)))
    return found.damage


def _listed_shards(location: Location) -> list[tuple[Location, list[str]]]:
    """Each shard and its tensors' names, if `location` is a sound index or the folder of one."""
    try:
        index, stat = (location, found) if (found := find_file(location)) else find_entry(location)
        homes = read_index(index, stat) if is_index(index.name) else {}
    except (FileNotFoundError, PermissionError, ValueError, CorruptCheckpointError):
        return []
    files: dict[str, list[str]] = {}
    for name, file in homes.items():
        files.setdefault(file, []).append(name)
    return [(index.parent / file, files[file]) for file in sorted(files)]


def _read_all(source: Source, verdict: Verdict, meter: Meter | None) -> None:
    refused = list(source.refusals)
    verdict.unchecked = source.names_of(refused)
    _read(source, sorted(set(range(len(source.specs))) - set(refused)), verdict, meter)


def verify_run(root: Location, meter: Meter | None = None) -> Iterator[Verdict]:
    """A verdict on each step, after one on the index if that is damaged."""
    run = Run(root, read_only=True)
    index = run.file.location
    if problem := run.file.problem():
        problem += ", so the steps' own folders count until the next save mends it"
        if find_file(index):
            yield Verdict(str(index), damage=[Damage(str(index), problem, [])])
        else:  # The steps may have been saved one by one, or copied here.
            warnings.warn(f"{index}: {problem}", stacklevel=2)
    listed, gone = run.survey()
    entries = [entry for entry in listed.steps if entry.attempt not in gone]
    if deleted := [entry.folder for entry in listed.steps[:-1] if entry.attempt in gone]:
        warnings.warn(f"{root} has no {', '.join(deleted[:10])}; {_IF_DELETED}", stacklevel=2)
    sound: set[tuple[object, ...]] = set()  # Incremental steps share pieces, which are read once.

    def read_step(verdict: Verdict, source: NativeSource) -> None:
        keys = [
            {(piece.shard, piece.offset, piece.digests, piece.chains) for _, piece in pieces}
            for pieces in source.pieces_of(range(len(source.specs)))
        ]
        _read(source, [n for n, own in enumerate(keys) if not own <= sound], verdict, meter)
        if not verdict.damage:
            sound.update(key for own in keys for key in own if key[0].pooled)

    for entry in entries:
        verdict = Verdict(str(root / entry.folder), entry.step)
        try:
            run.read(entry, partial(read_step, verdict))
        except CorruptCheckpointError as error:
            verdict.damage += merged([error])
        except FileChangedError:
            if run.file.read().entry(entry.step) == entry:
                raise
            continue  # A live job has retired it.
        yield verdict
    for entry in listed.steps[-1:]:
        if entry.attempt in gone:
            yield Verdict(str(root / entry.folder), entry.step, damage=[lost_latest(root, entry)])


def lost_latest(root: Location, entry: Entry) -> Damage:
    """People delete old steps to make room, but a missing latest one suggests a partial copy."""
    return Damage(str(root / entry.folder), f"this latest step is missing; {_IF_DELETED}", [])


def _read(source: Source, tensors: list[int], verdict: Verdict, meter: Meter | None) -> None:
    specs = source.specs
    verdict.format, verdict.checksummed = source.format, source.checksummed
    verdict.tensor_count = len(specs) - len(source.file_tensors)
    verdict.bytes = sum(spec.nbytes for spec in specs)
    errors: list[CorruptCheckpointError] = []
    options = ReadOptions(
        caching=Caching.REFRESH, thorough=True, meter=meter, on_damage=errors.append
    )
    source.verify(tensors, options)
    verdict.damage += merged(errors)
    if not errors:
        source.check(tensors)
