"""Objects that hold a model or an optimizer, and hand it its state, resume as with `torch.load`."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from benchmarks.launch import on_torch
from tensorkeep import load, save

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


def two_layers(order, seed):
    torch.manual_seed(seed)
    return nn.ModuleDict({name: nn.Linear(2, 2) for name in order})


def stepped(model, optimizer):
    optimizer.zero_grad()
    model["b"](model["a"](torch.ones(2))).square().sum().backward()
    optimizer.step()
    return dict(model.named_parameters())


class Wrapper:
    """Like Lookahead, it is not an `Optimizer`, and `form` is how its state holds that of one."""

    def __init__(self, optimizer, form):
        self.optimizer, (self.wrap, self.unwrap) = optimizer, form

    def state_dict(self):
        return self.wrap(self.optimizer.state_dict())

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(self.unwrap(state))


FORMS = {
    "same": (lambda state: state, lambda state: state),
    "copied": (copy.deepcopy, lambda state: state),
    "extended": (lambda state: {**state, "steps": 1}, lambda state: state),
    "nested": (lambda state: {"inner": [state], "steps": 1}, lambda state: state["inner"][0]),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_wrapped_optimizer_follows_reordered_layers(saved, form, has_stepped):
    old, new = two_layers("ab", 0), two_layers("ba", 1)
    first, second = (Wrapper(optim.Adam(m.parameters()), FORMS[form]) for m in (old, new))
    stepped(old, first.optimizer)
    if has_stepped:
        stepped(new, second.optimizer)
    load(saved({"model": old, "optimizer": first}), into={"model": new, "optimizer": second})
    weights = stepped(new, second.optimizer), stepped(old, first.optimizer)
    torch.testing.assert_close(*weights, rtol=0, atol=0)


class Rivals:
    """Owns two models, and an optimizer for each, whose fresh states are equal."""

    def __init__(self, order, seed):
        self.models = [two_layers(order, seed), two_layers("ab", seed + 2)]
        self.optimizers = [optim.Adam(model.parameters()) for model in self.models]

    def step(self):
        return list(map(stepped, self.models, self.optimizers))

    def state_dict(self):
        return {"parts": [part.state_dict() for part in self.models + self.optimizers]}

    def load_state_dict(self, state):
        for part, own in zip(self.models + self.optimizers, state["parts"], strict=True):
            part.load_state_dict(own)


def test_each_owned_optimizer_follows_its_own_model(saved):
    (old := Rivals("ab", 0)).step()
    new = load(saved(old), into=Rivals("ba", 1))
    torch.testing.assert_close(new.step(), old.step(), rtol=0, atol=0)


def test_an_owners_own_list_for_each_parameter_is_reported_if_they_move(saved):
    def state(order):
        model = two_layers(order, 0)
        slow = [parameter.detach().clone() for parameter in model.parameters()]
        form = (lambda inner: {"fast": inner, "slow": slow}, lambda outer: outer["fast"])
        return {"model": model, "optimizer": Wrapper(optim.Adam(model.parameters()), form)}

    uri = saved(state("ab"))
    load(uri, into=state("ab"))
    with pytest.warns(UserWarning, match="'slow'"):
        load(uri, into=state("ba"))


def test_an_owned_optimizer_for_other_layers_is_refused(saved):
    def state(layer):
        model = two_layers("ab", 0)
        wrapper = Wrapper(optim.Adam(model[layer].parameters()), FORMS["same"])
        return {"model": model, "optimizer": wrapper}

    with pytest.raises(ValueError, match=r"a\.weight"):
        load(saved(state("a")), into=state("b"))


def test_an_owner_may_convert_state_that_its_optimizer_could_not_take(saved):
    model, given = two_layers("ab", 0), []
    old = Wrapper(
        optim.Adam([{"params": model[name].parameters()} for name in "ab"]), FORMS["same"]
    )
    new = Wrapper(optim.Adam(model.parameters()), FORMS["same"])
    new.load_state_dict = given.append
    load(saved({"model": model, "optimizer": old}), into={"model": model, "optimizer": new})
    assert [group["params"] for group in given[0]["param_groups"]] == [[0, 1], [2, 3]]


def resume_sharded(root):
    from torch.distributed.fsdp import fully_shard

    def sharded():
        trainer = Trainer()
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        trainer.optimizer = optim.Adam(fully_shard(trainer.model, mesh=mesh).parameters())
        return trainer

    save(root, straight := sharded().step())
    resumed = load(root, into=sharded())
    weights = [trainer.step().model.weight.full_tensor() for trainer in (resumed, straight)]
    assert torch.equal(*weights)


@pytest.mark.interop
def test_a_fresh_owned_optimizer_gets_sharded_moments(tmp_path):
    assert on_torch(2, resume_sharded, str(tmp_path)) == [0, 0]
