"""Requests and replies, apart from the sockets that carry them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote

_BUCKET = r"/storage/v1/b/(?P<bucket>[^/]+)"
_OBJECT = _BUCKET + r"/o/(?P<name>[^/]+)"
_ROUTES = {
    "create_bucket": r"POST /storage/v1/b/?",
    "get_bucket": rf"GET {_BUCKET}/?",
    "list": rf"GET {_BUCKET}/o/?",
    "stat": rf"GET (/download)?{_OBJECT}",
    "delete": rf"DELETE {_OBJECT}",
    "compose": rf"POST {_OBJECT}/compose",
    "rewrite": rf"POST {_OBJECT}/rewriteTo/b/(?P<to_bucket>[^/]+)/o/(?P<to_name>[^/]+)",
    "move": rf"POST {_OBJECT}/moveTo/o/(?P<to_name>[^/]+)",
    "upload": rf"(POST|PUT|DELETE) /upload{_BUCKET}/o/?",
    "batch": r"POST /batch/storage/v1/?",
}
OPERATIONS = frozenset({*_ROUTES, "read", "start_upload", "put_chunk", "cancel_upload"})


@dataclass
class Request:
    """One call. `operation` is one of `OPERATIONS`, or empty if the API has no such route."""

    operation: str
    path: dict[str, str]
    query: dict[str, str]
    headers: dict[str, str]
    """With names in lower case."""

    @classmethod
    def parse(cls, method: str, target: str, headers: Mapping[str, str]) -> "Request":
        path, _, query_text = re.sub(r"^https?://[^/]*", "", target).partition("?")
        query = dict(parse_qsl(query_text))
        lowered = {name.lower(): value for name, value in headers.items()}
        for route, pattern in _ROUTES.items():
            if match := re.fullmatch(pattern, f"{method} {path}"):
                parts = {key: unquote(text) for key, text in match.groupdict().items()}
                return cls(_refine(route, method, query), parts, query, lowered)
        return cls("", {}, query, lowered)

    @property
    def bucket(self) -> str:
        return self.path.get("bucket", "")

    @property
    def name(self) -> str:
        """The object that the call is about, where its URL says."""
        return self.path.get("name") or self.query.get("name", "")


def _refine(route: str, method: str, query: Mapping[str, str]) -> str:
    if route == "stat" and query.get("alt") == "media":
        return "read"
    if route == "upload" and "upload_id" in query:
        return "cancel_upload" if method == "DELETE" else "put_chunk"
    if route == "upload" and query.get("uploadType") == "resumable":
        return "start_upload"
    return route


@dataclass
class Reply:
    status: int
    body: Sequence[bytes | memoryview] = ()
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, document: Any, status: int = 200) -> "Reply":
        return cls(status, [json.dumps(document).encode()], {"Content-Type": "application/json"})


class ApiError(Exception):
    """A refusal, in the shape that Google's clients parse."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        error = {"code": status, "message": message, "errors": [{"message": message}]}
        self.reply = Reply.of({"error": error}, status)


def document_in(body: bytes | memoryview) -> dict[str, Any]:
    return json.loads(bytes(body).strip() or b"{}") or {}
