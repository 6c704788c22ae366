"""A stored sample of what format 1 has gained through codecs and optional keys."""

import io
from pathlib import Path

import pytest
import torch

import tensorkeep

SAMPLES = Path(__file__).parent / "samples" / "v1_extensions"
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def model_of(order):
    return torch.nn.ModuleDict({name: torch.nn.BatchNorm1d(2) for name in order})


def state():
    """What the samples were written from."""
    model = model_of("ab")
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
    (model["a"].weight.sum() + 2 * model["b"].weight.sum()).backward()
    optimizer.step()
    return {
        "model": model,
        "optimizer": optimizer,
        "sparse": torch.eye(2).to_sparse(),
        "packed": torch.arange(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "numbers": [1] * 70_000,
        "buffer": io.BytesIO(b"bytes"),
    }


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_it_loads(name):
    loaded = tensorkeep.load(SAMPLES / name)
    assert loaded["model"]._metadata["a"] == {"version": 2}
    assert loaded["sparse"].to_dense().tolist() == [[1, 0], [0, 1]]
    assert loaded["packed"].view(torch.uint8).tolist() == [0, 1, 2, 3]
    assert (loaded["numbers"], loaded["buffer"].getvalue()) == ([1] * 70_000, b"bytes")
    model = model_of("ba")
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
    into = {"model": model, "optimizer": optimizer}
    tensorkeep.load(SAMPLES / name, into=into, select=list(into))
    assert optimizer.state[model["b"].weight]["momentum_buffer"].tolist() == [2, 2]
