"""Azurite, Azure's emulator, on loopback, for the benchmarks and the interop tests."""

import base64
import contextlib
import os
import re
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ACCOUNT = "testing"
KEY = base64.b64encode(b"a key for loopback only").decode()
_INSTALLED = Path(__file__).parents[1] / ".tools/azurite/bin"


@contextlib.contextmanager
def azurite_server(*options: str) -> Iterator[str]:
    """Run a server that knows `ACCOUNT` and `KEY`, and give the account's URL."""
    if not (_INSTALLED / "azurite-blob").exists():
        raise FileNotFoundError("Azurite is not installed; run `make azurite`")
    command = [
        *(_INSTALLED / "node", _INSTALLED / "azurite-blob"),
        *("--blobHost", "127.0.0.1", "--blobPort", "0", "--inMemoryPersistence", "--silent"),
        *("--disableTelemetry", "--skipApiVersionCheck", "--disableProductStyleUrl", *options),
    ]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    with (
        tempfile.TemporaryDirectory(prefix="tensorkeep-azurite-") as home,
        subprocess.Popen(
            command, cwd=home, env=environment, stdout=subprocess.PIPE, text=True
        ) as server,
    ):
        try:
            for line in server.stdout:
                if match := re.search(r"listens on (\S+)", line):
                    yield f"{match[1]}/{ACCOUNT}"
                    return
            raise RuntimeError("Azurite did not start")
        finally:
            server.kill()


def connection_string(endpoint: str) -> str:
    return f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={endpoint}"


def sdk_client(endpoint: str, **options: Any) -> Any:
    from azure.storage.blob import BlobServiceClient

    return BlobServiceClient.from_connection_string(connection_string(endpoint), **options)


def new_container(endpoint: str, **options: Any) -> str:
    """Create a container, and return its name."""
    name = f"container-{uuid.uuid4().hex[:12]}"
    with sdk_client(endpoint, **options) as client:
        client.create_container(name)
    return name
