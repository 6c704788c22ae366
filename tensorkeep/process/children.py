"""Handing state down to the children that multiprocessing spawns, which start from nothing."""

import warnings

from .imports import import_module


def bequeath(name: str, heirloom: object) -> None:
    """Have each child unpickle `heirloom` as it starts, once it has imported the main module.

    It travels as multiprocessing's own authentication key does, down the child's private pipe. No
    secret goes into the environment, a command line or a file, so other programs learn nothing.
    """
    process = import_module("multiprocessing").current_process()  # Slow to import.
    heirlooms = getattr(process, "_config", None)
    if isinstance(heirlooms, dict):
        heirlooms[f"tensorkeep.{name}"] = heirloom
    else:  # It is private to multiprocessing, so a later Python may drop it.
        warnings.warn(
            f"On this Python, spawned processes do not inherit tensorkeep.{name}; call it in "
            "each of them",
            RuntimeWarning,
            stacklevel=3,
        )
