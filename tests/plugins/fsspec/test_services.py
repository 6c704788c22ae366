"""The Hub's and Azure's own clients, against loopback servers that answer as the services do."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import fsspec
import pytest

import tensorkeep
from tensorkeep import filesystem as fs

pytestmark = pytest.mark.interop


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        status, headers, body = self.server.answer(self)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def repository(server, monkeypatch):
    # Telemetry and downloads have addresses of their own, which must lead to the mock too.
    switches = {
        "HF_HUB_DISABLE_TELEMETRY": True,
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
    }
    for name, value in switches.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    owner = f"hf://{uuid.uuid4().hex}"
    retry = fs.RetryPolicy(initial_delay=0.002, deadline=10)
    tensorkeep.configure(owner, endpoint=server.url, token=False, retry=retry)
    return f"{owner}/model"


def hub_with_one_file(request):
    path = urlsplit(request.path).path
    if "/resolve/" in path:
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        return 206, {}, b"0123456789"[first : last + 1]
    if path.endswith("/tree/main"):
        listing = [{"type": "file", "path": "digits", "size": 10, "oid": "0"}]
        return 200, {}, json.dumps(listing).encode()
    if "/tree/" in path:
        return 404, {"X-Error-Code": "EntryNotFound"}, b""
    return 200, {}, b'{"id": "owner/model"}'


@pytest.mark.parametrize(
    ("status", "code"), [(401, ""), (403, ""), (403, "GatedRepo"), (404, "RepoNotFound")]
)
def test_a_denial_by_the_hub_is_no_missing_file(server, repository, status, code):
    server.answer = lambda request: (status, {"X-Error-Code": code}, b"")
    run = f"{repository}/run"
    for call in (fs.exists, fs.listdir, lambda uri: tensorkeep.CheckpointManager(uri).restore()):
        with pytest.raises(PermissionError, match=str(status)):
            call(run)


def test_a_missing_revision_is_no_first_run(server, repository):
    server.answer = lambda request: (404, {"X-Error-Code": "RevisionNotFound"}, b"")
    with pytest.raises(FileNotFoundError, match="revision"):
        tensorkeep.CheckpointManager(f"{repository}@mian/run").restore()


def test_a_missing_folder_on_the_hub_is_a_first_run(server, repository):
    server.answer = hub_with_one_file
    assert tensorkeep.CheckpointManager(f"{repository}/run").restore() is None


def test_an_outage_of_the_hub_is_ridden_out(server, repository):
    outages = [(503, {}, b"")] * 2
    server.answer = lambda request: outages.pop() if outages else hub_with_one_file(request)
    with fs.open(f"{repository}/digits", "rb") as file:
        file.seek(4)
        assert file.read(3) == b"456"


def test_a_load_from_the_hub_fetches_each_byte_about_once(server, repository):
    import numpy as np
    from safetensors.numpy import save

    data, sent = save({f"w{n}": np.full(1 << 20, n, "f4") for n in range(16)}), []

    def hub(request):
        path = urlsplit(request.path).path
        if "/resolve/" in path:
            first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
            sent.append(len(body := data[first : last + 1]))
            return 206, {}, body
        if path.endswith("/tree/main"):
            listing = [{"type": "file", "path": "w.safetensors", "size": len(data), "oid": "0"}]
            return 200, {}, json.dumps(listing).encode()
        return hub_with_one_file(request)

    server.answer = hub
    assert tensorkeep.load(f"{repository}/w.safetensors")["w15"][-1] == 15
    assert len(data) <= sum(sent) <= 1.05 * len(data)


@pytest.fixture
def container(server):
    from adlfs import AzureBlobFileSystem

    class Bridged(AzureBlobFileSystem):
        protocol = "bridged"  # A plugin of ours serves adlfs's own schemes.

    fsspec.register_implementation("bridged", Bridged, clobber=True)
    name = f"bridged://{uuid.uuid4().hex}"
    login = f"AccountName=test;AccountKey=a2V5;BlobEndpoint={server.url}/test"
    tensorkeep.configure(name, connection_string=login, account_name="test", anon=False)
    return name


def empty_container(request):
    if "comp=list" in request.path:
        listing = b'<?xml version="1.0"?><EnumerationResults><Blobs/></EnumerationResults>'
        return 200, {"Content-Type": "application/xml"}, listing
    if "restype=container" in request.path:
        return 202 if request.command == "DELETE" else 200, {}, b""
    return 404, {"x-ms-error-code": "BlobNotFound"}, b""


def test_a_missing_container_is_no_first_run(server, container):
    server.answer = lambda request: (404, {"x-ms-error-code": "ContainerNotFound"}, b"")
    with pytest.raises(FileNotFoundError, match="No such container"):
        tensorkeep.CheckpointManager(f"{container}/run").restore()


def test_an_empty_container_is_a_first_run(server, container):
    server.answer = empty_container
    assert tensorkeep.CheckpointManager(f"{container}/run").restore() is None


def test_a_denial_by_azure_is_called_that(server, container):
    server.answer = lambda request: (403, {"x-ms-error-code": "AuthorizationFailure"}, b"")
    with pytest.raises(PermissionError):
        tensorkeep.CheckpointManager(f"{container}/run").restore()


@pytest.mark.parametrize("ending", ["", "/"])
def test_removing_a_containers_tree_leaves_the_container(server, container, ending):
    server.answer = empty_container
    fs.rmtree(container + ending)
    assert {method for method, _ in server.requests} <= {"GET", "HEAD"}
