"""A Cloud Storage server on loopback that follows the JSON API's contract, and fails on request."""

from .server import FakeGCS

__all__ = ["FakeGCS"]
