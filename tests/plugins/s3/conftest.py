import pytest

import tensorkeep
from benchmarks.meddler import meddling
from benchmarks.minio import boto_client
from tensorkeep import filesystem as fs
from tests.support.internals import conditions, locate
from tests.support.s3 import configured_bucket

QUICK = tensorkeep.RetryPolicy(deadline=30, initial_delay=0.002, max_delay=0.02)


@pytest.fixture(scope="module", params=["moto", pytest.param("minio", marks=pytest.mark.interop)])
def endpoint(request):
    return request.getfixturevalue(f"{request.param}_endpoint")


@pytest.fixture
def proxy(endpoint):
    with meddling(endpoint) as proxy:
        yield proxy


@pytest.fixture
def bucket(endpoint, proxy):
    # Or the first conditional write would probe the store, and meet the faults meant for itself.
    conditions.honouring[proxy.endpoint] = '"'
    return Bucket(endpoint, proxy)


class Bucket:
    """A new bucket. The plugin reaches it through the proxy, and plain boto3 directly."""

    def __init__(self, endpoint, proxy):
        self.uri = configured_bucket(endpoint, retry=QUICK, part_size=5 << 20)
        self.name = self.uri.removeprefix("s3://")
        self.boto = boto_client(endpoint)
        self.configure(endpoint=proxy.endpoint, cache={"block_size": 0})

    def configure(self, **options):
        tensorkeep.configure(self.uri, **options)

    def __truediv__(self, key):
        return locate(f"{self.uri}/{key}")

    def __getitem__(self, key):
        return self.boto.get_object(Bucket=self.name, Key=key)["Body"].read()

    def __setitem__(self, key, data):
        self.boto.put_object(Bucket=self.name, Key=key, Body=data)

    def objects(self):
        listing = self.boto.list_objects_v2(Bucket=self.name)
        return [entry["Key"] for entry in listing.get("Contents", ())]

    def uploads(self):
        return self.boto.list_multipart_uploads(Bucket=self.name).get("Uploads", [])

    def read(self, key):
        return fs.read_bytes(f"{self.uri}/{key}")

    def write(self, key, data, **condition):
        (self / key).write([memoryview(data)], **condition)

    def stream(self, key, data, **condition):
        with (self / key).create(**condition) as writer:
            for at in range(0, len(data), 1 << 20):
                writer.append(memoryview(data)[at : at + (1 << 20)])
