"""S3 servers on loopback, and `s3_root` and `minio_root` on them."""

import os
import subprocess
import sys
import uuid

import pytest

import tensorkeep
from benchmarks.minio import minio_server, new_bucket

MOTO_PAGE_SIZE = 10


@pytest.fixture(scope="session")
def moto_endpoint():
    command = [sys.executable, "-m", "tests.support.moto_server"]
    environment = os.environ | {"MOTO_S3_DEFAULT_MAX_KEYS": str(MOTO_PAGE_SIZE)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **pipes) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"


@pytest.fixture(scope="session")
def minio_endpoint():
    with minio_server() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def moto_bucket(moto_endpoint):
    return configured_bucket(moto_endpoint, part_size=5 << 20)


@pytest.fixture(scope="session")
def minio_bucket(minio_endpoint):
    return configured_bucket(minio_endpoint)


@pytest.fixture
def s3_root(moto_bucket):
    return f"{moto_bucket}/{uuid.uuid4().hex}/root"


@pytest.fixture
def minio_root(minio_bucket):
    """For tests marked `interop`."""
    return f"{minio_bucket}/{uuid.uuid4().hex}/root"


def configured_bucket(endpoint, **options):
    """The URI of a new bucket on `endpoint`."""
    uri = f"s3://{new_bucket(endpoint)}"
    tensorkeep.configure(uri, **{"endpoint": endpoint} | options)
    return uri
