"""Every built-in plugin against the suite, bare and under each layer."""

import os
import re
import subprocess
import sys

import pytest

import tensorkeep
from benchmarks.minio import boto_client, new_bucket
from tensorkeep.filesystem.counters import counters_for
from tensorkeep.filesystem.defaults import with_defaults
from tensorkeep.filesystem.layers.caching import Caching, cached
from tensorkeep.filesystem.layers.metering import metered
from tensorkeep.filesystem.layers.retrying import retrying
from tensorkeep.testing import Faults, PluginSuite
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


class TestMemory(Builtin):
    backend = "memory"


class TestLocal(Builtin):
    backend = "local"


class TestFsspec(Builtin):
    backend = "fsspec"


class TestS3(Builtin):
    backend = "s3"


class TestGCS(Builtin):
    backend = "gcs"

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
