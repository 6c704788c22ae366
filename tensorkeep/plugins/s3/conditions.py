"""Finding out whether a store honours conditional writes, before anything relies on them.

A store that ignores `If-None-Match` or `If-Match` says 200 to both of two rivals, and one of their
checkpoints is lost. So we stage that race once, on an empty object beside the first target.
"""

import contextlib
import errno
import io
import re
import secrets
from urllib.parse import urlsplit

from tensorkeep import filesystem as fs

from ..network.roles import PROBE
from .client import Client, address

_AMAZON = re.compile(r"(.+\.)?amazonaws\.com(\.cn)?")
_UNMET = {"If-None-Match": {"IfNoneMatch": "*"}, "If-Match": {"IfMatch": f'"{"0" * 32}"'}}

honouring: set[str] = set()
"""The endpoints that have passed. A failure is not kept, since its cause may be put right."""


def require_conditions(client: Client, path: str) -> None:
    """Raise unless the store that holds `path` refuses a write whose condition is not met."""
    endpoint = client.identity()
    if endpoint in honouring or _AMAZON.fullmatch(urlsplit(endpoint).hostname or ""):
        return
    probe = address(f"{path.rpartition('/')[0]}/{PROBE}-{secrets.token_hex(8)}")
    empty = {**probe, **client.object_parameters, "Body": fs.Rope(), "ContentLength": 0}

    def is_ignored(header: str) -> bool:
        try:
            client.call("put_object", **empty, **_UNMET[header])
        except fs.FileChangedError:
            return False
        return True

    try:
        client.call("put_object", **empty)
        ignored = list(filter(is_ignored, _UNMET))
    finally:
        with contextlib.suppress(OSError):  # A role that may not delete can still save.
            client.call("delete_object", **probe)
    if ignored:
        raise io.UnsupportedOperation(
            errno.ENOTSUP,
            f"This store ignores {' and '.join(ignored)}, so rival writers could lose each other's "
            "work; set conditional_writes=False, and keep to one writer",
        )
    honouring.add(endpoint)
