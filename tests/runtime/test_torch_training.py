"""`into=` for modules, optimizers, schedulers and scalers."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn, optim
from torch.nn.utils import prune
from torch.optim import lr_scheduler

from tensorkeep import load


class Model(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.embed, self.norm = nn.Embedding(6, width), nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 6)
        self.head.weight = self.embed.weight

    def forward(self):
        return self.head(self.norm(self.embed(torch.arange(6)))).float().square().mean()


def train(model, optimizer, scheduler=None, steps=3):
    def evaluate():
        optimizer.zero_grad()
        (loss := model()).backward()
        return loss

    for _ in range(steps):
        loss = optimizer.step(evaluate)
        if scheduler:
            is_guided = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
            scheduler.step(*[loss.item()] * is_guided)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def assert_resumes(saved, make, make_fresh=None):
    straight, resumed = make(), (make_fresh or make)()
    train(*straight)
    load(saved(straight), into=resumed)
    train(*straight)
    train(*resumed)
    assert_equal(resumed[0], straight[0])
    return resumed


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.AdamW, {}),
        (optim.Adam, {"fused": True, "amsgrad": True}),
        (optim.Adam, {"lr": torch.tensor(0.1)}),
        (optim.SGD, {"momentum": 0.9}),
        (optim.LBFGS, {"max_iter": 2}),
        *((kind, {}) for kind in (optim.SGD, optim.Adafactor, optim.Adagrad, optim.ASGD)),
        *((kind, {}) for kind in (optim.NAdam, optim.RMSprop, optim.Rprop)),
    ],
)
def test_a_fresh_optimizer_resumes_exactly(saved, kind, options):
    assert_resumes(saved, lambda: (model := Model(), kind(model.parameters(), **options)))


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.MultiStepLR(o, [2, 4]),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.5**step),
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9),
        lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
        lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2),
        lambda o: lr_scheduler.ReduceLROnPlateau(o, "max", patience=1),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.5)], [4]
        ),
    ],
)
def test_a_scheduler_resumes_exactly(saved, schedule):
    def make():
        model = Model().bfloat16()
        return model, (optimizer := optim.AdamW(model.parameters(), 0.1)), schedule(optimizer)

    assert_resumes(saved, make)


def test_a_scaler(saved):
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    assert load(saved(scaler), into=torch.amp.GradScaler("cpu")).get_scale() == 8
    with pytest.raises(ValueError, match="'scale' is missing"):
        load(saved(torch.amp.GradScaler("cpu", enabled=False)), into=scaler)


def test_a_model_and_an_optimizer_on_the_meta_device(saved):
    def make():
        return (model := Model()), optim.AdamW(model.parameters())

    def make_on_meta():
        with torch.device("meta"):
            return make()

    model, _ = assert_resumes(saved, make, make_on_meta)
    assert model.head.weight is model.embed.weight
    assert type(model.head.weight) is nn.Parameter


def test_meta_tensors_keep_their_ties_layouts_and_attributes(saved):
    def make():
        model = nn.ModuleList([nn.Conv2d(2, 2, 2), nn.Conv2d(2, 2, 2)])
        model.to(memory_format=torch.channels_last)
        model[1].weight = nn.Parameter(model[0].weight.data, requires_grad=False)
        model[0].weight.label = "kept"
        model.register_buffer("cache", torch.ones(1), persistent=False)
        return model

    original = make()
    with torch.device("meta"):
        model = make()
        with pytest.warns(UserWarning, match=r"cache,.*meta device"):
            load(saved(original), into=model, device="cpu")
    assert_equal(model, original)
    first, second = model[0].weight, model[1].weight
    assert (first.data_ptr(), first.stride()) == (second.data_ptr(), original[0].weight.stride())
    assert (first.label, first.requires_grad, second.requires_grad) == ("kept", True, False)


@pytest.mark.filterwarnings("error:.*meta device", "ignore:.*deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.identity(layer, "weight"),
        torch.jit.script,
    ],
    ids=["weight_norm", "spectral_norm", "prune", "script"],
)
def test_meta_tensors_that_pytorch_itself_refers_to(saved, wrap):
    trained, inputs = wrap(nn.Linear(2, 2)), torch.ones(3, 2)
    with torch.device("meta"):
        model = wrap(nn.Linear(2, 2))
    outputs = load(saved(trained), into=model)(inputs)
    assert torch.equal(outputs, trained(inputs))
    outputs.sum().backward()
    assert not any(parameter.grad.is_meta for parameter in model.parameters())


class Transposing(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(2, 2))
        self.view = self.weight.t()
        self.parts = {"rows": [self.weight, self.weight[0]]}

    def forward(self, inputs):
        return inputs @ self.view


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    ("make", "left"),
    [
        (Transposing, r"for view, parts\['rows'\]\[1\], which"),
        (lambda: nn.Sequential(Transposing()), r"for 0\.view, 0\.parts"),
        (lambda: torch.jit.script(Transposing()), "for view, parts"),
        (lambda: torch.jit.script(nn.LSTM(2, 2)), r"for _flat_weights\[0\], "),
    ],
    ids=["plain", "nested", "script", "scripted_lstm"],
)
def test_attributes_that_stay_on_the_meta_device_are_named(saved, make, left):
    uri = saved(make())
    with torch.device("meta"):
        model = make()
    with pytest.warns(UserWarning, match=f"{left}.*meta device"):
        load(uri, into=model)


def test_a_meta_model_may_hold_a_list_that_contains_itself(saved):
    model = nn.Linear(2, 2, device="meta")
    model.loop = [model.weight.t(), model]
    model.loop.append(model.loop)
    with pytest.warns(UserWarning, match=r"for loop\[0\], which"):
        load(saved(nn.Linear(2, 2)), into=model)


def test_meta_parameters_keep_their_gradient_hooks(saved):
    model, calls = nn.Linear(2, 2, device="meta"), []
    model.weight.register_hook(lambda _: calls.append("before"))
    model.weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    load(saved(nn.Linear(2, 2)), into=model)
    model.weight.register_hook(lambda _: calls.append("after"))
    model(torch.ones(2)).sum().backward()
    assert calls == ["before", "after", "accumulated"]


def test_a_recurrent_layer_on_the_meta_device(saved):
    trained, inputs = torch.nn.LSTM(2, 2), torch.ones(3, 2)
    with torch.device("meta"):
        model = torch.nn.LSTM(2, 2)
    weight = model.weight_hh_l0
    outputs, _ = load(saved(trained), into=model)(inputs)
    assert torch.equal(outputs, trained(inputs)[0])
    outputs.sum().backward()
    assert weight.grad.any()


def test_a_modules_scalars_are_checked_like_its_other_tensors(saved):
    with torch.device("meta"):
        model = torch.nn.Module()
        model.a = model.b = torch.nn.Parameter(torch.zeros(()))
    for b, problem in ((torch.tensor(2.0), "differ"), (1.0, "float.*target.*tensor")):
        with pytest.raises(ValueError, match=f"(?s)nothing was changed.*{problem}"):
            load(saved({"a": torch.tensor(1.0), "b": b}), into=model)
    load(saved({"a": torch.tensor(1.0), "b": torch.tensor(1.0)}), into=model)
    assert model.a is model.b
    assert model.a.item() == 1


def test_a_fresh_optimizer_is_not_given_some_of_a_parameters_moments(saved):
    weight = torch.nn.Parameter(torch.ones(2))
    trained, fresh = torch.optim.Adam([weight]), torch.optim.Adam([weight])
    weight.grad = torch.ones(2)
    trained.step()
    with pytest.raises(ValueError, match=r"(?s)nothing was changed.*leaves out state/0/step"):
        load(saved(trained), into=fresh, select="state/0/exp_avg")


def test_a_refused_meta_model_stays_meta(saved):
    with torch.device("meta"):
        model = Model(5)
    with pytest.raises(ValueError, match="nothing was changed"):
        load(saved(Model()), into=model)
    assert all(tensor.is_meta for tensor in model.state_dict().values())


def test_going_back_drops_moments_and_select_leaves_them(saved):
    model = Model()
    state = {"model": model, "optimizer": (optimizer := optim.AdamW(model.parameters()))}
    uri = saved(state)
    train(model, optimizer)
    for select in ("model", "optimizer/param_groups/0/lr"):
        load(uri, into=state, select=select)
        assert len(optimizer.state) == 4
    load(uri, into=state)
    assert not optimizer.state


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda p: optim.AdamW(Model(5).parameters()), r"state/0/exp_avg has shape \(6, 4\)"),
        (lambda p: optim.AdamW([{"params": p[:1]}, {"params": p[1:]}]), "1 parameter groups"),
        (lambda p: optim.AdamW(p[:3]), "group 0 has 4 parameters"),
        (lambda p: optim.SGD(p), "'1/param_groups/0/momentum' is missing"),
    ],
)
def test_the_wrong_optimizer_is_refused_before_anything_changes(saved, make, problem):
    trained = (model := Model(), optim.AdamW(model.parameters()))
    train(*trained)
    model = Model()
    before, optimizer = copy.deepcopy(model), make(list(model.parameters()))
    with pytest.raises(ValueError, match=problem):
        load(saved(trained), into=(model, optimizer))
    assert_equal(model, before)
    assert not optimizer.state


def test_a_module_is_filled_in_place_even_if_made_for_inference(saved):
    original = Model()
    with torch.inference_mode():
        model = Model()
    address = model.embed.weight.data_ptr()
    assert load(saved(original), into=model) is model
    assert_equal(model, original)
    assert model.embed.weight.data_ptr() == address


def test_a_lazy_module(saved):
    original = nn.Linear(3, 2)
    assert_equal(load(saved(original), into=nn.LazyLinear(2)), original)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_hooks_that_return_copies(saved, device):
    def make(device):
        def turn(module, state, *_):
            state["weight"] = state["weight"].detach().T.clone()

        layer = nn.Linear(3, 2, device=device)
        layer.register_state_dict_post_hook(turn)
        layer.register_load_state_dict_pre_hook(turn)
        return layer

    original = make("cpu")
    assert torch.equal(load(saved(original), into=make(device)).weight, original.weight)


@pytest.mark.parametrize(
    "hook", ["state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"]
)
def test_loading_is_left_to_a_module_only_if_a_hook_has_a_say(saved, monkeypatch, hook):
    calls, uri = [], saved(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    real = torch.nn.Module.load_state_dict

    def counted(*arguments, **options):
        calls.append("load")
        return real(*arguments, **options)

    monkeypatch.setattr(torch.nn.Module, "load_state_dict", counted)
    model = load(uri, into=torch.nn.Sequential(torch.nn.Linear(2, 2)))
    torch.testing.assert_close(model.state_dict(), load(uri), rtol=0, atol=0)
    assert not calls
    getattr(model[0], f"register_{hook}_hook")(lambda *_: None)
    load(uri, into=model)
    assert calls == ["load"]


@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize("method", ["load_state_dict", "_load_from_state_dict"])
def test_a_modules_own_way_of_loading_runs(saved, method, on_class):
    class Layer(torch.nn.Linear):
        pass

    calls, layer = [], Layer(2, 2)
    setattr(Layer if on_class else layer, method, lambda *_: calls.append(method))
    load(saved(torch.nn.Linear(2, 2)), into=layer)
    assert calls == [method]


def test_extra_state_may_have_grown(saved):
    class Remembering(nn.Module):
        def __init__(self, memory):
            super().__init__()
            self.memory = memory

        def get_extra_state(self):
            return self.memory

        def set_extra_state(self, memory):
            self.memory = memory

    memory = {"seen": [torch.ones(3), 2], "tags": {"a"}}
    target = nn.Sequential(Remembering({"seen": [torch.ones(1)], "old": 0}))
    loaded = load(saved(nn.Sequential(Remembering(memory))), into=target)[0].memory
    assert loaded.pop("tags") == memory.pop("tags")
    torch.testing.assert_close(loaded, memory)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_file_that_has_one_name_or_two_copies_of_a_tied_weight(tmp_path, device):
    original, path = Model(), tmp_path / "model.safetensors"
    copies = {name: tensor.clone() for name, tensor in original.state_dict().items()}

    def loaded():
        with torch.device(device):
            model = Model()
        return load(path, into=model)

    safetensors.torch.save_model(original, path)
    assert_equal(loaded(), original)
    safetensors.torch.save_file(copies, path)
    assert_equal(loaded(), original)
    copies["head.weight"][-1, -1] += 1
    safetensors.torch.save_file(copies, path)
    with pytest.raises(ValueError, match=r"'embed.weight' and 'head.weight' differ"):
        loaded()


def test_fine_tuning_takes_what_fits(saved):
    original, model = nn.Sequential(nn.Linear(2, 2)), nn.Sequential(nn.Linear(2, 2), nn.PReLU())
    with pytest.raises(ValueError, match=r"'1.weight' is missing"):
        load(saved(original), into=model)
    with pytest.warns(UserWarning, match=r"'1.weight' is missing"):
        load(saved(original), into=model, strict=False)
    assert_equal(model[0], original[0])


def test_the_state_dict_of_a_fresh_optimizer_gets_its_moments(saved):
    model, fresh = Model(), optim.AdamW(Model().parameters())
    train(model, trained := optim.AdamW(model.parameters()))
    state = fresh.state_dict()
    load(saved({"optimizer": trained}), into={"optimizer": state})
    torch.testing.assert_close(state["state"], trained.state_dict()["state"], rtol=0, atol=0)


def test_names_match_whichever_side_was_compiled(saved):
    class Compiled(nn.Module):  # Laid out as `torch.compile` does it, without its slow imports.
        def __init__(self, module):
            super().__init__()
            self._orig_mod = module

    original, plain, wrapped = Model(), Model(), Model()
    load(saved(Compiled(original)), into=plain)
    load(saved(original), into=Compiled(wrapped))
    assert_equal(plain, original)
    assert_equal(wrapped, original)


def test_a_parameter_stays_one_beside_its_module(saved):
    model = Model()
    loaded = load(saved({"model": model, "w": model.head.weight, "version": torch.__version__}))
    assert type(loaded["w"]) is nn.Parameter
    assert loaded["w"] is loaded["model"]["embed.weight"]
    assert loaded["version"] == torch.__version__
