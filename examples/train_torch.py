"""Train with PyTorch and AdamW. Kill it at any moment, run it again, and it carries on exactly.

python examples/train_torch.py gs://bucket/run
"""

import sys

import torch
from torch import nn

import tensorkeep

STEPS, SAVE_EVERY = 60, 20


def train(root: str) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "random": torch.default_generator,  # It draws the batches and the dropout masks.
    }

    with tensorkeep.CheckpointManager(root, keep_last=2) as manager:
        restored = manager.restore(into=state)
        done = restored.step if restored else 0
        print(f"Starting after step {done}", flush=True)

        for step in range(done + 1, STEPS + 1):
            inputs = torch.randn(16, 8)
            loss = (model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            if step % SAVE_EVERY == 0:
                manager.save_async(step, state, metrics={"loss": loss})
                print(f"Step {step}: loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    train(sys.argv[1])
