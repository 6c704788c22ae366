"""Every built-in plugin against the suite, bare and under each layer."""

import contextlib
import os
import re
import subprocess
import sys

import pytest

import tensorkeep
from benchmarks.meddler import meddling, refuse
from benchmarks.minio import boto_client, new_bucket
from tensorkeep.testing import Faults, PluginSuite
from tests.support.internals import cached, counters_for, metered, retrying, with_defaults
from tests.support.internals import caching_Caching as Caching
from tests.support.mounts import denied
from tests.support.routes import other_route
from tests.support.s3 import MOTO_PAGE_SIZE

LAYERS = {
    "bare": lambda ops: ops,
    "metered": lambda ops: metered(ops, counters_for("suite")),
    "retrying": lambda ops: retrying(ops, tensorkeep.RetryPolicy()),
    "faults": lambda ops: Faults().layer(ops),
    "cached": lambda ops: cached(with_defaults(ops), tensorkeep.CacheConfig())[Caching.BLOCKS],
}


class Builtin(PluginSuite):
    page_size = MOTO_PAGE_SIZE

    @pytest.fixture
    def root(self, request):
        return request.getfixturevalue(f"{self.backend}_root")

    @pytest.fixture(
        params=[pytest.param(n, marks=[] if n == "bare" else pytest.mark.interop) for n in LAYERS]
    )
    def layer(self, request):
        return LAYERS[request.param]

    @pytest.fixture
    def second_route(self, root):
        return other_route(root)


class Shared(Builtin):
    """A store that other processes reach under the same URI."""

    @pytest.fixture
    def second_host(self, root):
        return root


class OnDisk(Shared):
    @pytest.fixture
    def deny(self):
        return lambda uri: denied(uri.removeprefix("local://"))


class TestMemory(Builtin):
    backend = "memory"


class TestLocal(OnDisk):
    backend = "local"


class TestLocalOnAShare(OnDisk):
    @pytest.fixture
    def layer(self):
        return LAYERS["bare"]

    @pytest.fixture
    def root(self, share):
        return str(share.first / "root")

    @pytest.fixture
    def second_host(self, share):
        return str(share.second / "root")

    @pytest.fixture
    def second_route(self, second_host):
        return f"local://{second_host}"


class TestFsspec(OnDisk):
    backend = "fsspec"

    @pytest.fixture
    def second_route(self, root):
        return root.removeprefix("local://")


class TestS3(Shared):
    @pytest.fixture
    def root(self, request, s3_root):
        if "deny" in request.fixturenames:
            endpoint = request.getfixturevalue("proxy").endpoint
            tensorkeep.configure(s3_root, endpoint=endpoint)
        return s3_root

    @pytest.fixture
    def proxy(self, moto_endpoint):
        with meddling(moto_endpoint) as proxy:
            yield proxy

    @pytest.fixture
    def deny(self, proxy):
        @contextlib.contextmanager
        def deny(uri):
            proxy.on("*", "", refuse(403, "AccessDenied"))
            try:
                yield
            finally:
                proxy.reset()

        return deny


class TestGCS(Shared):
    backend = "gcs"

    @pytest.fixture
    def deny(self, gcs_server):
        @contextlib.contextmanager
        def deny(uri):
            gcs_server.inject("error", status=403, times=None)
            try:
                yield
            finally:
                gcs_server.reset()

        return deny

    @pytest.fixture(autouse=True)
    def short_pages(self, monkeypatch):
        monkeypatch.setattr("tensorkeep.testing.gcs.api._MAX_PAGE", self.page_size)


@pytest.mark.interop
def test_one_variable_points_the_suite_at_a_bucket(minio_endpoint, tmp_path):
    """Which is also the whole suite on MinIO, with its real pages."""
    bucket = new_bucket(minio_endpoint)
    variables = {"TENSORKEEP_TEST_BUCKET": f"s3://{bucket}/a", "AWS_ENDPOINT_URL": minio_endpoint}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--noconftest",
        "--pyargs",
        "tensorkeep.testing.bucket",
    ]
    run = subprocess.run(
        command, env=os.environ | variables, cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert int(re.search(r"(\d+) passed", run.stdout)[1]) > 45
    assert boto_client(minio_endpoint).list_objects_v2(Bucket=bucket)["KeyCount"] == 0
