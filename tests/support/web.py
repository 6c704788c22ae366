"""A web server on loopback, whose habits a test can change."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WebServer(ThreadingHTTPServer):
    """Serves `files`, which maps request targets, query and all, to bytes or to a redirect."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.ranges = self.etags = self.lengths = True
        self.longest_range = 1 << 62
        self.faults = []
        """What happens to the next requests: a status, "cut", "stall", "shift" or None."""
        self.requests = []
        self.stopping = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.stopping.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client hangs up on a body that it does not need."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        server.requests.append(self.headers)
        self.fault = server.faults.pop(0) if server.faults else None
        data = server.files.get(self.path)
        if isinstance(self.fault, int) or data is None:
            return self._reply(self.fault or 404, {}, b"<html>No</html>")
        if isinstance(data, str):
            return self._reply(302, {"Location": data}, b"")
        headers = {"ETag": f'"{hash(data)}"'} if server.etags else {}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (asked and server.ranges):
            return self._reply(200, headers, data)
        start = int(asked[1]) + (self.fault == "shift")
        stop = min(int(asked[2]) + 1, len(data), start + server.longest_range)
        if start >= len(data):
            return self._reply(416, {"Content-Range": f"bytes */{len(data)}"}, b"")
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return self._reply(206, headers, data[start:stop])

    def _reply(self, status, headers, body):
        self.send_response(status)
        if self.server.lengths:
            headers["Content-Length"] = len(body)
        else:
            headers["Transfer-Encoding"] = "chunked"
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = self.fault in ("cut", "stall")
        self.wfile.write(body[: len(body) // 2] if self.close_connection else body)
        if self.fault == "stall":
            self.server.stopping.wait()

    def log_message(self, *args):
        pass
