"""Tensors as host bytes, nested state as a tree, and the way in for other array libraries."""

from .library import ArrayLibrary
from .registry import register
from .table import Block, HostTensor, Job, Landing, RuntimeOps, Spec  # noqa: F401

__all__ = ["ArrayLibrary", "register"]
