"""Finding a model's side files and weights at a URI, whichever way it was stored."""

import errno
import operator
from collections.abc import Callable, Container, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeAlias

from ...checkpoint.foreign.detect import open_file, open_source
from ...checkpoint.foreign.export import unwrapped
from ...checkpoint.foreign.huggingface import ADAPTER_ENTRIES, MODEL_ENTRIES
from ...checkpoint.foreign.model_files import FolderFiles, list_folder, names_a_model, side_files_in
from ...checkpoint.foreign.opening import find_file
from ...checkpoint.foreign.staging import Staged, staged_for
from ...checkpoint.format import manifest
from ...checkpoint.format.errors import CorruptCheckpointError
from ...checkpoint.format.side_files import check_names
from ...checkpoint.load.source import SideFiles, Source
from ...checkpoint.load.versions import changed, confirm_version
from ...checkpoint.run import names as run_names
from ...checkpoint.run.aliases import open_current
from ...checkpoint.run.steps import StepInfo, list_steps
from ...filesystem import Stat, run_parallel
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ...process.properties import cached_property

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"

OpenWeights: TypeAlias = Callable[[], tuple[Source, dict[str, int]]]
"""() -> a source, and the number in it of each of the model's tensors."""


class StoredModel(ExitStack):
    """A Hugging Face folder, a checkpoint with side files, or the latest step of a run."""

    def __init__(
        self, location: Location, subfolder: str = "", passed_over: Container[int] = ()
    ) -> None:
        super().__init__()
        subfolder = subfolder.strip("/")
        listing = _list(location)
        if manifest.NAME not in listing and (moved := _in_spare_folder(location)):
            location, listing = moved, _list(moved)
        if subfolder and listing.keys().isdisjoint([manifest.NAME, run_names.INDEX]):
            check_names([subfolder])
            location, subfolder = location / subfolder, ""
            listing = _list(location)
        self.location, self._listing = location, listing
        self._prefix = f"{subfolder}/" if subfolder else ""
        self.steps: list[StepInfo] = []
        """Of a run, those that are not `passed_over`. The last one is read."""
        # A Trainer's output folder may be a run, and have the final export in it as well.
        if run_names.INDEX in listing and not any(map(names_a_model, listing)):
            self.steps = [step for step in list_steps(location) if step.step not in passed_over]
            if not self.steps:
                raise location.error(errno.ENOENT, "This run has no step yet")

    @cached_property
    def _source(self) -> Source | None:
        """The checkpoint that holds it all, unless this is a Hugging Face folder."""
        if self.steps:
            step = self.steps[-1].location
            try:
                return self.enter_context(open_source(step))
            except FileNotFoundError:
                raise CorruptCheckpointError(step / manifest.NAME, "it is missing") from None
        if manifest.NAME in self._listing or not self._listing:
            return self.enter_context(open_current(self.location))
        return None

    @cached_property
    def _staged(self) -> dict[str, Staged]:
        """The model that an unfinished export has left, by the entry that stands for it."""
        listing, kinds = self._listing, (MODEL_ENTRIES, ADAPTER_ENTRIES)
        entries = filter(None, (next(filter(listing.__contains__, kind), None) for kind in kinds))
        return {n: staged for n in entries if (staged := staged_for(self.location / n, listing[n]))}

    def has_lost_its_step(self) -> bool:
        """Whether this is a run whose trainer has since retired or replaced the chosen step."""
        if not self.steps:
            return False
        chosen = self.steps[-1].step, self.steps[-1].time_ns
        return chosen not in [(step.step, step.time_ns) for step in list_steps(self.location)]

    def has(self, name: str) -> bool:
        return name in self.files(nested=False)

    def files(self, *, nested: bool) -> Mapping[str, bytes]:
        """Its side files. Without `nested`, folders need not be looked into."""
        files: Mapping[str, bytes]
        if self._source and (files := self._source.files):
            prefix = self._prefix
            names = [name.removeprefix(prefix) for name in files if name.startswith(prefix)]
            return SideFiles(names, lambda name: files[prefix + name])
        listing = {n: stat for n, stat in self._listing.items() if nested or not stat.is_directory}
        files = FolderFiles(self.location, side_files_in(self.location, listing))
        for staged in self._staged.values():
            files = staged.over(files)
        return files

    def lacks(self, what: str) -> OSError:
        return self.location.error(errno.ENOENT, f"There is no {what} here")

    def weights(
        self, named: str | None, variant: str | None = None, use_safetensors: bool | None = None
    ) -> dict[str, OpenWeights]:
        """Its sets of weights, each under the name of the one file that would hold it.

        Ask once the side files are read: an export that changes those first replaces the old
        weights' entry, so if that is still there, the two belong together.

        Args:
            named: The file that the config names, in place of the usual ones.
        """
        if source := self._source:
            is_adapter = self.has(ADAPTER_CONFIG) and not self.has(CONFIG)
            entries = ADAPTER_ENTRIES if is_adapter else MODEL_ENTRIES
            subtree = f"adapters/{self._prefix}" if self._prefix else "model/"
            return {entries[0]: partial(_weights_in, source, subtree)}
        usual = [
            _with_variant(name, variant)
            for name in MODEL_ENTRIES
            if use_safetensors in (None, ".safetensors" in name)
        ]
        choices = {MODEL_ENTRIES[0]: [named] if named else usual}
        choices[ADAPTER_ENTRIES[0]] = list(ADAPTER_ENTRIES)
        found = {stub: entry for stub, names in choices.items() if (entry := self._first(names))}
        if not found:
            raise self.lacks(f"{' or '.join(choices[MODEL_ENTRIES[0]])}, nor an adapter,")
        # Some models keep a head in a file of its own.
        extras = [n for n in self._listing if n.endswith(".safetensors") and "model" not in n]
        check_names(extras)
        return {stub: partial(self._open, name) for stub, name in found.items()} | {
            name: partial(self._open, name) for name in extras
        }

    def _first(self, names: list[str]) -> str | None:
        check_names(names)
        if name := next(filter(self._listing.__contains__, names), None):
            return name
        # A store that cannot list was asked only for the usual names.
        for name in set(names) - {*MODEL_ENTRIES, *ADAPTER_ENTRIES}:
            if stat := find_file(self.location / name):
                self._listing[name] = stat
        return next(filter(self._listing.__contains__, names), None)

    def _open(self, name: str) -> tuple[Source, dict[str, int]]:
        entry, listed = self.location / name, self._listing[name]
        if (stat := listed if listed.version else entry.find(Caching.REFRESH)) is None:
            raise changed(self.location)
        file = staged[:2] if (staged := self._staged.get(name)) else (entry, stat)
        calls: list[Callable[[], Any]] = [
            lambda: self.enter_context(open_file(*file)),
            partial(confirm_version, entry, stat),
        ]
        try:
            return _weights_in(run_parallel(operator.call, calls, workers=2)[0], "model/")
        except Exception:
            confirm_version(entry, stat)  # A missing shard is no damage if an export has just won.
            raise


def _list(folder: Location) -> dict[str, Stat]:
    return list_folder(folder, [*MODEL_ENTRIES, *ADAPTER_ENTRIES, manifest.NAME, run_names.INDEX])


def _in_spare_folder(place: Location) -> Location | None:
    """Where the step that `place` names lies, if it was saved while its own folder was in use."""
    step = run_names.step_of(place.name)
    if step is None or place.name != run_names.step_folder(step):
        return None
    with suppress(PermissionError):  # A role may be allowed only below this folder.
        if (place.parent / run_names.INDEX).find(Caching.REFRESH):
            return next((s.location for s in list_steps(place.parent) if s.step == step), None)
    return None


def _with_variant(name: str, variant: str | None) -> str:
    stem, _, suffix = name.rpartition(".")
    return f"{stem}.{variant}.{suffix}" if variant else name


def _weights_in(source: Source, subtree: str) -> tuple[Source, dict[str, int]]:
    """The tensors under `subtree`, or else all, if they are a flat state dict."""
    named = dict(zip(source.leaves.names, source.leaves.nodes, strict=True))
    named = {
        n.removeprefix(subtree): at for n, at in named.items() if n.startswith(subtree)
    } or named
    # transformers would only warn of names that it does not know, and leave the model random.
    if not named or (nested := next((name for name in named if "/" in name), None)):
        held = f"{nested!r:.200}" if named else "no tensor"
        raise ValueError(
            f"Cannot load {source.location} as a model: it holds {held}, but needs a state dict of "
            "plain tensors, by itself or under 'model'; `tensorkeep convert --subtree` makes one"
        )
    return source, dict(zip(unwrapped(list(named), None), named.values(), strict=True))
