"""Run by torchrun: FSDP2 training that is killed after its third step, and resumes when rerun."""

import os
import signal
import sys

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import tensorkeep


def train(root, *, die_after=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 1))
    for module in (model[0], model[2], model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    batches = torch.Generator().manual_seed(distributed.get_rank())
    state = {"model": model, "optimizer": optimizer, "batches": tensorkeep.PerRank(batches)}
    with tensorkeep.CheckpointManager(root, keep_last=2, incremental=True) as manager:
        first = 1
        if restored := manager.restore(into=state):
            first = restored.step + 1
            print(f"resumed at {first}", flush=True)
            for parameter in model.parameters():
                moment = optimizer.state[parameter]["exp_avg"]
                assert isinstance(moment, DTensor) and moment.placements == parameter.placements
        for step in range(first, 7):
            model(torch.randn(4, 6, generator=batches)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            manager.save_async(step, state)
            if step == die_after:
                manager.wait()
                os.kill(os.getpid(), signal.SIGKILL)


distributed.init_process_group("gloo")
launch, straight, interrupted = sys.argv[1:]
if launch == "first":
    train(straight)
train(interrupted, die_after=3)
distributed.destroy_process_group()
