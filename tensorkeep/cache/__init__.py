"""A block cache over any function that fetches bytes."""

from .blocks import BlockCache
from .config import CacheConfig

__all__ = ["BlockCache", "CacheConfig"]
