"""The JSON API: one method for each operation."""

import base64
import email
import gzip
import re
from http import HTTPStatus
from typing import Any

from .buckets import Blob
from .messages import ApiError, Reply, Request, document_in
from .uploads import Uploads

_MAX_PAGE = 1000
_MAX_SOURCES = 32
_MAX_BATCH = 100
_REWRITE_BYTES = 16 << 20  # Moved by each call of a rewrite between buckets.


class Api(Uploads):
    def answer(self, request: Request, body: memoryview, **options: Any) -> Reply:
        try:
            if not request.operation:
                raise ApiError(404, "Not Found")
            reply: Reply = getattr(self, request.operation)(request, body, **options)
        except ApiError as error:
            return error.reply
        except (KeyError, TypeError, ValueError) as error:
            return ApiError(400, f"The request is malformed: {error!r}").reply
        return reply

    def create_bucket(self, request: Request, body: memoryview) -> Reply:
        name = document_in(body)["name"]
        self._buckets.create(name)
        return Reply.of({"kind": "storage#bucket", "name": name})

    def get_bucket(self, request: Request, body: memoryview) -> Reply:
        self._buckets.objects(request.bucket)
        return Reply.of({"kind": "storage#bucket", "name": request.bucket})

    def stat(self, request: Request, body: memoryview) -> Reply:
        return Reply.of(self._addressed(request).resource)

    def delete(self, request: Request, body: memoryview) -> Reply:
        with self._buckets.lock:
            self._addressed(request)
            del self._buckets.objects(request.bucket)[request.name]
        return Reply(204)

    def read(self, request: Request, body: memoryview) -> Reply:
        blob = self._addressed(request)
        encoding = blob.resource.get("contentEncoding", "identity")
        headers = {
            "Content-Type": blob.resource["contentType"],
            "X-Goog-Generation": blob.resource["generation"],
            "X-Goog-Hash": f"crc32c={blob.resource['crc32c']}",
            "X-Goog-Stored-Content-Length": str(blob.size),
            "X-Goog-Stored-Content-Encoding": encoding,
        }
        if encoding == "gzip":
            if "gzip" not in request.headers.get("accept-encoding", ""):
                return Reply(200, [gzip.decompress(b"".join(blob.chunks))], headers)
            headers["Content-Encoding"] = encoding
        wanted = re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("range", ""))
        if not wanted:
            return Reply(200, blob.chunks, headers)
        if wanted[1]:
            start, end = int(wanted[1]), min(int(wanted[2] or blob.size) + 1, blob.size)
        else:
            start, end = max(blob.size - int(wanted[2]), 0), blob.size
        if start >= end:
            raise ApiError(416, "The requested range cannot be satisfied.")
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{blob.size}"
        return Reply(206, blob.slice(start, end), headers)

    def list(self, request: Request, body: memoryview, empty: bool = False) -> Reply:
        query = request.query
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        after = base64.urlsafe_b64decode(query.get("pageToken", ""))[1:].decode()
        low, high = query.get("startOffset", ""), query.get("endOffset")
        entries: dict[str, Blob | None] = {}
        for name, blob in self._buckets.objects(request.bucket).copy().items():
            if name.startswith(prefix) and low <= name and (high is None or name < high):
                cut = name.find(delimiter, len(prefix)) if delimiter else -1
                if delimiter and cut >= 0:
                    entries[name[: cut + len(delimiter)]] = None
                else:
                    entries[name] = blob
        names = sorted(name for name in entries if name > after)
        page = names[: 0 if empty else min(int(query.get("maxResults", _MAX_PAGE)), _MAX_PAGE)]
        token = base64.urlsafe_b64encode(f">{page[-1] if page else after}".encode()).decode()
        document = {
            "kind": "storage#objects",
            "items": [found.resource for name in page if (found := entries[name])],
            "prefixes": [name for name in page if not entries[name]],
            "nextPageToken": token if empty or len(page) < len(names) else None,
        }
        return Reply.of({key: value for key, value in document.items() if value})

    def compose(self, request: Request, body: memoryview) -> Reply:
        order, bucket = document_in(body), request.bucket
        sources = order["sourceObjects"]
        if not 1 <= len(sources) <= _MAX_SOURCES:
            raise ApiError(400, f"The number of source components must be 1 to {_MAX_SOURCES}.")
        condition = request.query.get("ifGenerationMatch")
        with self._buckets.lock:
            chunks = []
            for source in sources:
                if_match = source.get("objectPreconditions", {}).get("ifGenerationMatch")
                blob = self._buckets.get(bucket, source["name"], source.get("generation"), if_match)
                chunks.extend(blob.slice(0, blob.size))
            declared = order.get("destination") or {}
            blob = self._buckets.publish(bucket, request.name, chunks, declared, condition)
            if order.get("deleteSourceObjects"):
                for name in {source["name"] for source in sources} - {request.name}:
                    del self._buckets.objects(bucket)[name]
        return Reply.of(blob.resource)

    def rewrite(self, request: Request, body: memoryview) -> Reply:
        query, bucket, name = request.query, request.path["to_bucket"], request.path["to_name"]
        pins = query.get("sourceGeneration"), query.get("ifSourceGenerationMatch")
        source = self._buckets.get(request.bucket, request.name, *pins)
        step = source.size if bucket == request.bucket else _REWRITE_BYTES
        moved = min(int(query.get("rewriteToken", 0)) + step, source.size)
        progress = {
            "kind": "storage#rewriteResponse",
            "totalBytesRewritten": str(moved),
            "objectSize": str(source.size),
        }
        if moved < source.size:
            return Reply.of({**progress, "done": False, "rewriteToken": str(moved)})
        declared = document_in(body) or source.resource
        condition = query.get("ifGenerationMatch")
        blob = self._buckets.publish(bucket, name, source.chunks, declared, condition)
        return Reply.of({**progress, "done": True, "resource": blob.resource})

    def move(self, request: Request, body: memoryview) -> Reply:
        query, bucket, name = request.query, request.bucket, request.path["to_name"]
        if name == request.name:
            raise ApiError(400, "The source and the destination must differ.")
        with self._buckets.lock:
            pin, condition = query.get("ifSourceGenerationMatch"), query.get("ifGenerationMatch")
            source = self._buckets.get(bucket, request.name, if_match=pin)
            blob = self._buckets.publish(bucket, name, source.chunks, source.resource, condition)
            del self._buckets.objects(bucket)[request.name]
        return Reply.of(blob.resource)

    def batch(self, request: Request, body: memoryview) -> Reply:
        envelope = f"Content-Type: {request.headers['content-type']}\r\n\r\n".encode()
        calls = [
            p for p in email.message_from_bytes(envelope + body).walk() if not p.is_multipart()
        ]
        if len(calls) > _MAX_BATCH:
            raise ApiError(400, f"A batch holds at most {_MAX_BATCH} calls.")
        parts = []
        for call in calls:
            method, target = str(call.get_payload()).split()[:2]
            reply = self.answer(Request.parse(method, target, {}), memoryview(b""))
            content = b"".join(reply.body).decode()
            parts.append(
                "--batch_reply\r\nContent-Type: application/http\r\n"
                f"Content-ID: <response-{call.get('Content-ID', '').strip('<>')}>\r\n\r\n"
                f"HTTP/1.1 {reply.status} {HTTPStatus(reply.status).phrase}\r\n"
                f"Content-Length: {len(content)}\r\n\r\n{content}\r\n"
            )
        headers = {"Content-Type": "multipart/mixed; boundary=batch_reply"}
        return Reply(200, ["".join([*parts, "--batch_reply--\r\n"]).encode()], headers)

    def _addressed(self, request: Request) -> Blob:
        pins = request.query.get("generation"), request.query.get("ifGenerationMatch")
        return self._buckets.get(request.bucket, request.name, *pins)
