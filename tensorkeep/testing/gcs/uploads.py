"""Uploads: in one request, and through a resumable session."""

import re
import threading
import uuid
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlencode

from .buckets import Buckets
from .messages import ApiError, Reply, Request, document_in

QUANTUM = 256 << 10
_PREAMBLE_BYTES = 64 << 10


@dataclass
class _Session:
    start: Request
    declared: dict[str, Any]
    chunks: list[memoryview] = field(default_factory=list)
    stored: int = 0
    outcome: Reply | None = None
    """Set once the session has ended; every later request gets it."""
    lock: threading.Lock = field(default_factory=threading.Lock)


class Uploads:
    def __init__(self, buckets: Buckets, scheme: str) -> None:
        self._buckets = buckets
        self._scheme = scheme
        self._sessions: dict[str, _Session] = {}

    def unfinished(self) -> list[str]:
        sessions = self._sessions.copy().values()
        return [f"{s.start.bucket}/{s.declared['name']}" for s in sessions if not s.outcome]

    def upload(self, request: Request, body: memoryview) -> Reply:
        declared: dict[str, Any] = {"contentType": request.headers.get("content-type")}
        if request.query.get("uploadType") == "multipart":
            declared, body = _split_multipart(request.headers["content-type"], body)
        return self._publish(request, _with_hashes(declared, request), [body])

    def start_upload(self, request: Request, body: memoryview) -> Reply:
        content_type = request.headers.get("x-upload-content-type")
        declared = {"name": request.name, "contentType": content_type, **document_in(body)}
        name = declared["name"]
        self._buckets.check_write(request.bucket, name, request.query.get("ifGenerationMatch"))
        upload_id = uuid.uuid4().hex
        self._sessions[upload_id] = _Session(request, declared)
        query = urlencode({"uploadType": "resumable", "name": name, "upload_id": upload_id})
        path = f"/upload/storage/v1/b/{quote(request.bucket)}/o?{query}"
        return Reply(200, headers={"Location": f"{self._scheme}://{request.headers['host']}{path}"})

    def put_chunk(self, request: Request, body: memoryview, keep: int | None = None) -> Reply:
        """Store a chunk, or with `keep` only its start, as after a broken connection."""
        session = self._session(request)
        whole = f"bytes 0-{len(body) - 1}/{len(body)}" if body else "bytes */0"
        match = re.fullmatch(
            r"bytes (?:\*|(\d+)-(-?\d+))/(?:\*|(\d+))", request.headers.get("content-range", whole)
        )
        if not match:
            raise ApiError(400, "Failed to parse Content-Range header.")
        first, last, total = (None if text is None else int(text) for text in match.groups())
        with session.lock:
            if session.outcome:
                return session.outcome
            if first is not None and last is not None:
                if keep is not None and keep <= last - first:
                    body, total = body[: max(keep - (first + keep) % QUANTUM, 0)], None
                elif len(body) != last + 1 - first:
                    raise ApiError(400, "The body's length differs from its Content-Range.")
                elif last + 1 != total and len(body) % QUANTUM:
                    raise ApiError(400, f"A chunk must be a multiple of {QUANTUM} bytes.")
                _extend(session, first, body)
            if total is None or session.stored < total:
                stored = {"Range": f"bytes=0-{session.stored - 1}"} if session.stored else {}
                return Reply(308, headers=stored)
            if session.stored > total:
                raise ApiError(400, "More bytes were uploaded than the total size declared.")
            return self._finish(session, request)

    def cancel_upload(self, request: Request, body: memoryview) -> Reply:
        session = self._session(request)
        with session.lock:
            if session.outcome:
                return session.outcome
            session.outcome, session.chunks = ApiError(410, "The upload is gone.").reply, []
        return Reply(499)

    def _session(self, request: Request) -> _Session:
        if session := self._sessions.get(request.query["upload_id"]):
            return session
        raise ApiError(404, "No such upload.")

    def _finish(self, session: _Session, last: Request) -> Reply:
        chunks, session.chunks = session.chunks, []
        try:
            declared = _with_hashes(session.declared, last)
            session.outcome = self._publish(session.start, declared, chunks)
        except ApiError as error:
            session.outcome = error.reply
        return session.outcome

    def _publish(self, start: Request, declared: dict[str, Any], data: list[memoryview]) -> Reply:
        name, condition = start.name or declared["name"], start.query.get("ifGenerationMatch")
        blob = self._buckets.publish(start.bucket, name, data, declared, condition)
        return Reply.of(blob.resource)


def _extend(session: _Session, first: int, body: memoryview) -> None:
    if first > session.stored:
        raise ApiError(400, f"The offset {first} exceeds the {session.stored} bytes uploaded.")
    fresh = body[session.stored - first :]  # Resent bytes are skipped, not compared.
    session.chunks.append(fresh)
    session.stored += len(fresh)


def _with_hashes(declared: dict[str, Any], request: Request) -> dict[str, Any]:
    given = re.findall(r"(crc32c|md5)=([^,\s]+)", request.headers.get("x-goog-hash", ""))
    return declared | {"md5Hash" if kind == "md5" else kind: value for kind, value in given}


def _split_multipart(content_type: str, body: memoryview) -> tuple[dict[str, Any], memoryview]:
    """The resource and the data. Like the service, takes bare LF for CRLF."""
    mark = re.escape(b"--" + content_type.partition("boundary=")[2].strip("\"'").encode())
    headers = rb"((?:[^\r\n]+\r?\n)*)\r?\n"
    opening = re.match(
        rb"\s*" + mark + rb"(\r?\n)" + headers + rb"(.*?)\r?\n" + mark + rb"\r?\n" + headers,
        bytes(body[:_PREAMBLE_BYTES]),
        re.DOTALL,
    )
    tail = bytes(body[-256:])
    closing = opening and re.search(opening[1] + mark + rb"--\s*\Z", tail)
    if not opening or not closing:
        raise ApiError(400, "The multipart body is malformed.")
    data_type = re.search(r"content-type: *([^\r\n]+)", opening[4].decode(), re.IGNORECASE)
    declared = {"contentType": data_type and data_type[1], **document_in(opening[3])}
    return declared, body[opening.end() : len(body) - len(tail) + closing.start()]
