"""The other ways to keep tensors in a bucket, each set up as well as we know how."""

import atexit
import io
import json
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote

import numpy as np
from safetensors import numpy as safetensors

from tensorkeep.filesystem import Rope
from tensorkeep.plugins.network.transport import ConnectionPool, Route

from .minio import boto_client

Tensors = dict[str, np.ndarray]
CONNECTIONS, PART = 48, 8 << 20  # As many connections as we use at the most.
FLOOR = "bare TLS"
_COMPOSE_SOURCES = 32


@dataclass(frozen=True)
class Contender:
    """Saves and loads at a key of the bucket."""

    name: str
    save: Callable[[str, Tensors], object]
    load: Callable[[str], Any]
    only_loads: bool = False
    """If so, `save` is another tool's, and is not timed."""


def tuned_on_s3(endpoint: str, bucket: str) -> list[Contender]:
    obstore = _obstore(endpoint, bucket)
    os.environ.update(AWS_ENDPOINT_URL=endpoint, RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0")
    return [*_boto3(endpoint, bucket), *obstore, _runai(f"s3://{bucket}", obstore[-1])]


def tuned_on_gcs(endpoint: str, bucket: str) -> list[Contender]:
    """Only gcsfs can reach the fake.

    obstore uses the XML API, which the fake does not serve. Run:ai's client for GCS trusts only the
    system's own file of authorities, so it refuses the fake's certificate.
    """
    gcs = _gcsfs(endpoint)

    def send(key: str, data: memoryview) -> None:
        step = -(-len(data) // _COMPOSE_SOURCES)
        parts = {f"{bucket}/{key}.{at}": data[at : at + step] for at in range(0, len(data), step)}
        gcs.pipe(parts, batch_size=CONNECTIONS)
        gcs.merge(f"{bucket}/{key}", list(parts))
        gcs.rm(list(parts))

    def fetch(key: str, start: int, end: int) -> Any:
        return gcs.cat_file(f"{bucket}/{key}", start, end)

    return _in_ranges("gcsfs", send, lambda key: gcs.size(f"{bucket}/{key}"), fetch)


def bare_on_s3(endpoint: str, bucket: str) -> Contender:
    everyone = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:PutObject"]}
    policy = {
        "Version": "2012-10-17",
        "Statement": [everyone | {"Resource": f"arn:aws:s3:::{bucket}/*"}],
    }
    boto_client(endpoint).put_bucket_policy(Bucket=bucket, Policy=json.dumps(policy))
    return _bare(endpoint, f"PUT /{bucket}/{{}}", f"GET /{bucket}/{{}}")


def bare_on_gcs(endpoint: str, bucket: str) -> Contender:
    objects = f"/storage/v1/b/{bucket}/o"
    return _bare(
        endpoint,
        f"POST /upload{objects}?uploadType=media&name={{}}",
        f"GET {objects}/{{}}?alt=media",
        escape=partial(quote, safe=""),
    )


def torch_on_s3(endpoint: str, bucket: str) -> Contender:
    import s3fs

    return _torch("s3fs", s3fs.S3FileSystem(endpoint_url=endpoint), bucket)


def torch_on_gcs(endpoint: str, bucket: str) -> Contender:
    return _torch("gcsfs", _gcsfs(endpoint), bucket)


def _bare(endpoint: str, put: str, get: str, escape: Callable[[str], str] = quote) -> Contender:
    """The floor: an equal share of the bytes in one request on each connection, and nothing else.

    It signs nothing, hashes nothing, commits nothing, and knows the shapes without being told. It
    uses our connections, since those of `http.client` cost more and so would be no floor.
    """
    connections = ConnectionPool(Route(endpoint))
    saved: dict[str, Tensors] = {}

    def move(request: str, key: str, tensors: Tensors) -> Tensors:
        data = Rope(array.data.cast("B") for array in tensors.values())
        step = -(-len(data) // CONNECTIONS)

        def move_share(at: int) -> None:
            share = data.cut(at, at + step).buffers
            method, target = request.format(escape(f"{key}.{at}")).split()
            body, into = (share, ()) if request == put else ((), share)
            with connections.request(method, target, {}, body, stall_timeout=60) as reply:
                if reply.status != 200 or any(reply.readinto(b) != len(b) for b in into):
                    raise OSError(f"{method} {target} failed, with the status {reply.status}")
                reply.read()

        with ThreadPoolExecutor(CONNECTIONS) as pool:
            list(pool.map(move_share, range(0, len(data), step)))
        return tensors

    def save(key: str, tensors: Tensors) -> None:
        saved[key] = move(put, key, tensors)

    def load(key: str) -> Tensors:
        return move(get, key, {name: np.empty_like(array) for name, array in saved[key].items()})

    return Contender(FLOOR, save, load)


def _boto3(endpoint: str, bucket: str) -> list[Contender]:
    import boto3
    from boto3.s3.transfer import TransferConfig
    from botocore.config import Config

    options = Config(max_pool_connections=CONNECTIONS, s3={"payload_signing_enabled": False})
    s3 = boto3.Session().client("s3", endpoint_url=endpoint, config=options)
    tuned = TransferConfig(
        max_concurrency=CONNECTIONS, multipart_chunksize=PART, io_chunksize=1 << 20
    )
    tuned.max_in_memory_upload_chunks = tuned.max_in_memory_download_chunks = 2 * CONNECTIONS

    def save(key: str, tensors: Tensors) -> None:
        s3.upload_fileobj(io.BytesIO(safetensors.save(tensors)), bucket, key, Config=tuned)

    def load(key: str) -> Tensors:
        s3.download_fileobj(bucket, key, data := io.BytesIO(), Config=tuned)
        return safetensors.load(data.getvalue())

    def save_through_file(key: str, tensors: Tensors) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            safetensors.save_file(tensors, f"{scratch}/model")
            s3.upload_file(f"{scratch}/model", bucket, key, Config=tuned)

    def load_through_file(key: str) -> Tensors:
        with tempfile.TemporaryDirectory() as scratch:
            s3.download_file(bucket, key, f"{scratch}/model", Config=tuned)
            return safetensors.load_file(f"{scratch}/model")

    return [
        Contender("safetensors + boto3, in memory", save, load),
        Contender("safetensors + boto3, temporary file", save_through_file, load_through_file),
    ]


def _obstore(endpoint: str, bucket: str) -> list[Contender]:
    from obstore.store import S3Store

    store = S3Store(
        bucket,
        endpoint=endpoint,
        region=os.environ["AWS_DEFAULT_REGION"],
        # Given outright, or it would ask the metadata address.
        access_key_id=os.environ["AWS_ACCESS_KEY_ID"],
        secret_access_key=os.environ["AWS_SECRET_ACCESS_KEY"],
        unsigned_payload=True,
    )

    return _in_ranges(
        "obstore",
        lambda key, data: store.put(key, data, chunk_size=PART, max_concurrency=CONNECTIONS),
        lambda key: store.head(key)["size"],
        lambda key, start, end: store.get_range(key, start=start, end=end),
    )


def _runai(root: str, writer: Contender) -> Contender:
    """Its defaults already open a connection for each 8 MiB range, about as many as ours."""
    from runai_model_streamer import SafetensorsStreamer

    # One streamer serves every load, so that it keeps its connections as the others do.
    streamer = SafetensorsStreamer().__enter__()
    atexit.register(streamer.__exit__, None, None, None)

    def load(key: str) -> Any:
        streamer.stream_file(f"{root}/{key}")
        return dict(streamer.get_tensors())

    return Contender("Run:ai model streamer", writer.save, load, only_loads=True)


def _in_ranges(
    client: str,
    send: Callable[[str, memoryview], object],
    size_of: Callable[[str], int],
    fetch: Callable[[str, int, int], Any],
) -> list[Contender]:
    """A temporary file spares safetensors some copies, so both ways get their turn."""

    def each_range(key: str, use: Callable[[Any, int], Any]) -> list[Any]:
        size = size_of(key)
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            starts = range(0, size, PART)
            return list(pool.map(lambda at: use(fetch(key, at, min(at + PART, size)), at), starts))

    def save(key: str, tensors: Tensors) -> None:
        send(key, memoryview(safetensors.save(tensors)))

    def load(key: str) -> Tensors:
        return safetensors.load(b"".join(each_range(key, lambda data, at: data)))

    def save_through_file(key: str, tensors: Tensors) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            safetensors.save_file(tensors, f"{scratch}/model")
            send(key, memoryview(np.memmap(f"{scratch}/model", mode="r")))

    def load_through_file(key: str) -> Tensors:
        with tempfile.NamedTemporaryFile() as file:
            each_range(key, partial(os.pwrite, file.fileno()))
            return safetensors.load_file(file.name)

    return [
        Contender(f"safetensors + {client}, in memory", save, load),
        Contender(f"safetensors + {client}, temporary file", save_through_file, load_through_file),
    ]


def _gcsfs(endpoint: str) -> Any:
    import gcsfs

    return gcsfs.GCSFileSystem(token="anon", endpoint_url=endpoint, use_listings_cache=False)


def _torch(client: str, filesystem: Any, bucket: str) -> Contender:
    import torch

    def save(key: str, tensors: Tensors) -> None:
        with filesystem.open(f"{bucket}/{key}", "wb") as file:
            torch.save({name: torch.from_numpy(array) for name, array in tensors.items()}, file)

    def load(key: str) -> Any:
        with filesystem.open(f"{bucket}/{key}", "rb") as file:
            return torch.load(file, weights_only=True)

    return Contender(f"torch + {client}", save, load)
