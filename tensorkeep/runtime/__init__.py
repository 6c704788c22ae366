"""Tensors as host bytes, nested state as a tree, and the way in for other array libraries."""

from .registry import ArrayLibrary, register

__all__ = ["ArrayLibrary", "register"]
