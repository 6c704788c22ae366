"""A real Trainer."""

import os
from pathlib import Path

import pytest

import tensorkeep
from tensorkeep import filesystem as fs
from tensorkeep import integrations

pytestmark = [pytest.mark.interop, pytest.mark.filterwarnings("ignore:::lightning")]


def fit(folder, epochs, resume=None, *, is_ours=True, config=None):
    import lightning
    import torch
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self, rate):
            super().__init__()
            self.save_hyperparameters(config or "rate")
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            loss = self.layer(batch).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]

    torch.manual_seed(bool(resume))
    model = Model(0.1)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        plugins=[integrations.CheckpointIO()] if is_ours else None,
        callbacks=[ModelCheckpoint(folder, save_last=True), EarlyStopping("loss", patience=9)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(
        model, torch.utils.data.DataLoader(torch.arange(24.0).view(6, 4), 2), ckpt_path=resume
    )
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def test_a_trainer_resumes_bit_identical(tmp_path):
    straight = fit(tmp_path / "straight", 4)
    fit(tmp_path / "resumed", 2)
    assert fit(tmp_path / "resumed", 4, resume="last") == straight
    assert sorted(os.listdir(tmp_path / "resumed")) == ["epoch=3-step=12.ckpt", "last.ckpt"]
    stored = tensorkeep.load(tmp_path / "resumed/last.ckpt", framework="numpy")
    assert stored["state_dict"]["layer.bias"].tolist() == straight["layer.bias"]


def test_a_trainer_takes_over_the_files_that_lightning_wrote(tmp_path):
    straight = fit(tmp_path / "straight", 4)
    fit(tmp_path / "resumed", 2, is_ours=False)
    fit(tmp_path / "resumed", 3, resume="last")
    assert fit(tmp_path / "resumed", 4, resume="last") == straight
    assert sorted(os.listdir(tmp_path / "resumed")) == ["epoch=3-step=12.ckpt", "last.ckpt"]


def test_hyperparameters_from_omegaconf(tmp_path):
    from omegaconf import OmegaConf

    config = OmegaConf.create({"rate": 0.1, "sizes": [1, 2], "again": "${rate}"})
    fit(tmp_path / "resumed", 2, config=config)
    resumed = fit(tmp_path / "resumed", 4, resume="last", config=config)
    assert resumed == fit(tmp_path / "straight", 4)
    stored = tensorkeep.load(tmp_path / "resumed/last.ckpt")["hyper_parameters"]
    assert stored == {"rate": 0.1, "sizes": [1, 2], "again": "${rate}"}


def test_modules_versions_reach_lightning(tmp_path):
    import torch

    plugin, state = integrations.CheckpointIO(), torch.nn.BatchNorm1d(2).state_dict()
    plugin.save_checkpoint({"state_dict": state}, tmp_path / "last.ckpt")
    loaded = plugin.load_checkpoint(tmp_path / "last.ckpt")["state_dict"]
    assert loaded._metadata == state._metadata


def test_removing_spares_other_files(root):
    plugin = integrations.CheckpointIO()
    plugin.save_checkpoint({"path": Path("x")}, root)
    fs.write_bytes(f"{root}/notes.txt", b"mine")
    for _ in range(2):
        plugin.remove_checkpoint(root)
    assert fs.listdir(root) == ["notes.txt"]


def test_an_old_checkpoint_that_is_damaged_does_not_end_training(memory_root):
    plugin = integrations.CheckpointIO()
    plugin.save_checkpoint({"epoch": 1}, memory_root)
    fs.write_bytes(f"{memory_root}/tensorkeep.manifest", b"damaged")
    with pytest.warns(UserWarning, match=rf"{memory_root}.*\bleft\b"):
        plugin.remove_checkpoint(memory_root)


@pytest.mark.parametrize("leads_to", ["best.ckpt", "gone.ckpt"])
def test_removing_a_link_leaves_what_it_leads_to(tmp_path, leads_to):
    plugin = integrations.CheckpointIO()
    plugin.save_checkpoint({"epoch": 1}, tmp_path / "best.ckpt")
    (tmp_path / "last.ckpt").symlink_to(leads_to)
    plugin.remove_checkpoint(tmp_path / "last.ckpt")
    assert os.listdir(tmp_path) == ["best.ckpt"]
    assert plugin.load_checkpoint(tmp_path / "best.ckpt") == {"epoch": 1}
