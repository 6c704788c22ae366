"""The plugin on a server that we did not write."""

import numpy as np
import pytest
from gcp_storage_emulator.server import create_server

import tensorkeep
from tensorkeep import filesystem as fs
from tests.plugins.gateway import PAGE
from tests.support.trees import assert_same

from .test_gateways import store_page


@pytest.fixture
def emulator(configure):
    with create_server("127.0.0.1", 0, in_memory=True, default_bucket="b") as running:
        configure(endpoint=(url := f"http://127.0.0.1:{running._api._httpd.server_port}"))
        yield url


@pytest.mark.interop
@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize("size", [0, 1000, 17 << 20])
def test_files_make_the_round_trip(emulator, configure, noise, size, parallel):
    configure(parallel_uploads=parallel)
    fs.write_bytes("gs://b/run/a b", noise(size))
    with fs.open("gs://b/run/a b", "ab") as file:
        file.write(b"!")
    fs.copy("gs://b/run/a b", "gs://b/run/c")
    assert sorted(fs.listdir("gs://b/run")) == ["a b", "c"]
    assert fs.read_bytes("gs://b/run/c") == noise(size) + b"!"
    fs.rmtree("gs://b/run")
    assert fs.listdir("gs://b") == fs.glob("gs://b/.tensorkeep-uploads*") == []


def test_a_stored_web_page_is_read_though_no_header_names_its_generation(emulator):
    store_page(emulator)
    assert fs.read_bytes("gs://b/index.html") == PAGE
    fs.remove("gs://b/index.html")
    assert fs.listdir("gs://b") == []


def test_a_checkpoint_makes_the_round_trip(emulator):
    for step, size in ((1, 5 << 20), (2, 1000)):  # In parts, and then in one request.
        state = {"weights": np.arange(size, dtype=np.float32) + step, "step": step}
        tensorkeep.save("gs://b/run", state)
        assert_same(tensorkeep.load("gs://b/run"), state)
