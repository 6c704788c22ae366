"""What lets JAX's immutable arrays be loaded in place."""

from collections.abc import Callable
from typing import Any


class Cell:
    """An array in a mutable holder. It is saved as the array, and filled by replacing that."""

    def __init__(self, array: Any, holder: object, replace: Callable[[Any], object]) -> None:
        self.array, self.holder, self.replace = array, holder, replace
