"""Signing one request for all the ranges of an object.

boto holds the GIL for milliseconds to build each request, which would cap the speed of a load. As
in a presigned URL, the signature of a read leaves out the Range header, so it serves every range.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass

REUSE_SECONDS = 60.0
"""Stores accept a signature for five minutes or more."""
_MAX_OBJECTS = 1024


@dataclass(frozen=True, repr=False)  # The headers hold credentials.
class Request:
    """As boto has built and signed it."""

    method: str
    url: str
    headers: dict[str, str]


class SignedReads:
    """Recent GetObject requests, by their parameters. Any thread may call any method."""

    def __init__(self) -> None:
        self._entries: dict[frozenset[tuple[str, str]], tuple[Request | None, float]] = {}

    def recall(self, parameters: Mapping[str, str]) -> Request | None:
        request, expiry = self._entries.get(frozenset(parameters.items()), (None, 0))
        return request if time.monotonic() < expiry else None

    def keep(self, parameters: Mapping[str, str], request: Request) -> None:
        kept, expiry = self._entries.get(frozenset(parameters.items()), (None, 0))
        is_suspended = kept is None and time.monotonic() < expiry
        if not is_suspended:
            self._set(parameters, request)

    def suspend(self, parameters: Mapping[str, str]) -> None:
        """Stop reuse for a while. Otherwise each retry against a busy store would ask twice."""
        self._set(parameters, None)

    def _set(self, parameters: Mapping[str, str], request: Request | None) -> None:
        if len(self._entries) >= _MAX_OBJECTS:
            self._entries.clear()
        self._entries[frozenset(parameters.items())] = request, time.monotonic() + REUSE_SECONDS
