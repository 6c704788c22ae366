"""GPT-2 to and from Azurite over TLS, 30 ms away at 50 MB/s a connection, beside Azure's SDK.

python -m benchmarks.bench_azure --rounds 1
"""

import argparse
import os
from typing import Any

from safetensors.numpy import load, load_file, save

import tensorkeep

from .azurite import azurite_server, connection_string, new_container, sdk_client
from .bench_network import compare, ours
from .certificates import trusted_certificate
from .network_peers import Contender, Tensors
from .proxy import shaped
from .race import gpt2_file


def tuned_sdk(endpoint: str, container: str, connections: int, block_mib: int) -> Contender:
    """It checks its uploads by MD5, as we do. Unlike ours, its loads go unchecked."""
    import requests

    session, size = requests.Session(), block_mib << 20
    # The default pool keeps ten connections, and would shake hands anew for the rest.
    session.mount("https://", requests.adapters.HTTPAdapter(pool_maxsize=connections))
    for adapter in session.adapters.values():
        adapter.poolmanager.connection_pool_kw["blocksize"] = 1 << 20
    blobs = sdk_client(
        endpoint,
        session=session,
        connection_verify=os.environ["AWS_CA_BUNDLE"],  # One authority is quickest to parse.
        connection_data_block_size=1 << 20,
        max_block_size=size,
        max_single_put_size=size,
        max_chunk_get_size=size,
        max_single_get_size=1 << 20,  # The first range travels alone.
    ).get_container_client(container)

    def upload(key: str, tensors: Tensors) -> None:
        blobs.upload_blob(key, save(tensors), max_concurrency=connections, validate_content=True)

    def download(key: str) -> Any:
        return load(blobs.download_blob(key, max_concurrency=connections).readall())

    return Contender(f"Azure's SDK, {connections} x {block_mib} MiB", upload, download)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    rounds = parser.parse_args().rounds
    tensors = load_file(gpt2_file())
    certificate, key = map(str, trusted_certificate())
    with azurite_server("--cert", certificate, "--key", key) as server, shaped(server) as far:
        container = new_container(server, connection_verify=os.environ["SSL_CERT_FILE"])
        endpoint = f"{far.endpoint}/{server.rpartition('/')[2]}"
        root = f"az://{container}"
        tensorkeep.configure(root, connection_string=connection_string(endpoint))
        rivals = [tuned_sdk(endpoint, container, *tuning) for tuning in [(16, 16), (48, 8)]]
        compare("GPT-2 on Azurite", [ours(root), *rivals], root, tensors, rounds, target=1.3)


if __name__ == "__main__":
    main()
