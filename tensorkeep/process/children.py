"""Passing state to the children that multiprocessing spawns, which start from nothing."""

import warnings

from .cpython import inherited_config
from .imports import import_module


def pass_to_children(name: str, state: object) -> None:
    """Have each child unpickle `state` as it starts, once it has imported the main module.

    It travels as multiprocessing's own authentication key does, down the child's private pipe. No
    secret goes into the environment, a command line or a file, so other programs learn nothing.
    """
    process = import_module("multiprocessing").current_process()  # Slow to import.
    if (config := inherited_config(process)) is not None:
        config[f"tensorkeep.{name}"] = state
    else:
        warnings.warn(
            f"On this Python, spawned processes do not inherit tensorkeep.{name}; call it in "
            "each of them",
            RuntimeWarning,
            stacklevel=3,
        )
