"""Serves moto's S3 on loopback until its input ends. Prints the port first."""

import io
import logging
import sys
import threading

from moto.s3.exceptions import NoSuchUpload
from moto.s3.models import MultipartDict
from moto.server import create_backend_app
from werkzeug.serving import make_server

app = create_backend_app("s3")
one_at_a_time = threading.Lock()


def serve(environ, start_response):
    """Like S3, and unlike bare moto, drop a request that was cut off and decide each atomically."""
    size = int(environ.get("CONTENT_LENGTH") or 0)
    body = environ["wsgi.input"].read(size)
    if len(body) < size:
        raise ConnectionError
    environ["wsgi.input"] = io.BytesIO(body)
    with one_at_a_time:
        return list(app(environ, start_response))


def no_such_upload(uploads, upload_id):
    raise NoSuchUpload(upload_id=upload_id)


MultipartDict.__missing__ = no_such_upload  # As S3 answers. Bare moto crashes, with a 500.
logging.disable(logging.INFO)
server = make_server("127.0.0.1", 0, serve, threaded=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.port, flush=True)
sys.stdin.read()
