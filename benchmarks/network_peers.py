"""The other ways to keep tensors in a bucket, each set up as well as we know how."""

import io
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from safetensors import numpy as safetensors

Tensors = dict[str, np.ndarray]
CONNECTIONS, PART = 32, 8 << 20


@dataclass(frozen=True)
class Contender:
    """Saves and loads at a key of the bucket."""

    name: str
    save: Callable[[str, Tensors], object]
    load: Callable[[str], Any]


def tuned_on_s3(endpoint: str, bucket: str) -> list[Contender]:
    return [*_boto3(endpoint, bucket), _obstore(endpoint, bucket)]


def tuned_on_gcs(endpoint: str, bucket: str) -> list[Contender]:
    """Only gcsfs: obstore reaches GCS through the XML API, which the fake does not serve."""
    gcs = _gcsfs(endpoint)

    def save(key: str, tensors: Tensors) -> None:
        data = memoryview(safetensors.save(tensors))
        step = -(-len(data) // CONNECTIONS)  # One compose takes 32 sources.
        parts = {f"{bucket}/{key}.{at}": data[at : at + step] for at in range(0, len(data), step)}
        gcs.pipe(parts, batch_size=CONNECTIONS)
        gcs.merge(f"{bucket}/{key}", list(parts))
        gcs.rm(list(parts))

    def load(key: str) -> Tensors:
        path = f"{bucket}/{key}"
        starts, ends = _ranges(gcs.size(path))
        parts = gcs.cat_ranges([path] * len(starts), starts, ends, batch_size=CONNECTIONS)
        return safetensors.load(b"".join(parts))

    return [Contender("safetensors + gcsfs, concurrent", save, load)]


def torch_on_s3(endpoint: str, bucket: str) -> Contender:
    import s3fs

    return _torch("s3fs", s3fs.S3FileSystem(endpoint_url=endpoint), bucket)


def torch_on_gcs(endpoint: str, bucket: str) -> Contender:
    return _torch("gcsfs", _gcsfs(endpoint), bucket)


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


def _obstore(endpoint: str, bucket: str) -> Contender:
    from obstore.store import S3Store

    store = S3Store(
        bucket,
        endpoint=endpoint,
        region=os.environ["AWS_DEFAULT_REGION"],
        # Given outright, or it would ask the metadata address.
        access_key_id=os.environ["AWS_ACCESS_KEY_ID"],
        secret_access_key=os.environ["AWS_SECRET_ACCESS_KEY"],
        unsigned_payload=True,
        client_options={"allow_http": True},
    )

    def save(key: str, tensors: Tensors) -> None:
        store.put(key, safetensors.save(tensors), chunk_size=PART, max_concurrency=CONNECTIONS)

    def load(key: str) -> Tensors:
        def fetch(start: int, end: int) -> Any:
            return store.get_range(key, start=start, end=end)

        with ThreadPoolExecutor(CONNECTIONS) as pool:
            return safetensors.load(b"".join(pool.map(fetch, *_ranges(store.head(key)["size"]))))

    return Contender("safetensors + obstore", save, load)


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


def _ranges(size: int) -> tuple[list[int], list[int]]:
    starts = list(range(0, size, PART))
    return starts, [*starts[1:], size]
