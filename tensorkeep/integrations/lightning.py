"""Lightning's checkpoints, stored as ordinary ones."""

import importlib
import sys
import warnings
from typing import TYPE_CHECKING, Any

import torch

from ..checkpoint.api import load, save
from ..checkpoint.format.errors import CorruptCheckpointError
from ..checkpoint.save.commit import delete
from ..filesystem.location import locate
from ..filesystem.uri import URI

if TYPE_CHECKING:
    _Base = object
else:
    # `lightning` and `pytorch_lightning` each have a base class, and accept only their own.
    _is_standalone = "lightning_fabric" in sys.modules and "lightning" not in sys.modules
    _package = "lightning_fabric" if _is_standalone else "lightning.fabric"
    _Base = importlib.import_module(f"{_package}.plugins").CheckpointIO


class CheckpointIO(_Base):
    """Pass it to a `Trainer` or a `Fabric` in `plugins=`. Each checkpoint is a folder."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: URI, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("storage_options is not used; pass the options to tensorkeep.configure")
        # With OmegaConf, Lightning adds the class of the hyperparameters, or takes a name for it.
        kinds = {key: kind.__name__ for key, kind in checkpoint.items() if isinstance(kind, type)}
        # A file from before the switch is replaced by a file, which is one atomic step.
        save(path, checkpoint | kinds, format="safetensors" if _is_file(path) else None)

    def load_checkpoint(
        self, path: URI, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Tensors go to the CPU, or to the device in `map_location`. Nothing is ever unpickled."""
        if not (map_location is None or isinstance(map_location, str | torch.device)):
            raise TypeError(f"map_location is a device here, not a {type(map_location).__name__}")
        framework = "torch" if _is_file(path) else None  # `torch.save` files load as NumPy.
        checkpoint: dict[str, Any] = load(path, framework=framework, device=map_location)
        return checkpoint

    def remove_checkpoint(self, path: URI) -> None:
        """Delete the checkpoint, its manifest first, and nothing else that lies in its folder."""
        try:
            delete(location := locate(path))
        except CorruptCheckpointError as error:  # Training goes on: this one was no longer wanted.
            warnings.warn(f"{location} is left in place, since {error}", stacklevel=2)


def _is_file(path: URI) -> bool:
    return (stat := locate(path).find()) is not None and not stat.is_directory
