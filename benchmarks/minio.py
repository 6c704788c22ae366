"""A real MinIO on loopback, for the benchmarks and the interop tests."""

import contextlib
import functools
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .certificates import trusted_certificate

_INSTALLED = Path(__file__).parents[1] / ".tools/minio/bin"
_START_SECONDS = 60


@contextlib.contextmanager
def minio_server(*, tls: bool = False) -> Iterator[str]:
    """Run a server that accepts the AWS credentials of the environment, and give its URL."""
    program = shutil.which("minio") or shutil.which("minio", path=_INSTALLED)
    if program is None:
        raise FileNotFoundError("MinIO is not installed; run `make minio`")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        "MINIO_BROWSER": "off",
    }
    with tempfile.TemporaryDirectory(prefix="tensorkeep-minio-") as home:
        certificates = trusted_certificate()[0].parent if tls else home
        url = f"{'https' if tls else 'http'}://{address}"
        command = [program, "server", "--quiet", "--address", address, "--certs-dir", certificates]
        with subprocess.Popen([*command, f"{home}/data"], env=environment) as server:
            try:
                _wait_until_ready(server, f"{url}/minio/health/cluster")
                yield url
            finally:
                server.kill()


def new_bucket(endpoint: str) -> str:
    """Create a bucket on any S3 server, and return its name."""
    name = f"bucket-{uuid.uuid4().hex[:12]}"
    boto_client(endpoint).create_bucket(Bucket=name)
    return name


@functools.cache
def boto_client(endpoint: str) -> Any:
    import boto3

    return boto3.Session().client("s3", endpoint_url=endpoint)


def _wait_until_ready(server: "subprocess.Popen[bytes]", health_url: str) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), direct.open(health_url, timeout=5):
            return
        time.sleep(0.05)
    raise RuntimeError("MinIO did not start")
