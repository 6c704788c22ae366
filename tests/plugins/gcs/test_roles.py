"""An account whose IAM condition allows only the names below one prefix."""

import re
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np
import pytest

import tensorkeep
from benchmarks.meddler import meddling, relay, respond
from tensorkeep import filesystem as fs
from tests.support.internals import locate

DENY = respond(403, '{"error": {"message": "Permission denied"}}')


@pytest.fixture(params=["lists all", "lists its prefix"])
def role(request, server, configure):
    """It holds job/*, except for job/secret."""

    def enforce(exchange):
        url = urlsplit(exchange.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        names = [unquote(name) for name in re.findall(r"/o/([^/]+)", url.path)]
        names += [query["name"]] if "name" in query else []
        if exchange.command == "GET" and not names and request.param == "lists its prefix":
            names = [query.get("prefix", "")]
        is_allowed = all(name.startswith("job/") and name != "job/secret" for name in names)
        (relay if is_allowed else DENY)(exchange)

    with meddling(server.url) as proxy:
        proxy.on("*", "", enforce)
        configure(endpoint=proxy.endpoint)
        yield
    assert all(name.startswith("job/") for name in server.names("b"))


@pytest.mark.parametrize("root", ["gs://b/job", "gs://b/job/"])
def test_a_checkpoint_may_be_exactly_the_prefix(role, root):
    for step in range(2):
        tensorkeep.save(root, {"w": np.full(3, step)})
    assert (tensorkeep.load(root)["w"].tolist(), fs.isdir(root)) == ([1, 1, 1], True)


def test_a_run_may_be_exactly_the_prefix(role):
    with tensorkeep.CheckpointManager("gs://b/job", keep_last=1) as manager:
        assert manager.restore() is None
        for step in range(3):
            manager.save(step, {"w": np.full(3, step)})
    assert tensorkeep.CheckpointManager("gs://b/job").restore().state["w"].tolist() == [2, 2, 2]
    assert fs.glob("gs://b/job/step_*") == ["gs://b/job/step_2"]


@pytest.mark.parametrize("name", ["job/secret", "other", "other/file"])
def test_a_denial_never_reads_as_missing(role, server, name):
    server.put("b/job/secret", b"hidden")
    with pytest.raises(PermissionError):
        locate(f"gs://b/{name}").find()
