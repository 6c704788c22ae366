"""Paths as buckets and object names, and as URLs."""

import errno
import re
from typing import NamedTuple
from urllib.parse import quote

PARTS_PREFIX = ".tensorkeep-uploads/"
"""Where, in each bucket, the parts of unfinished uploads wait. Listings leave it out."""

_BUCKET = re.compile(r"[a-z0-9][\w.-]*", re.ASCII | re.IGNORECASE)
_FORBIDDEN = re.compile(r"[\r\n\ud800-\udfff]|\A\.\.?\Z")
_MAX_NAME_BYTES = 1024


class Name(NamedTuple):
    bucket: str
    key: str

    @property
    def url(self) -> str:
        return f"{self.bucket_url}/{quote(self.key, safe='')}"

    @property
    def bucket_url(self) -> str:
        return f"/storage/v1/b/{self.bucket}/o"


def split(path: str) -> Name:
    """The bucket of `path`, and the rest, which may be empty or only the start of a name."""
    bucket, _, key = path.partition("/")
    if not _BUCKET.fullmatch(bucket):
        raise OSError(errno.EINVAL, f"{bucket!r:.80} is not a bucket name; use gs://bucket/name")
    return Name(bucket, key)


def object_name(path: str) -> Name:
    """`path` as a name that an object can have."""
    name = split(path)
    if not name.key:
        raise IsADirectoryError(errno.EISDIR, "This is a bucket; add an object's name")
    if _FORBIDDEN.search(name.key):
        reason = "An object's name must be valid Unicode without line breaks, and not '.' or '..'"
        raise OSError(errno.EINVAL, reason)
    if len(name.key.encode()) > _MAX_NAME_BYTES:
        raise OSError(errno.ENAMETOOLONG, f"An object's name is at most {_MAX_NAME_BYTES} bytes")
    return name
