"""An optimizer's state goes to the parameter that it came from, in the dtype that it had."""

import copy

import pytest
import torch
from torch import nn, optim

from tensorkeep import load

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def model_of(order, dtype=torch.float32):
    return nn.ModuleDict({name: nn.Linear(2, 2, bias=False, dtype=dtype) for name in order})


def step(model, optimizer):
    """Each layer's gradient is its own, so a moment shows where it came from."""
    optimizer.zero_grad()
    sum(ord(name[-1]) * layer.weight.sum() for name, layer in model.items()).backward()
    optimizer.step()


def moments(model, optimizer):
    states = {name[-1]: optimizer.state.get(layer.weight) for name, layer in model.items()}
    return {name: state and state["exp_avg"].tolist() for name, state in states.items()}


def trained(order, parameters=nn.Module.parameters):
    model = model_of(order)
    step(model, optimizer := optim.Adam(parameters(model)))
    return model, optimizer


def listed(order):
    return lambda model: [model[name].weight for name in order]


def grouped(*groups):
    return lambda model: [{"params": listed(g)(model), "lr": ord(g[0]) / 1000} for g in groups]


@pytest.mark.parametrize(
    ("order", "before", "after"),
    [
        ("cab", nn.Module.parameters, nn.Module.parameters),
        ("cab", nn.Module.named_parameters, nn.Module.parameters),
        ("cab", nn.Module.parameters, nn.Module.named_parameters),
        ("abc", listed("abc"), listed("bca")),
        ("cab", listed("cab"), listed("cab")),
        ("cba", listed("ac"), listed("ca")),
        ("abc", grouped("a", "bc"), grouped("bc", "a")),
    ],
)
def test_moments_follow_their_parameters(saved, order, before, after):
    original, fresh = trained("abc", before), model_of(order)
    optimizer = optim.Adam(after(fresh))
    rates = [group["lr"] for group in optimizer.param_groups]
    load(saved(original[::-1]), into=(optimizer, fresh))
    assert moments(fresh, optimizer) == moments(*original)
    assert [group["lr"] for group in optimizer.param_groups] == rates


@pytest.mark.parametrize("with_model", [False, True])
def test_an_optimizer_with_names_needs_no_model(saved, with_model):
    model, original = trained(
        "abc", nn.Module.parameters if with_model else nn.Module.named_parameters
    )
    optimizer = optim.Adam((fresh := model_of("bca")).named_parameters())
    uri = saved({"optimizer": original, "model": model if with_model else None})
    load(uri, into=optimizer, subtree="optimizer")
    assert moments(fresh, optimizer) == moments(model, original)
    assert optimizer.param_groups[0]["param_names"] == ["b.weight", "c.weight", "a.weight"]


def test_names_follow_wrappers_and_renames(saved):
    model, original = trained(["0a", "1b"])
    uri = saved({"model": nn.DataParallel(model), "optimizer": original})
    optimizer = optim.Adam((fresh := model_of(["0b", "1a"])).parameters())
    rename = {"model/module.0": "net/1", "model/module.1": "net/0"}
    load(uri, into={"net": fresh, "optimizer": optimizer}, rename=rename)
    assert moments(fresh, optimizer) == moments(model, original)


def test_models_with_equal_names_are_told_apart(saved):
    def make(order):
        models = {"a": nn.Linear(2, 2, bias=False), "b": nn.Linear(2, 2, bias=False)}
        return models, optim.Adam(listed(order)(models))

    step(*(original := make("ab")))
    assert moments(*load(saved(original), into=make("ba"))) == moments(*original)


def test_state_for_a_parameter_that_is_now_frozen_is_refused(saved):
    fresh = model_of("ab")
    with pytest.raises(ValueError, match=r"(?s)nothing was changed.*'0/a\.weight'.*not train"):
        load(saved(trained("ab", listed("a"))), into=(fresh, optim.Adam(listed("b")(fresh))))


def test_without_stored_names_the_saved_models_order_decides(tmp_path):
    original, fresh = trained("abc"), model_of("cab")
    torch.save([part.state_dict() for part in original], tmp_path / "state.pt")
    with pytest.warns(UserWarning, match="another order"):
        loaded = load(tmp_path / "state.pt", into=[fresh, optim.Adam(fresh.parameters())])
    assert moments(*loaded) == moments(*original)


def test_a_plain_load_gives_what_pytorch_takes(saved):
    model, original = trained("ab")
    state = load(saved([model, original]))[1]
    assert state["param_groups"] == original.state_dict()["param_groups"]
    (optimizer := optim.Adam(model.parameters())).load_state_dict(state)
    assert moments(model, optimizer) == moments(model, original)


class Master(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-5})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            fresh = {"master": parameter.float(), "kind": "float32", "seen": [torch.tensor([257])]}
            state = self.state[parameter] = self.state[parameter] or fresh
            parameter.copy_(state["master"].sub_(parameter.grad.float(), alpha=1e-5))


@pytest.mark.parametrize("with_model", [False, True])
@pytest.mark.parametrize("kind", [Master, optim.NAdam, optim.ASGD])
def test_state_keeps_its_dtype(saved, kind, with_model):
    model, fresh = model_of("a", torch.bfloat16), model_of("a", torch.bfloat16)
    step(model, original := kind(model.parameters()))
    optimizer = kind(fresh.parameters())
    load(saved([original, model][: 1 + with_model]), into=[optimizer, fresh][: 1 + with_model])
    state, expected = (o.state_dict()["state"][0] for o in (optimizer, original))
    assert state.pop("kind", None) == expected.pop("kind", None)
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


def test_moments_follow_a_model_into_another_precision(saved):
    original, fresh = trained("a"), model_of("a", torch.bfloat16)
    expected = optim.Adam(copy.deepcopy(fresh).parameters())
    expected.load_state_dict(original[1].state_dict())
    _, optimizer = load(saved(original), into=(fresh, optim.Adam(fresh.parameters())))
    torch.testing.assert_close(optimizer.state_dict()["state"], expected.state_dict()["state"])


def test_settings_that_a_later_pytorch_added_get_its_defaults(saved):
    model, original = trained("a")
    state = original.state_dict()
    for setting in ("maximize", "fused", "capturable", "decoupled_weight_decay"):
        del state["param_groups"][0][setting]
    ours, theirs = (optim.AdamW(model.parameters(), maximize=True) for _ in range(2))
    theirs.load_state_dict(state)
    load(saved(state), into=ours)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]


def test_a_load_hook_may_adapt_the_groups(saved):
    def drop_last(optimizer, state):
        del state["param_groups"][1], state["state"][1]

    original, fresh = trained("ab", grouped("a", "b")), model_of("a")
    (optimizer := optim.Adam(fresh.parameters())).register_load_state_dict_pre_hook(drop_last)
    load(saved(original[1]), into=optimizer)
    assert moments(fresh, optimizer)["a"] == moments(*original)["a"]


@pytest.mark.parametrize("order", [("scheduler", "optimizer"), ("optimizer", "scheduler")])
def test_a_schedulers_rates_follow_groups_that_have_moved(saved, order):
    def build(*groups):
        optimizer = optim.Adam(grouped(*groups)(model := model_of("ab")))
        scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)
        parts = {"optimizer": optimizer, "scheduler": scheduler}
        return {"model": model} | {name: parts[name] for name in order}

    state = build("a", "b")
    resumed = load(saved(state), into=build("b", "a"))
    for one in (state, resumed):
        step(one["model"], one["optimizer"])
        one["scheduler"].step()
    assert resumed["scheduler"].get_last_lr() == state["scheduler"].get_last_lr()[::-1]


def test_rename_applies_to_an_optimizers_own_names(saved):
    model, optimizer = trained("ab", nn.Module.named_parameters)
    uri = saved({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    new = model_of("ab")
    target = {"model": new, "optimizer": optim.Adam(new.named_parameters())}
    load(uri, into=target, rename={"model/a.": "model/b.", "model/b.": "model/a."})
    before = moments(model, optimizer)
    assert moments(new, target["optimizer"]) == {"a": before["b"], "b": before["a"]}


def test_moments_follow_the_stored_model_if_their_names_lead_to_an_excluded_one(saved):
    model, optimizer = trained("ab")
    uri = saved({"whole": nn.Sequential(model), "model": model, "optimizer": optimizer})
    target = {"model": (new := model_of("ba")), "optimizer": optim.Adam(new.parameters())}
    with pytest.warns(UserWarning, match="another order"):
        load(uri, into=target, exclude="whole")
    assert moments(new, target["optimizer"]) == moments(model, optimizer)
