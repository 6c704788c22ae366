"""A step's side files, which the Trainer writes to a `checkpoint-N` folder and reads from one."""

import tempfile
from pathlib import Path
from typing import Any

import msgspec
from accelerate.utils import gather_object

from . import folders
from .position import Position
from .run import Start

_POSITION = "data_position.msgpack"


class SideFiles:
    def __init__(self) -> None:
        self._staged: dict[Path, list[str]] = {}
        self._of_processor: dict[str, bytes] | None = None

    def gather(self, trainer: Any, folder: Path, position: Position | None) -> dict[str, bytes]:
        """Rank 0's folder, with each rank's own files, since ranks need not share a disk."""
        files = {}
        generators = folder / _of_rank(trainer.args, "rng_state.pth")
        if generators.exists():
            files[generators.name] = generators.read_bytes()
            generators.unlink()
        if position:
            files[_of_rank(trainer.args, _POSITION)] = msgspec.msgpack.encode(position)
        files = dict(gather_object(list(files.items())))
        if not trainer.args.should_save:
            return files
        trainer.state.save_to_json(folder / folders.STATE)
        self._staged[folder] = list(written := folders.read(folder))
        return self.of_processor(trainer) | written | files

    def of_processor(self, trainer: Any) -> dict[str, bytes]:
        """Made once, since writing a tokenizer can take longer than the rest of a save's pause."""
        if (processor := trainer.processing_class) is None:
            processor = getattr(trainer.data_collator, "tokenizer", None)
        if self._of_processor is None and processor is not None:
            with tempfile.TemporaryDirectory() as folder:
                processor.save_pretrained(folder)
                self._of_processor = folders.read(Path(folder))
        return self._of_processor or {}

    def unstage(self) -> None:
        """After `on_save`, whose callbacks may read the folder, or add files that stay in it."""
        while self._staged:
            folders.remove(*self._staged.popitem())


def position_in(start: Start, args: Any) -> Position | None:
    """This rank's, or else another's, which tells that the number of ranks has changed."""
    own = start.folder / _of_rank(args, _POSITION)
    file = own if own.exists() else next(start.folder.glob(_POSITION.replace(".", "*.")), None)
    return Position.decode(file.read_bytes(), start.place) if file else None


def _of_rank(args: Any, name: str) -> str:
    return name.replace(".", f"_{args.process_index}.") if args.world_size > 1 else name
