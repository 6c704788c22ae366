"""Objects that hold a model or an optimizer, and hand it its state, resume as with `torch.load`."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from tensorkeep import load

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Doubled(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Trainer:
    def __init__(self, layer=nn.Linear):
        self.model = layer(2, 2)
        self.optimizer = optim.Adam(self.model.parameters())

    def step(self):
        self.optimizer.zero_grad()
        self.model(torch.ones(2)).square().sum().backward()
        self.optimizer.step()
        return self

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def assert_same_next_step(actual, expected):
    states = [trainer.step().state_dict() for trainer in (actual, expected)]
    tensors = [(state["model"], state["optimizer"]["state"]) for state in states]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


def test_an_owner_gets_tensors_from_a_torch_save_file(tmp_path):
    trainer = Trainer().step()
    torch.save(trainer.state_dict(), tmp_path / "state.pt")
    assert_same_next_step(load(tmp_path / "state.pt", into=Trainer()), trainer)


def test_an_owned_model_migrates_from_its_stored_version(saved):
    old, expected = Trainer(), Trainer(Doubled)
    expected.load_state_dict(old.state_dict())
    assert_same_next_step(load(saved(old), into=Trainer(Doubled)), expected)


def test_a_state_dict_as_the_target_takes_the_stored_versions(saved):
    old, new = nn.Linear(2, 2), Doubled(2, 2)
    new.load_state_dict(load(saved(old), into=new.state_dict()))
    assert torch.equal(new.weight, old.weight * 2)


def test_an_owned_optimizer_gains_and_loses_moments(saved):
    earlier = Trainer()
    earlier.model.bias.requires_grad_(False)
    later = copy.deepcopy(earlier.step())
    later.model.bias.requires_grad_(True)
    for source, target in ((earlier, later.step()), (later, earlier)):
        resumed = load(saved(source), into=copy.deepcopy(target))
        states = [trainer.optimizer.state_dict()["state"] for trainer in (resumed, source)]
        torch.testing.assert_close(*states, rtol=0, atol=0)


def test_an_optimizer_may_come_before_its_meta_model_with_hooks(saved):
    trainer = Trainer(Doubled).step()
    with torch.device("meta"):
        resumed = Trainer(Doubled)
    resumed.model.register_load_state_dict_pre_hook(lambda *_: None)
    uri = saved({"model": trainer.model, "optimizer": trainer.optimizer})
    load(uri, into={"optimizer": resumed.optimizer, "model": resumed.model})
    assert_same_next_step(resumed, trainer)


def test_a_scheduler_loads_what_another_release_of_pytorch_saved(saved):
    def chained():
        optimizer = Trainer().step().optimizer
        scheduler = lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(optimizer, 1)])
        optimizer.step()
        return scheduler

    (scheduler := chained()).step()
    older = copy.deepcopy(scheduler.state_dict())
    older["_schedulers"][0]["verbose"] = False
    del older["_schedulers"][0]["_is_initial"]
    assert load(saved(older), into=chained()).state_dict() == scheduler.state_dict()


def test_another_kind_of_scheduler_is_refused(saved):
    uri = saved(lr_scheduler.StepLR(Trainer().optimizer, 1))
    with pytest.raises(ValueError, match="T_max"):
        load(uri, into=lr_scheduler.CosineAnnealingLR(Trainer().optimizer, 5))
