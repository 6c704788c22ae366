import os

import pytest

import tensorkeep
from benchmarks.azurite import ACCOUNT, azurite_server, connection_string, new_container, sdk_client
from benchmarks.meddler import meddling


@pytest.fixture(autouse=True)
def no_identity_of_the_machine(monkeypatch):
    """Azure's default chain would ask the metadata service."""
    for name in [name for name in os.environ if name.startswith("AZURE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("tensorkeep.plugins.azure.credentials._identity", pytest.fail)


@pytest.fixture(scope="session")
def azurite():
    with azurite_server() as endpoint:
        yield endpoint


@pytest.fixture
def container(azurite):
    """The SDK's client of a new container."""
    with sdk_client(azurite) as client:
        yield client.get_container_client(new_container(azurite))


@pytest.fixture
def top(azurite, container):
    """The URI of `container`."""
    uri = f"az://{container.container_name}"
    retry = {"initial_delay": 0.002, "deadline": 10}
    login = connection_string(azurite)
    tensorkeep.configure(uri, connection_string=login, part_size="1MiB", retry=retry)
    return uri


@pytest.fixture
def proxy(azurite, top):
    """It stands between `top` and the server."""
    with meddling(azurite) as proxy:
        tensorkeep.configure(top, endpoint=f"{proxy.endpoint}/{ACCOUNT}")
        yield proxy
        tensorkeep.configure(top, endpoint=None)
