"""Tensors as host bytes, nested state as a tree, and the way in for other array libraries."""

from .library import ArrayLibrary
from .registry import register

__all__ = ["ArrayLibrary", "register"]
