import pytest

from tensorkeep.plugins.network.route import Route


@pytest.mark.parametrize(
    ("endpoint", "host"),
    [
        ("http://LocalHost:80", "localhost"),
        ("https://localhost:443/gateway", "localhost"),
        ("https://localhost:80", "localhost:80"),
        ("http://[::1]:9000", "[::1]:9000"),
    ],
)
def test_the_host_header_is_spelled_as_a_signature_covers_it(endpoint, host):
    assert Route(endpoint).address("/")[1]["Host"] == host
