"""Whether a success is S3's own. Gateways, proxies and captive portals say 200 as well.

The signs are those that all the stores show. R2 sends no x-amz header, Ceph may leave the ETag of
a completed upload empty, and several misname their root elements.
"""

import re
from email.message import Message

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
