"""Saves a published model to a folder and to gs:// on the bundled fake server, and back."""

import sys
import tempfile
import time

import numpy as np

import tensorkeep
from tensorkeep import filesystem as fs
from tensorkeep.testing import FakeGCS
from tensorkeep.testing.offline import stay_offline

MODEL = "timm/resnet18.a1_in1k"


def fetch_weights() -> dict[str, np.ndarray]:
    try:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(MODEL, "model.safetensors")
    except Exception as error:
        print(f"The hub is out of reach ({type(error).__name__}), so these weights are generated.")
        rng = np.random.default_rng(0)
        return {f"layer{n}.weight": rng.random((256, 256, 3, 3), np.float32) for n in range(20)}
    print(f"Fetched {MODEL}.")
    weights: dict[str, np.ndarray] = tensorkeep.load(path)
    return weights


def round_trip(uri: str, weights: dict[str, np.ndarray]) -> None:
    tensorkeep.save(uri, {"warm-up": np.ones(1)})  # So that the clock does not time imports.
    start = time.perf_counter()
    tensorkeep.save(uri, weights, metadata={"model": MODEL})
    saved = time.perf_counter()
    loaded = tensorkeep.load(uri)
    done = time.perf_counter()

    if list(loaded) != list(weights) or not all(
        map(np.array_equal, loaded.values(), weights.values())
    ):
        sys.exit(f"What came back from {uri} differs")
    files = fs.listdir(uri)
    megabytes = sum(fs.stat(fs.join(uri, name)).size for name in files) / 1e6
    print(f"\n{uri}\n  {len(weights)} tensors, {megabytes:.1f} MB in {len(files)} files")
    for what, seconds in (("saved, durable", saved - start), ("loaded, verified", done - saved)):
        print(f"  {what:17}{seconds * 1e3:7.0f} ms{megabytes / seconds:8.0f} MB/s")


def main() -> None:
    stay_offline()
    weights = fetch_weights()
    with tempfile.TemporaryDirectory() as folder:
        round_trip(fs.join(folder, "resnet18"), weights)
    with FakeGCS() as server:
        tensorkeep.configure("gs", endpoint=server.url, token="anon")
        round_trip("gs://demo/resnet18", weights)


if __name__ == "__main__":
    main()
