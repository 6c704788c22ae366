"""torchao's tensor subclasses inside DTensors, on real gloo ranks."""

import pytest
import torch
from torch import distributed, nn

import tensorkeep
from benchmarks.launch import on_torch

pytestmark = pytest.mark.interop


def build(seed, *, is_float8=True):
    from torch.distributed.fsdp import fully_shard
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.optim import AdamW8bit

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(96, 192), nn.Linear(192, 96))
    if is_float8:
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        convert_to_float8_training(model, config=config)
    fully_shard(model, mesh=distributed.init_device_mesh("cpu", (distributed.get_world_size(),)))
    return {"model": model, "optimizer": AdamW8bit(model.parameters())}


def train(state):
    """Two steps. Returns this rank's losses."""
    torch.manual_seed(distributed.get_rank())
    losses = []
    for _ in range(2):
        state["optimizer"].zero_grad()
        (loss := state["model"](torch.randn(16, 96)).square().mean()).backward()
        with torch.compiler.set_stance("force_eager"):
            state["optimizer"].step()
        losses.append(loss.item())
    return losses


def resume_on_two(root):
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    train(straight := build(0))
    tensorkeep.save(f"{root}/float8", straight)
    resumed = tensorkeep.load(f"{root}/float8", into=build(1))
    # The weights now have one more part than a fresh model's.
    precompute_float8_dynamic_scale_for_fsdp(straight["model"])
    tensorkeep.save(f"{root}/scaled", straight)
    scaled = tensorkeep.load(f"{root}/scaled", into=build(2))
    first = train(resumed)
    assert train(scaled) == first
    assert train(tensorkeep.load(f"{root}/float8", into=resumed)) == first
    # The straight run must not keep scales that its next step outdates.
    for parameter in straight["model"].parameters():
        parameter._local_tensor._precomputed_scale = None
    assert train(straight) == first
    tensorkeep.save(f"{root}/dense", build(0, is_float8=False)["model"])


def reshard_on_three(root):
    state = build(1)
    with pytest.raises(ValueError, match=r"(?s)nothing was changed.*same sharding"):
        tensorkeep.load(f"{root}/float8", into=state)
    rows = slice(64 * distributed.get_rank(), 64 * (distributed.get_rank() + 1))
    for name, subtree in (("float8", "model"), ("dense", None)):
        tensorkeep.load(f"{root}/{name}", into=state["model"], subtree=subtree)
        whole = tensorkeep.load(f"{root}/{name}", subtree=subtree)["0.weight"]
        whole = getattr(whole, "_tensor", whole)
        assert torch.equal(state["model"][0].weight._local_tensor._tensor, whole[rows])


def through_dcp(root):
    from torch.distributed import checkpoint as dcp
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    from tensorkeep.integrations import StorageReader, StorageWriter

    train(state := build(0))
    saved, by_dcp, by_us = state["model"], build(1)["model"], build(2)["model"]
    precompute_float8_dynamic_scale_for_fsdp(saved)
    dcp.save({"model": saved}, storage_writer=StorageWriter(f"{root}/float8"))
    dcp.load({"model": by_dcp}, storage_reader=StorageReader(f"{root}/float8"))
    tensorkeep.load(f"{root}/float8", into={"model": by_us})
    for model in (by_dcp, by_us):
        assert torch.equal(*(m[0].weight._local_tensor._tensor for m in (model, saved)))
    with pytest.raises(dcp.CheckpointException, match="OptimState8bit"):
        dcp.save(state, storage_writer=StorageWriter(f"{root}/8-bit"))


def test_dcp_saves_float8_weights_and_refuses_shards_that_it_cannot_describe(local_root):
    assert on_torch(2, through_dcp, local_root) == [0] * 2


def test_float8_weights_and_8_bit_moments_resume_and_the_weights_reshard(local_root):
    assert on_torch(2, resume_on_two, local_root) == [0] * 2
    assert on_torch(3, reshard_on_three, local_root) == [0] * 3
