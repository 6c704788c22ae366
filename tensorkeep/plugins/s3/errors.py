"""What S3's refusals and boto's failures mean, in Python's own errors."""

import errno
import re
from collections.abc import Mapping
from email.message import Message
from typing import Any

from botocore import exceptions as boto
from botocore.parsers import ResponseParserError

from tensorkeep import filesystem as fs

from ..network.errors import printable

FAILURES = (boto.ClientError, boto.BotoCoreError, ResponseParserError)
"""What `translate` takes."""

# Sent with a 4xx status, or inside a 200, although another try may well work.
_TRANSIENT = {
    *("RequestTimeout", "IncompleteBody"),
    *("SlowDown", "InternalError", "ServiceUnavailable", "OperationAborted"),
}
_EXPIRED = {"ExpiredToken", "TokenRefreshRequired", "InvalidToken"}
_NO_CREDENTIALS = (
    *(boto.NoCredentialsError, boto.PartialCredentialsError, boto.CredentialRetrievalError),
    *(boto.TokenRetrievalError, boto.SSOError),
)
_CREDENTIALS_HINT = "check the AWS credentials, or set anonymous=True for a public bucket"
_SWITCHES_HINT = "this store may need conditional_writes=False, or checksum='md5'"


class StaleCredentialsError(PermissionError):
    """Worth one more try, with credentials that are looked up afresh."""


class ConflictError(ConnectionError):
    """A conditional write collided with another that was under way."""


class DamagedError(ConnectionError):
    """The bytes that arrived do not have the checksum that we declared."""


class NoSuchUploadError(OSError):
    """The multipart upload was completed or aborted."""


class RangeError(OSError):
    """A read began past the end of the object."""


def translate(error: Exception, operation: str) -> OSError:
    if isinstance(error, boto.ClientError):
        reply = error.response.get("ResponseMetadata", {})
        status = reply.get("HTTPStatusCode", 0)
        if status == 404 and _is_web_page(reply.get("HTTPHeaders", {})):
            reason = "A web page answered 404 in place of S3; check the endpoint and any proxy"
            return OSError(errno.EIO, reason)
        if operation == "head_object" and status == 400:  # How expiry looks without a body.
            status = 401
        return refusal(error.response.get("Error", {}), status)
    if isinstance(error, _NO_CREDENTIALS):
        # A client keeps the outcome of its look-up, even if the metadata service was only late.
        return StaleCredentialsError(f"{error}; {_CREDENTIALS_HINT}")
    if isinstance(error, FileNotFoundError):  # Passed on, it would mean that the object is missing.
        return PermissionError(f"The AWS settings name {error.filename!r}, which does not exist")
    if isinstance(error, boto.HTTPClientError | boto.ConnectionError):  # In fetching credentials.
        return ConnectionError(printable(str(error)))
    if isinstance(error, ResponseParserError):
        return not_from_s3()
    return OSError(errno.EINVAL, printable(str(error)))


def _is_web_page(headers: Mapping[str, str]) -> bool:
    """Judged by the headers, since the reply to a HEAD has nothing else."""
    from_s3 = any(name.startswith("x-amz") for name in headers)
    return headers.get("content-type", "").startswith("text/html") and not from_s3


def refusal(details: Mapping[str, Any], status: int) -> OSError:
    """The error for S3's `Code` and `Message`, which came with the HTTP `status`."""
    code = str(details.get("Code") or status)
    said = printable(f"S3 answered {code}: {details.get('Message') or 'no reason given'}")
    if code in _EXPIRED or status == 401:
        return StaleCredentialsError(f"{said}; renew the AWS credentials")
    if code == "AccessDenied" or status == 403:
        return PermissionError(f"{said}; {_CREDENTIALS_HINT}")
    if code == "NoSuchUpload":
        reason = "The upload was aborted on the server; write the file again"
        return NoSuchUploadError(errno.ECANCELED, reason)
    if code == "NoSuchBucket":
        return FileNotFoundError("The bucket does not exist; create it, or check the endpoint")
    if code in ("NoSuchKey", "NotFound", "404"):
        return FileNotFoundError()
    if code == "PreconditionFailed" or status == 412:
        return fs.FileChangedError()
    if code == "ConditionalRequestConflict":
        return ConflictError("Another write to this name was under way; write the file again")
    if code in ("BadDigest", "XAmzContentChecksumMismatch"):
        return DamagedError(said)
    if status == 416:
        return RangeError(said)
    if status == 501:
        return OSError(errno.ENOTSUP, f"{said}; {_SWITCHES_HINT}")
    if code in _TRANSIENT or status in (408, 429) or 500 <= status < 507:
        return ConnectionError(said)
    return OSError(errno.ENOSPC if status == 507 else errno.EIO, said)


# A deletion is confirmed by its caller, and boto only looks for a region in a HeadBucket.
_UNCHECKED = ("DeleteObject", "AbortMultipartUpload", "HeadBucket")
_ANSWERED_IN_HEADERS = ("HeadObject", "GetObject", "PutObject", "UploadPart")
_ROOT = re.compile(rb"<(?:[\w.-]+:)?(\w+)")
_S3_ROOT = re.compile(rb"Error$|List|Initiate|Create|Put|Upload|Complete|Copy|Delete")
_S3_HEADER = re.compile(r"x-amz-(?!cf-|apigw-)|x-goog-", re.IGNORECASE)  # Not Amazon's gateways'.
_S3_ETAG = re.compile(r'"?[0-9a-f]{32}(-\d+)?"?', re.IGNORECASE)


def check_success(operation: str, headers: Message, answer: bytes = b"") -> None:
    """Raise, as for an outage, unless S3 sent this. `answer` never holds an object's bytes."""
    if operation in _ANSWERED_IN_HEADERS:
        is_sound = _is_about_an_object(operation, headers) and (not answer or _is_s3_xml(answer))
    else:  # S3 sends these 200s before their outcome, so even its own headers prove nothing.
        is_sound = operation in _UNCHECKED or _is_s3_xml(answer)
    if not is_sound:
        raise not_from_s3()


def not_from_s3() -> ConnectionError:
    return ConnectionError("The reply was not one that S3 sends; check the endpoint and any proxy")


def _is_about_an_object(operation: str, headers: Message) -> bool:
    etag = headers.get("ETag", "")
    if any(map(_S3_HEADER.match, headers)):
        return bool(etag) or operation == "HeadObject"  # Some stores give a directory none.
    if _S3_ETAG.fullmatch(etag):
        return True
    # An ETag of any other form could as well be a web server's.
    return bool(etag) and not etag.startswith("W/") and headers.get_content_type() != "text/html"


def _is_s3_xml(answer: bytes) -> bool:
    root = _ROOT.search(answer)
    return bool(root and _S3_ROOT.match(root[1]))
