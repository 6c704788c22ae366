"""Who we are to a cloud: never the machine in place of a mistyped key, nor nobody for good.

Each test runs a new process, since the clients read their variables at import. One loopback server
plays the metadata service and the store, and every variable that locates either points at it.
"""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

pytestmark = pytest.mark.interop

ROLE = {
    "AccessKeyId": "MACHINE",
    "SecretAccessKey": "secret",
    "Token": "token",
    "Expiration": "2999-01-01T00:00:00Z",
}
ACCOUNT = {
    "email": "machine@example.com",
    "scopes": [],
    "access_token": "MACHINE",
    "expires_in": 3600,
}


class Cloud(BaseHTTPRequestHandler):
    def respond(self):
        server, path = self.server, self.path
        status, body, headers = 404, "", {"Metadata-Flavor": "Google"}
        if path == "/wake":
            server.is_awake, status = True, 200
        elif "/bucket/" in path:
            server.logins.append(login := self.headers.get("Authorization", ""))
            status = 400 if "EXPIRED" in login else 404 if login else server.anonymous_status
        elif not server.is_awake:
            headers = {}
        elif path.startswith("/latest/"):
            status, body = 200, json.dumps(ROLE) if path.endswith("/role") else "role"
        elif "/service-accounts/" in path:
            status, body, headers["Content-Type"] = 200, json.dumps(ACCOUNT), "application/json"
        elif path == "/" or path.endswith("project-id"):
            status, headers["Content-Type"] = 200, "text/plain"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    do_GET = do_HEAD = do_PUT = respond

    def log_message(self, *args):
        pass


@pytest.fixture
def cloud():
    with ThreadingHTTPServer(("127.0.0.1", 0), Cloud) as server:
        server.logins, server.is_awake, server.anonymous_status = [], True, 401
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


PRELUDE = """
import os, urllib.request
from tensorkeep import filesystem as fs
from tensorkeep.plugins.gcs import client, credentials

HOST = os.environ["GCE_METADATA_HOST"]
# Found credentials are kept from an http:// endpoint, which is all that the mock offers.
client.Credentials = lambda token, *options: credentials.Credentials(None, *options)

def look(scheme, **variables):
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        print(fs.exists(f"{scheme}://bucket/file"))
    except OSError as error:
        print("PermissionError" if isinstance(error, PermissionError) else "OSError", error)
    os.environ.clear()
    os.environ.update(before)

def wake():
    urllib.request.urlopen(f"http://{HOST}/wake")
"""


@pytest.fixture
def run(cloud, tmp_path):
    host = f"127.0.0.1:{cloud.server_port}"
    dropped = ("AWS_", "GOOGLE_", "CLOUDSDK_", "NO_GCE_CHECK")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(dropped)}
    environment |= dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT"], host)
    environment |= {
        "HOME": str(tmp_path),
        "GCE_METADATA_IP": host,
        "STORAGE_EMULATOR_HOST": f"http://{host}",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://{host}",
        "AWS_ENDPOINT_URL": f"http://{host}",
        "AWS_DEFAULT_REGION": "us-east-1",
    }

    def run(script):
        command = [sys.executable, "-c", PRELUDE + script]
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run


def assert_denied(lines, *causes):
    for line, cause in zip(lines, causes, strict=True):
        assert line.startswith("PermissionError") and cause in line, line


def test_a_bad_google_key_never_gives_way_to_the_machine(cloud, run, tmp_path):
    (tmp_path / "cut.json").write_text('{"private_key": "s3cret')
    (tmp_path / "gcloud").mkdir()
    (tmp_path / "gcloud/application_default_credentials.json").write_text("[]")
    *refusals, control = run("""
for key in ("mistyped.json", "cut.json", "gcloud", '{"private_key": "s3cret"}'):
    look("gs", GOOGLE_APPLICATION_CREDENTIALS=key)
look("gs", CLOUDSDK_CONFIG="gcloud")
look("gs")
""")
    variable = "GOOGLE_APPLICATION_CREDENTIALS"
    assert_denied(refusals, "mistyped.json", "cut.json", variable, variable, "application_default")
    assert "s3cret" not in str(refusals)
    assert (control, set(cloud.logins)) == ("False", {"Bearer MACHINE"})


def test_a_mistyped_aws_setting_never_gives_way_to_the_machine(cloud, run):
    *refusals, profile, control = run("""
look("s3", AWS_SHARED_CREDENTIALS_FILE="mistyped")
look("s3", AWS_CONFIG_FILE="mistyped")
look("s3", AWS_PROFILE="mistyped")
look("s3")
""")
    assert_denied(refusals, "AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE")
    assert "mistyped" in profile
    assert control == "False"
    assert cloud.logins and all("MACHINE" in login for login in cloud.logins)


def test_a_renewal_never_passes_from_a_vanished_aws_file_to_the_machine(cloud, run, tmp_path):
    (tmp_path / "keys").write_text("[default]\naws_access_key_id=EXPIRED\naws_secret_access_key=b")
    lines = run("""
look("s3", AWS_SHARED_CREDENTIALS_FILE="keys")
os.remove("keys")
look("s3", AWS_SHARED_CREDENTIALS_FILE="keys")
""")
    assert_denied(lines, "renew", "AWS_SHARED_CREDENTIALS_FILE")
    assert not any("MACHINE" in login for login in cloud.logins)


def test_a_broken_link_to_googles_default_key_never_gives_way_to_the_machine(cloud, run, tmp_path):
    (tmp_path / "application_default_credentials.json").symlink_to("unmounted")
    assert_denied(run("look('gs', CLOUDSDK_CONFIG='.')"), "application_default")
    assert not cloud.logins


def test_a_missing_token_file_is_not_a_missing_object(cloud, run):
    role = "arn:aws:iam::123456789012:role/trainer"
    lines = run(f"look('s3', AWS_WEB_IDENTITY_TOKEN_FILE='mistyped', AWS_ROLE_ARN='{role}')")
    assert_denied(lines, "mistyped")
    assert not cloud.logins


def test_keys_in_the_environment_need_no_file(run):
    keys = "AWS_ACCESS_KEY_ID='a', AWS_SECRET_ACCESS_KEY='b'"
    assert run(f"look('s3', AWS_CONFIG_FILE='unused', {keys})") == ["False"]


@pytest.mark.parametrize(("scheme", "status"), [("s3", 403), ("gs", 401), ("gs", 403)])
def test_a_late_metadata_service_is_asked_again(cloud, run, scheme, status):
    cloud.is_awake, cloud.anonymous_status = False, status
    before, after = run(f"look('{scheme}'); wake(); look('{scheme}')")
    assert_denied([before], "credentials")
    assert after == "False"
    assert "MACHINE" in cloud.logins[-1]
