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
from .client import Client, address, checksum_of
from .objects import version_of

# Only S3's own hosts. Other stores run on Amazon's machines and behind its load balancers.
_AMAZON = re.compile(
    r"(.+\.)?s3[\w-]*(\.dualstack)?(\.[a-z]{2}(-[a-z]+)+-\d+)?(\.vpce)?\.amazonaws\.com(\.cn)?"
)

honouring: dict[str, str] = {}
"""The endpoints that have passed, with the quote that each wants around the ETag in If-Match.

A failure is not kept, since its cause may be put right.
"""


def conditions_for(
    client: Client, path: str, *, if_absent: bool, if_version: fs.Version | None
) -> dict[str, str]:
    """The parameters of a write to `path`. Raises if the store there would ignore them."""
    if not if_absent and if_version is None:
        return {}
    endpoint = client.identity()
    if endpoint not in honouring:
        is_amazon = _AMAZON.fullmatch(urlsplit(endpoint).hostname or "")
        honouring[endpoint] = '"' if is_amazon else _stage_race(client, path)
    parameters = {"IfNoneMatch": "*"} if if_absent else {}
    if if_version is not None:
        parameters["IfMatch"] = str(if_version).replace('"', honouring[endpoint])
    return parameters


def _stage_race(client: Client, path: str) -> str:
    """Returns the quote for an ETag, unless the store accepts a write whose condition is unmet."""
    probe = address(f"{path.rpartition('/')[0]}/{PROBE}-{secrets.token_hex(8)}")
    empty = {**probe, **client.object_parameters, "Body": fs.Rope(), "ContentLength": 0}
    empty |= checksum_of(fs.Rope(), client.checksum)  # A bucket with object lock insists on one.

    def is_accepted(**condition: str) -> bool:
        try:
            client.call("put_object", **empty, **condition)
        except fs.FileChangedError:
            return False
        return True

    try:
        etag = version_of(client.call("put_object", **empty))
        quote = '"' if is_accepted(IfMatch=etag) else ""  # Ceph refuses an ETag in quotes.
        unmet = {
            "If-None-Match": {"IfNoneMatch": "*"},
            "If-Match": {"IfMatch": f"{quote}{'0' * 32}{quote}"},
        }
        ignored = [header for header, condition in unmet.items() if is_accepted(**condition)]
    except PermissionError as error:
        raise PermissionError(
            errno.EACCES,
            f"{error.args[-1]}. Unless conditional_writes=False, the role must also be allowed to "
            f"write {PROBE}-* beside the target",
        ) from None
    finally:
        with contextlib.suppress(OSError):  # A role that may not delete can still save.
            client.call("delete_object", **probe)
    if ignored:
        raise io.UnsupportedOperation(
            errno.ENOTSUP,
            f"This store ignores {' and '.join(ignored)}, so rival writers could lose each other's "
            "work; set conditional_writes=False, and keep to one writer",
        )
    return quote
