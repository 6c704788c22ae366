"""How an export's files take their places in a Hugging Face folder, or are rolled back.

Loaders find a model by its entry, which is the index or an only file of weights. So the entry is
written last. An older model is replaced in that one step, unless one of its side files has to
change. Then the new one is staged, and other loaders find none for a while, so that needs
`overwrite`. Either way, one conditional write of the entry settles a race.

Shards of ours without an index are those of an export that was killed, or is still under way. A new
export writes beside them under other names, and deletes them only once its own index has won.
"""

import contextlib
import errno
import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Self, TypeAlias

from ...filesystem import FileChangedError, Stat, rmtree, run_parallel
from ...filesystem.location import Conditions, Location
from ...filesystem.store import Caching
from ..format import manifest, single_file
from ..load.versions import version_of
from ..save.commit import lost, refuse_unsafe
from ..save.payloads import WriteOptions
from ..save.shards import delete_quietly
from . import staging
from .huggingface import ADAPTER_ENTRIES, INDEX_NAME, MODEL_ENTRIES
from .model_files import MAX_SIDE_FILE_BYTES, SHARD_NAME, names_a_model
from .opening import find_file, read_start

_MARKED_BYTES = 128  # Enough of a file to tell that we wrote it.
_MODEL_NAME = re.compile(r"(pytorch_)?model\.")  # An entry, or that of a variant such as `fp16`.
_log = logging.getLogger("tensorkeep.checkpoint")

Send: TypeAlias = Callable[[Conditions], None]
_Prepare: TypeAlias = Callable[[str], tuple[bytes, Send]]
"""A name -> how the entry begins, and a function that writes it under that name."""


class Export:
    """The changes that one export makes to a folder. If it fails, `with` rolls them back."""

    def __init__(
        self,
        folder: Location,
        files: Mapping[str, bytes],
        options: WriteOptions,
        entries: Sequence[str],
        may_replace: bool,
    ) -> None:
        """`entries` are the names by which loaders would find a model of this kind."""
        self._folder, self._options, self._entries = folder, options, entries
        if name := next(filter(names_a_model, files), None):
            raise ValueError(f"Cannot save to {folder}: {name!r:.200} would be taken for weights")
        options.guard(folder)
        if find_file(folder):
            reason = "This is a file, and a Hugging Face model is a folder"
            raise folder.error(errno.ENOTDIR, reason)
        names = dict(folder.children())
        self._old_entries = self._find([name for name in entries if name in names])
        # An export that left a note may have written any of its files, or may do so yet.
        self._unsettled = self._files_staged_in(names | self._old_entries)
        self._staged = {n.removesuffix(staging.ENTRY_SUFFIX) for n in names if _is_staged(n)}
        self._survey_weights(names, may_replace)
        self._survey_side_files(files, may_replace)
        self._begun: dict[str, bytes] = {}
        """How each file begins that this export may have written."""
        self._removed_entries: dict[str, bytes | None] = {}
        """The old model's entries that gave way to our note, with the bytes to put them back."""
        self._note: dict[str, Stat] = {}
        self._displaced: dict[str, bytes | None] = {}
        """The side files that may have given way to our placeholders, with their bytes."""
        self._stage = staging.new_name()
        self._has_rival = False

    @property
    def _follows_unfinished(self) -> bool:
        """Whether the folder's only entry is an earlier export's note."""
        return bool(self._unsettled) and len(self._old_entries) == 1

    def _survey_weights(self, names: Collection[str], may_replace: bool) -> None:
        """Note which weights the folder has, and refuse those that are not ours to replace."""
        folder, entries = self._folder, self._entries
        weights = set(filter(names_a_model, names))
        self._had_model = not all(map(SHARD_NAME.fullmatch, weights))
        if self._follows_unfinished and self._options.overwrite:
            weights -= self._old_entries.keys()
        # Shards come last, since only they have to be read.
        for name in sorted(weights, key=lambda n: (bool(SHARD_NAME.match(n)), n)):
            if name == manifest.NAME or not (may_replace or _is_exported_shard(folder / name)):
                raise _occupied(folder, name)
        self.old_shards = list(filter(SHARD_NAME.fullmatch, names)) if INDEX_NAME in entries else []
        self._has_other_model = any(map(_MODEL_NAME.match, weights.difference(entries)))
        for name, stat in self._old_entries.items():
            refuse_unsafe(folder / name, stat, overwrite=True)

    def _survey_side_files(self, wanted: Mapping[str, bytes], may_replace: bool) -> None:
        """Note which side files are to be written, and refuse to change one without leave."""
        files = self._unsettled | dict(wanted)
        for stage in self._staged:  # Someone may have deleted its note, along with the weights.
            files |= staging.left_displaced(self._folder / stage, ignoring=files)
        self._old_stats = self._find(files)
        self._old_files = self._read(self._old_stats)
        self._files = {
            name: data
            for name, data in files.items()
            if name in self._unsettled or self._old_files.get(name) != data
        }
        self._changed = sorted(self._files.keys() & {*self._old_files, *self._unsettled})
        if self._options.overwrite or (may_replace and not self._old_entries):
            return
        # To repeat an unfinished export changes no file of the model that its note stands for.
        held = self._old_files | self._unsettled if self._follows_unfinished else {}
        if differing := [name for name in self._changed if held.get(name) != files[name]]:
            reason = "This file exists, and differs; overwrite=True (--overwrite) replaces it"
            if self._old_entries:
                reason = (
                    "This file differs, and cannot be replaced in one step with the weights; save "
                    "to a new folder, or pass overwrite=True and accept that a kill may leave a "
                    "model that only tensorkeep loads"
                )
            raise (self._folder / differing[0]).error(errno.EEXIST, reason)

    def _files_staged_in(self, listing: dict[str, Stat]) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        for name in listing.keys() & {*MODEL_ENTRIES, *ADAPTER_ENTRIES}:
            if staged := staging.staged_for(self._folder / name, listing[name]):
                if name not in self._entries:
                    reason = "An export of these weights has not finished; save them again first"
                    raise (self._folder / name).error(errno.EEXIST, reason)
                files |= staged.files
        return files

    def put(self, name: str, data: bytes, conditions: Conditions) -> None:
        (self._folder / name).write([memoryview(data)], **conditions)
        self._options.written.append(len(data))

    def create(self, name: str, start: bytes, send: Send, over: Stat | None = None) -> None:
        """`send` a file that begins with `start`, unless another writer has come first."""
        conditions = (self._folder / name).if_still(over)
        self._begun[name] = start  # Even a write that fails may have landed.
        try:
            send(conditions)
        except FileExistsError:
            del self._begun[name]
            raise _occupied(self._folder, name) from None
        except FileChangedError:
            raise lost(self._folder, overwrite=True) from None

    def put_side_files(self) -> None:
        self._begun |= self._files
        self._put_all(self._files, self._displace(self._files) if self._note else {})

    def _put_all(self, files: Mapping[str, bytes], over: Mapping[str, Stat]) -> None:
        """Of two exports that race, the loser must not change these files."""

        def put(name: str) -> None:
            file, data = self._folder / name, files[name]
            try:
                self.put(name, data, file.if_still(over.get(name)) if self._entries else {})
            except (FileExistsError, FileChangedError):
                if not file.holds([memoryview(data)]):
                    self._has_rival = True
                    reason = "Another export to this folder has just written this file"
                    raise file.error(errno.EEXIST, reason) from None

        run_parallel(put, files, workers=self._folder.capabilities.concurrency)

    def _displace(self, names: Collection[str]) -> dict[str, Stat]:
        """Put placeholders in the place of those files that exist, and return their stats.

        A version may derive from the bytes, as S3's does. If a later export writes the old bytes
        again, a delayed write of ours still meets its condition. A placeholder's version never
        comes back, so only a placeholder can land late, and `_restore` can tell that it did.
        """
        stats = self._find_under_note(names)
        if self._has_other_model:  # No note hides it, and its loader may skip a file that is bad.
            return stats
        self._displaced = old = self._read(stats)
        self._put_all({n: staging.placeholder(self._stage, old[n] or b"") for n in old}, stats)
        return self._find_under_note(old)

    def _restore(self) -> None:
        """Undo the placeholders of ours that are still there, even if another export has won."""
        start = memoryview(staging.placeholder(self._stage, b""))
        for name, stat in self._find(self._displaced).items():
            file, data = self._folder / name, self._displaced[name]
            if data is not None and file.holds([start], whole=False):
                with contextlib.suppress(FileChangedError):
                    self.put(name, data, file.if_still(stat))

    def _find_under_note(self, names: Collection[str]) -> dict[str, Stat]:
        """If our note is there afterwards, no later export has written what these describe."""
        stats = self._find(names)
        if not self._are_unchanged(self._note):
            raise lost(self._folder, overwrite=True)
        return stats

    def publish(self, entry: str, prepare: _Prepare) -> None:
        """Write the side files and then the entry, and delete what is left of the old model."""
        old, (start, send) = self._old_entries, prepare(entry)
        if _versions(now := self._find(self._entries)) != _versions(old):
            raise lost(self._folder, overwrite=True) if old else _occupied(self._folder, min(now))
        # We may have seen the files of a rival that has since failed, and put the old entry back.
        kept = {name: stat for name, stat in self._old_stats.items() if name not in self._files}
        if not self._are_unchanged(kept):
            raise lost(self._folder, overwrite=True)
        if self._changed:  # With no old model too, since a rival may be about to publish with them.
            self._leave_note(entry, prepare)
            # A role that may not delete is refused even for a file that is not there.
            others = self._find([name for name in self._entries if name != entry])
            self._folder.delete_files(reversed(others))
            old = self._note
        self.put_side_files()
        self.create(entry, start, send, old.get(entry))
        self._begun, self._removed_entries, self._note = {}, {}, {}
        self._folder.delete_files(name for name in old if name != entry)
        delete_quietly(self._folder, self.old_shards)
        self._unstage(self._staged)

    def _leave_note(self, entry: str, prepare: _Prepare) -> None:
        """Stage the new model, and put a note on it in the place of the entry."""
        folder, stage, note = self._folder, self._stage, staging.note_on(self._stage)
        self._staged.add(stage)
        staged_entry = stage + staging.ENTRY_SUFFIX
        self.create(staged_entry, *prepare(staged_entry))
        run_parallel(
            lambda name: self.put(f"{stage}/{name}", self._files[name], {}),
            self._files,
            workers=folder.capabilities.concurrency,
        )
        removed = self._read(self._old_entries)
        self.create(entry, note, partial(self.put, entry, note), self._old_entries.get(entry))
        stats = self._find([entry])
        if not (folder / entry).holds([memoryview(note)]):
            raise lost(folder, overwrite=True)
        self._removed_entries, self._note = removed, stats
        del self._begun[entry]

    def _unstage(self, names: Iterable[str]) -> None:
        for name in names:
            delete_quietly(self._folder, [name + staging.ENTRY_SUFFIX])
            with contextlib.suppress(OSError):  # The next export tries again.
                rmtree((self._folder / name).uri)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error:
                self._roll_back(error)
        except Exception as failure:
            _log.warning("Files of a failed export remain in %s: %s", self._folder, failure)

    def _roll_back(self, error: BaseException) -> None:
        """Undo our own writes. A file that does not begin as ours did is another export's."""
        self._restore()
        folder, replaced = self._folder, self._old_entries | self._note
        is_refusal = isinstance(error, PermissionError | FileExistsError | FileChangedError)
        if replaced and self._begun.keys() & self._entries and not is_refusal:
            return  # The entry may yet land over the old one, and would then need its shards.
        ours = [
            name
            for name, start in reversed(self._begun.items())  # The entry before its shards.
            if (folder / name).holds([memoryview(start)], whole=name in self._files)
        ]
        if replaced and set(ours) & set(self._entries):
            return  # It has replaced the old model after all, and is whole.
        entries = _versions(self._find(self._entries)).items()
        new_entries = entries - _versions(replaced).items()
        is_overtaken = any(name not in ours for name, _ in new_entries)
        removed = self._removed_entries | self._displaced
        is_final = self._has_rival or self._unsettled or None in removed.values()
        # A delete has no condition, and could hit a rival's entry. Only an old model is worth that.
        if self._note and (is_final or not self._had_model) and not is_overtaken:
            error.add_note(f"Only tensorkeep loads the new model in {folder}; save it again.")
            return
        # If another export is ahead, its side files may have the very bytes of ours.
        if not (self._has_rival or is_overtaken):
            self._put_back(ours)
        folder.delete_files(name for name in ours if name not in {*self._files, *self._entries})
        self._unstage(self._staged & {self._stage})

    def _put_back(self, ours: list[str]) -> None:
        folder = self._folder
        old = {name: data for name in ours if (data := self._old_files.get(name)) is not None}
        try:
            self._put_all(old, self._displace(old) if self._note else {})
        finally:
            self._restore()
        for name in filter(({*self._files, *self._entries} - old.keys()).__contains__, ours):
            folder.delete_files([name])
        for name, data in self._removed_entries.items():
            if data is not None and name not in self._note and not find_file(folder / name):
                self.put(name, data, (folder / name).if_still(None))
        if not self._are_unchanged(self._note):  # Loaders might prefer those to the rival's entry.
            folder.delete_files(self._removed_entries.keys() - self._note.keys())
            return
        for name, stat in self._note.items():
            if (data := self._removed_entries.get(name)) is None:
                folder.delete_files([name])
            else:
                self.put(name, data, (folder / name).if_still(stat))

    def _are_unchanged(self, stats: dict[str, Stat]) -> bool:
        return _versions(self._find(stats)) == _versions(stats)

    def _find(self, names: Collection[str]) -> dict[str, Stat]:
        folder = self._folder
        find = partial(Location.find, caching=Caching.REFRESH)
        locations = [folder / name for name in names]
        stats = run_parallel(find, locations, workers=folder.capabilities.concurrency)
        return {name: stat for name, stat in zip(names, stats, strict=True) if stat}

    def _read(self, stats: dict[str, Stat]) -> dict[str, bytes | None]:
        """What these files hold, so that they can be put back. None for one that is too large."""

        def read(name: str) -> bytes | None:
            stat = stats[name]
            if stat.size > MAX_SIDE_FILE_BYTES:
                return None
            return read_start(self._folder / name, stat, stat.size, Caching.REFRESH)

        held = run_parallel(read, stats, workers=self._folder.capabilities.concurrency)
        return dict(zip(stats, held, strict=True))


def _is_staged(name: str) -> bool:
    return name.startswith(staging.PREFIX)


def _is_exported_shard(file: Location) -> bool:
    """Another tool's shards may be all that has come of a download, and are not ours to delete."""
    if not SHARD_NAME.fullmatch(file.name):
        return False
    stat = find_file(file, Caching.REFRESH)  # A failing export may just have deleted it.
    return not stat or single_file.is_ours(read_start(file, stat, _MARKED_BYTES, Caching.REFRESH))


def _versions(stats: dict[str, Stat]) -> dict[str, object]:
    return {name: version_of(stat) for name, stat in stats.items()}


def _occupied(folder: Location, name: str) -> OSError:
    return folder.error(
        errno.EEXIST,
        f"This folder already holds weights ({name!r:.200}), and a Hugging Face model cannot be "
        "replaced atomically; save to a new folder, or delete them first",
    )
