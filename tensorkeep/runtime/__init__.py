"""Tensors as host bytes, nested state as a tree, and the table that an array library fills in."""

from .codecs import Codec, register_codec
from .registry import register
from .table import Block, Container, HostTensor, Job, Landing, RuntimeOps, Spec

__all__ = [
    "Block",
    "Codec",
    "Container",
    "HostTensor",
    "Job",
    "Landing",
    "RuntimeOps",
    "Spec",
    "register",
    "register_codec",
]
