"""The service's refusals as Python's errors."""

import errno
import json

from tensorkeep import filesystem as fs

from ..network.errors import printable


class UploadDamagedError(ConnectionError):
    """The bytes that arrived do not have the checksum that we declared."""


class ThrottledError(ConnectionError):
    """The request came too soon, and was not carried out."""


def error_for(status: int, body: bytes, *, anonymous: bool) -> OSError:
    message = _message_in(body)
    said = f"GCS answered {status}" + (f": {message}" if message else "")
    if status == 429:
        return ThrottledError(said)
    if status == 408 or (status >= 500 and status != 501):
        return ConnectionError(said)
    if status == 400 and "crc32c" in message.lower():
        return UploadDamagedError(said)
    if status in (401, 403):
        remedy = (
            "no credentials were sent: configure token=, or run "
            "`gcloud auth application-default login`"
            if anonymous
            else "check the account's roles on the bucket"
        )
        return PermissionError(errno.EACCES, f"{said}; {remedy}")
    if status in (404, 410) and not is_web_page(body):
        no_bucket = "bucket does not exist" in message
        return FileNotFoundError(errno.ENOENT, "No such bucket" if no_bucket else "No such object")
    if status == 412:
        return fs.FileChangedError(errno.ESTALE, "Another writer replaced or deleted the object")
    if "requester pays" in message.lower():
        return PermissionError(errno.EACCES, f"{said}; configure requester_pays=")
    if is_web_page(body):
        return OSError(errno.EIO, f"{said} with a web page; check the endpoint and any proxy")
    return OSError(errno.EINVAL if status == 400 else errno.EIO, said)


def not_from_gcs() -> ConnectionError:
    """Gateways, proxies and captive portals say 200 as well, which is an outage like any other."""
    return ConnectionError("The reply was not one that GCS sends; check the endpoint and any proxy")


def is_web_page(body: bytes) -> bool:
    return body.lstrip()[:9].lower().startswith((b"<!doctype", b"<html"))


def _message_in(body: bytes) -> str:
    try:
        message = str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        message = "" if is_web_page(body) else body.decode(errors="replace")
    return printable(message)
