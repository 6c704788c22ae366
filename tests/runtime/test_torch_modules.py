"""A module loads through `into=` as it does through its own `load_state_dict`."""

import collections
import copy
import dataclasses
import enum
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tensorkeep import load, save

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated", "error:.*(fits into|meta device)")


def assert_same(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(3) + 1)


class LogScale(Scale):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}scale"] = state[f"{prefix}scale"].log()
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def hooked(hook, module=None):
    module = module or nn.Linear(3, 3)
    module.register_load_state_dict_pre_hook(lambda _, state, prefix, *rest: hook(state, prefix))
    return module


def swap(state, at):
    state[f"{at}0.weight"], state[f"{at}1.weight"] = state[f"{at}1.weight"], state[f"{at}0.weight"]


def transpose(state, at):
    state[f"{at}weight"] = state[f"{at}weight"].T


def rename(state, at):
    state[f"{at}bias"] = state.pop(f"{at}scale")
    state[f"{at}weight"] = torch.eye(3)


def two_layers():
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))


def forgiving():
    module = two_layers()
    module[1].register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    return module


class Lenient(nn.Sequential):
    def load_state_dict(self, state, strict=True):
        super().load_state_dict({k.removeprefix("old."): v for k, v in state.items()}, False)


class Growing(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.table = nn.Embedding(rows, 2)

    def get_extra_state(self):
        return self.table.num_embeddings

    def set_extra_state(self, rows):
        self.table = nn.Embedding(rows, 2)


def observed():
    observer = PerChannelMinMaxObserver(eps=2**-12)
    observer(torch.randn(3, 4))
    return observer


def with_buffer(values):
    module = nn.Module()
    module.register_buffer("values", values)
    return module


def first_batch_norm():
    state = nn.BatchNorm1d(3).state_dict()
    del state["num_batches_tracked"]
    state._metadata[""]["version"] = 1
    return collections.namedtuple("Saved", "state_dict")(lambda: state)


def quantized():
    return torch.ao.quantization.quantize_dynamic(two_layers(), dtype=torch.qint8)


CHANGES = {
    "older version": (Scale, LogScale),
    "current version": (LogScale, LogScale),
    "swapped by a hook": (two_layers, lambda: hooked(swap, two_layers())),
    "transposed by a hook": (lambda: nn.Linear(3, 3), lambda: hooked(transpose)),
    "renamed by a hook": (Scale, lambda: hooked(rename)),
    "migrated in half precision": (Scale, lambda: LogScale().bfloat16()),
    "forgiven afterwards": (lambda: two_layers()[:1], forgiving),
    "resized by extra state": (lambda: Growing(5), lambda: Growing(2)),
    "resized by an observer": (observed, lambda: PerChannelMinMaxObserver(eps=2**-12)),
    "batch norm without its counter": (first_batch_norm, lambda: nn.BatchNorm1d(3)),
    "legacy weight norm": (
        lambda: nn.utils.weight_norm(nn.Conv1d(2, 3, 3)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 3)),
    ),
    "scalar as a vector": (
        lambda: with_buffer(torch.ones(1)),
        lambda: with_buffer(torch.zeros(())),
    ),
    "mask as floats": (
        lambda: with_buffer(torch.ones(3, 3).tril()),
        lambda: with_buffer(torch.zeros(3, 3, dtype=torch.bool)),
    ),
    "positions as integers": (
        lambda: with_buffer(torch.arange(4)),
        lambda: with_buffer(torch.zeros(4)),
    ),
}


@pytest.mark.parametrize("is_nested", [False, True], ids=["root", "nested"])
@pytest.mark.parametrize("suffix", ["", ".safetensors", ".pt"])
@pytest.mark.parametrize("change", CHANGES)
def test_what_pytorch_loads_strictly_loads_alike(tmp_path, change, suffix, is_nested):
    make_old, make_new = CHANGES[change]
    state, path = make_old().state_dict(), tmp_path / f"model{suffix}"
    if is_nested:
        outer = nn.ModuleDict({"plain": nn.Linear(2, 2)}).state_dict()
        outer.update((f"inner.{key}", value) for key, value in state.items())
        outer._metadata.update((f"inner.{k}".strip("."), v) for k, v in state._metadata.items())
        state = outer
    torch.save(state, path) if suffix == ".pt" else save(path, state)

    def make():
        torch.manual_seed(1)
        inner = make_new()
        return nn.ModuleDict({"plain": nn.Linear(2, 2), "inner": inner}) if is_nested else inner

    expected, by_into, by_hand = make(), make(), make()
    expected.load_state_dict(copy.deepcopy(state))
    assert_same(load(path, into=by_into), expected)
    by_hand.load_state_dict(load(path, framework="torch"))
    assert_same(by_hand, expected)


def test_a_dynamically_quantized_model(saved):
    original, inputs = quantized(), torch.randn(2, 3)
    assert torch.equal(load(saved(original), into=quantized())(inputs), original(inputs))


def test_an_override_of_load_state_dict_keeps_its_own_strictness(saved):
    original, model = two_layers(), Lenient(*two_layers(), nn.PReLU())
    uri = saved({f"old.{key}": value for key, value in original.state_dict().items()})
    assert_same(load(uri, into=model)[1], original[1])
    with pytest.warns(UserWarning, match=r"'2\.weight' is missing"):
        load(uri, into=model, strict=False)


def test_state_without_versions_is_current_unless_its_names_say_otherwise(tmp_path):
    original, path = nn.Sequential(LogScale(), nn.BatchNorm1d(3)), tmp_path / "model.safetensors"
    state = original.state_dict()
    del state["1.num_batches_tracked"]
    safetensors.torch.save_file(state, path)
    assert_same(load(path, into=nn.Sequential(LogScale(), nn.BatchNorm1d(3))), original)


def test_a_torch_save_file_without_versions_is_old_as_it_is_for_pytorch(tmp_path):
    torch.save(state := dict(Scale().state_dict()), tmp_path / "model.pt")
    assert torch.equal(load(tmp_path / "model.pt", into=LogScale()).scale, state["scale"].log())


def test_names_that_a_hook_leaves_unfit_are_reported(saved):
    uri = saved({"0.weight": torch.ones(3, 3), "0.other": torch.ones(1)})
    problems = r"(?s)'0\.bias' is missing.*'0\.other'[^']*no target"
    with pytest.raises(ValueError, match=f"{problems}.*partly overwritten"):
        load(uri, into=nn.Sequential(hooked(transpose)))
    with pytest.warns(UserWarning, match=problems):
        assert load(uri, into=nn.Sequential(hooked(transpose)), strict=False)[0].weight.all()
    with pytest.raises(ValueError, match=r"size mismatch for 0\.weight"):
        load(uri, into=nn.Sequential(hooked(transpose, nn.Linear(2, 2))), strict=False)


def test_layers_without_hooks_are_checked_first_beside_those_with(saved):
    def make(width):
        return nn.Sequential(LogScale(), nn.BatchNorm1d(width))

    before = copy.deepcopy(model := make(3))
    with pytest.raises(ValueError, match=r"(?s)nothing was changed.*'1\.weight' has shape"):
        load(saved(make(4)), into=model)
    assert_same(model, before)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([0.5], torch.int64), ([2], torch.bool), ([-1], torch.uint8), ([2**24 + 1], torch.float32)],
)
def test_values_that_a_buffer_cannot_hold_are_refused(saved, values, dtype):
    uri = saved({"values": torch.tensor(values, dtype=torch.int8 if values == [-1] else None)})
    with pytest.raises(ValueError, match=r"(?s)nothing was changed.*cannot hold"):
        load(uri, into=with_buffer(torch.zeros(1, dtype=dtype)))


def test_a_hooked_module_takes_one_name_of_a_tied_weight(saved):
    model = hooked(lambda *_: None, two_layers())
    model[1].weight = model[0].weight
    state = {key: value for key, value in two_layers().state_dict().items() if key != "1.weight"}
    assert torch.equal(load(saved(state), into=model)[1].weight, state["0.weight"])


def test_a_hooked_meta_module_keeps_its_parameters_and_what_is_not_stored_stays_meta(saved):
    original = nn.Linear(3, 3)
    with torch.device("meta"):
        model = hooked(transpose)
    weight = model.weight
    with pytest.warns(UserWarning, match=r"for bias,.*meta device"):
        load(saved(original), into=model, exclude="bias")
    assert model.weight is weight
    assert torch.equal(weight, original.weight.T)
    assert model.bias.is_meta


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass
class Record:
    counts: np.ndarray
    sums: torch.Tensor


def test_extra_state_keeps_its_types(saved):
    class Remembering(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.memory = {
                "array": np.arange(size),
                "record": Record(np.ones(size), torch.ones(size, dtype=torch.float64)),
                "ordered": collections.OrderedDict(pair=(size, torch.ones(size))),
                "phase": Phase(size),
            }

        def get_extra_state(self):
            return self.memory

        def set_extra_state(self, memory):
            self.memory = memory

    original = Remembering(2)
    loaded = load(saved(original), into=Remembering(1), dtype="float16")
    assert repr(loaded.memory) == repr(original.memory)


class Compiled(nn.Module):
    """Laid out as `torch.compile` does it, without its slow imports."""

    def __init__(self, module):
        super().__init__()
        self._orig_mod = module


WRAPPERS = {
    "bare": lambda model: model,
    "parallel": nn.DataParallel,
    "compiled": Compiled,
    "compiled, parallel": lambda model: nn.DataParallel(Compiled(model)),
    "parallel, compiled": lambda model: Compiled(nn.DataParallel(model)),
    "recomputed": checkpoint_wrapper,
}


@pytest.mark.parametrize("is_inner", [False, True], ids=["root", "inner"])
@pytest.mark.parametrize("on_load", WRAPPERS)
@pytest.mark.parametrize("on_save", WRAPPERS)
def test_names_and_versions_pass_through_wrappers(saved, on_save, on_load, is_inner):
    def make(wrapper):
        # It has a submodule that is really called `module`, and a name that could be mistaken.
        inner = nn.ModuleDict({"module": LogScale(), "norm": nn.BatchNorm1d(2)})
        inner.scale = nn.Parameter(torch.rand(3))
        wrapped = WRAPPERS[wrapper](inner)
        return inner, nn.Sequential(wrapped, nn.Linear(1, 1)) if is_inner else wrapped

    (original, wrapped), (model, target) = make(on_save), make(on_load)
    with warnings.catch_warnings(action="error"):
        load(saved(wrapped), into=target)
    assert_same(model, original)


def layers(*names):
    return nn.ModuleDict({name: nn.Linear(2, 2) for name in names})


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_wrapped_model_gets_a_new_head_by_its_plain_name(saved):
    old, new = layers("body"), layers("body", "head")
    load(saved(old), into=nn.DataParallel(new), exclude="head.*")
    assert_same(new["body"], old["body"])


@pytest.mark.parametrize("is_stored_wrapped", [False, True])
def test_a_selected_name_is_required_whichever_side_is_wrapped(saved, is_stored_wrapped):
    old, new = layers("body"), layers("body")
    old["body"].bias = None
    uri = saved(nn.DataParallel(old) if is_stored_wrapped else old)
    target, prefix = (new, "module.") if is_stored_wrapped else (nn.DataParallel(new), "")
    with pytest.raises(ValueError, match=r"body\.bias"):
        load(uri, into=target, select=f"{prefix}body.*")


def test_a_quantized_layer_can_be_excluded(saved):
    old, new = (torch.ao.quantization.quantize_dynamic(layers("body", "head")) for _ in "ab")
    inputs = torch.ones(1, 2)
    expected = old["body"](inputs), new["head"](inputs)
    load(saved(old), into=new, exclude="head.*")
    torch.testing.assert_close((new["body"](inputs), new["head"](inputs)), expected)
    load(saved(old), into=new)
    torch.testing.assert_close(new["head"](inputs), old["head"](inputs))


def test_an_excluded_part_of_extra_state_keeps_its_value(saved):
    class Counting(nn.Module):
        def __init__(self, count):
            super().__init__()
            self.counts = {"seen": count, "kept": count}

        def get_extra_state(self):
            return self.counts

        def set_extra_state(self, state):
            self.counts = state

    model = load(saved(Counting(1)), into=Counting(2), exclude="*/kept")
    assert model.counts == {"seen": 1, "kept": 2}


def test_what_a_model_never_saves_is_not_missing(saved):
    class Adapted(nn.ModuleDict):
        def state_dict(self):
            return {k: v for k, v in super().state_dict().items() if k.startswith("adapter")}

        def load_state_dict(self, state, strict=True):
            return super().load_state_dict(state, strict=False)

    old, new = Adapted(layers("base", "adapter")), Adapted(layers("base"))
    new["adapter"] = nn.Linear(2, 2, device="meta")
    with warnings.catch_warnings(action="error"):
        load(saved(old), into=new, strict=False)
    assert_same(new, old)
