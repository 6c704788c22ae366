"""Sparse tensors, quantized tensors, and subclasses that flatten themselves."""

import dataclasses
import enum

import numpy as np
import pytest
import torch
from torch import nn
from torch.serialization import safe_globals

from tensorkeep import filesystem as fs
from tensorkeep import load, save_async
from tests.support.internals import split

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|beta state|invariant)")

DENSE = torch.tensor([[0.0, 1, 0, 2], [0, 0, 0, 0], [3, 0, 0, 0], [0, 4, 0, 0]])
SPARSE = {
    "coo": lambda dense: dense.to_sparse(),
    "hybrid": lambda dense: dense.to_sparse(1),
    "csr": lambda dense: dense.to_sparse_csr(),
    "csc": lambda dense: dense.to_sparse_csc(),
    "bsr": lambda dense: dense.to_sparse_bsr((2, 2)),
    "bsc": lambda dense: dense.to_sparse_bsc((2, 2)),
}


@pytest.mark.parametrize("form", SPARSE)
def test_a_sparse_tensor_returns_and_loads_in_place(saved, form):
    sparse, target = SPARSE[form](DENSE), SPARSE[form](torch.eye(4))
    uri = saved({"a.weight": sparse, "b": 1})
    torch.testing.assert_close(load(uri, select="*.weight"), {"a.weight": sparse})
    assert load(uri, into={"a.weight": target, "b": 0})["a.weight"] is target
    torch.testing.assert_close(target, sparse)


def test_duplicate_indices_are_not_added_up(saved):
    loaded = load(saved(torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,))))
    assert (loaded.is_coalesced(), loaded._values().tolist()) == (False, [2, 3])


def test_indices_out_of_bounds_never_reach_a_kernel(saved):
    uri = saved(torch.sparse_coo_tensor([[7]], [1.0], (3,), check_invariants=False))
    with pytest.raises(ValueError, match="index 7"):
        load(uri)


def test_a_sparse_parameter_and_its_sparse_momentum_resume(saved):
    def make():
        model = nn.Embedding(5, 2, sparse=True)
        model.graph = nn.Parameter(torch.rand(5, 5).round().to_sparse(), requires_grad=False)
        return model, torch.optim.SGD([model.weight], 0.1, momentum=0.9)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.tensor([1, 3, 1])).square().sum().backward()
        optimizer.step()

    step(*(straight := make()))
    resumed = load(saved(straight), into=make())
    step(*straight)
    step(*resumed)
    torch.testing.assert_close(resumed[0].state_dict(), straight[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("stored", "target"),
    [
        (DENSE.to_sparse(), DENSE),
        (DENSE, DENSE.to_sparse()),
        (DENSE.to_sparse(), DENSE[:2].to_sparse()),
    ],
)
def test_a_target_of_another_form_is_refused(saved, stored, target):
    with pytest.raises(ValueError, match="nothing was changed"):
        load(saved(stored), into=target.clone())


@pytest.mark.parametrize(
    "quantize",
    [
        lambda dense: torch.quantize_per_tensor(dense, 0.3, 2, torch.quint8),
        lambda dense: torch.quantize_per_channel(
            dense, torch.rand(4) + 0.1, torch.arange(4), 1, torch.qint8
        ),
    ],
)
def test_a_quantized_tensor(saved, quantize):
    uri = saved(original := quantize(DENSE))
    assert torch.equal(load(uri), original)
    assert torch.equal(load(uri, into=quantize(torch.eye(4))), original)


class Rounding(enum.Enum):
    DOWN, UP = "down", "up"


@dataclasses.dataclass(frozen=True)
class Recipe:
    step: float
    rounding: Rounding = Rounding.UP
    dtype: torch.dtype = torch.int8


class Stepped(torch.Tensor):
    """Integer codes, and the step between them in the context."""

    def __new__(cls, codes, recipe):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, device=codes.device)

    def __init__(self, codes, recipe):
        self.codes, self.recipe = codes, recipe

    def __tensor_flatten__(self):
        return ["codes"], {"recipe": self.recipe}

    @staticmethod
    def __tensor_unflatten__(parts, context, size, stride):
        return Stepped(parts["codes"], context["recipe"])

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, options=None):
        own = arguments[0]
        if function is torch.ops.aten.detach.default:
            return Stepped(own.codes, own.recipe)
        assert function is torch.ops.aten.copy_.default
        if isinstance(other := arguments[1], Stepped):
            own.codes.copy_(other.codes)
            own.recipe = other.recipe
        else:
            own.codes.copy_(other / own.recipe.step)
        return own


def stepped(*codes, step=0.5):
    return Stepped(torch.tensor(codes, dtype=torch.int8), Recipe(step))


def layer(weight):
    module = nn.Module()
    module.weight = nn.Parameter(weight, requires_grad=False)
    return module


@pytest.mark.parametrize(
    ("stored", "step"),
    [(stepped(2, 4), 0.5), (stepped(2, 4, step=0.25), 0.25), (torch.tensor([1.0, 2.0]), 0.5)],
    ids=["alike", "other context", "dense"],
)
def test_a_subclass_loads_in_place(saved, stored, step):
    model = layer(stepped(0, 0))
    weight, address = model.weight, model.weight.codes.data_ptr()
    load(saved(layer(stored)), into=model)
    assert (model.weight is weight, weight.codes.data_ptr()) == (True, address)
    assert (weight.codes.tolist(), weight.recipe) == ([2, 4], Recipe(step))


def test_a_subclass_is_rebuilt_only_from_classes_that_the_program_allows(saved):
    uri = saved(stepped(2, 4))
    assert __name__.encode() not in fs.read_bytes(f"{uri}/tensorkeep.manifest")
    with safe_globals([Stepped, Recipe]):
        assert load(uri)["codes"].tolist() == [2, 4]
        with pytest.raises(ValueError, match=r"(?s)nothing was changed.*Rounding.*safe_globals"):
            load(uri, into=torch.zeros(2))
    with safe_globals([Stepped, Recipe, Rounding]):
        loaded = load(uri)
        assert (type(loaded), loaded.codes.tolist(), loaded.recipe) == (
            Stepped,
            [2, 4],
            Recipe(0.5),
        )
        assert type(load(uri, framework="numpy")["codes"]) is np.ndarray


def test_a_meta_parameter_becomes_the_stored_subclass(saved):
    uri, model = saved(layer(stepped(2, 4))), layer(torch.empty(2, device="meta"))
    weight = model.weight
    with safe_globals([Stepped, Recipe, Rounding]):
        load(uri, into=model)
    assert model.weight is weight
    assert (type(weight), weight.codes.tolist()) == (Stepped, [2, 4])


def test_a_snapshot_holds_the_parts(memory_root):
    original = stepped(2, 4)
    saving = save_async(memory_root, original)
    original.codes.zero_()
    saving.result()
    assert load(memory_root, into=original).codes.tolist() == [2, 4]


def test_dtype_does_not_round_the_scale_of_a_quantized_tensor(saved):
    quantized = torch.quantize_per_tensor(DENSE, 0.123, 0, torch.qint8)
    loaded = load(saved({"quantized": quantized, "dense": DENSE}), dtype="bfloat16")
    assert torch.equal(loaded["quantized"].dequantize(), quantized.dequantize())
    assert loaded["dense"].dtype is torch.bfloat16


@pytest.mark.parametrize("indices", [None, torch.tensor([[7], [9]]), torch.zeros(2)])
def test_parts_that_make_no_tensor_are_a_value_error_and_spare_the_target(saved, indices):
    parts = split(DENSE.to_sparse())
    parts.payload["indices"] = indices
    target = torch.eye(4).to_sparse()
    with pytest.raises(ValueError, match="parts"):
        load(saved({"sparse": parts}), into={"sparse": target})
    assert torch.equal(target.to_dense(), torch.eye(4))
