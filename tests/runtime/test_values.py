"""Ordinary values need no codec, and a target of `into=` gives them back their types."""

import argparse
import collections
import dataclasses
import enum
import io
import threading
import types
from typing import Literal

import numpy as np
import pydantic
import pytest
from omegaconf import OmegaConf

import tensorkeep
from tensorkeep import load
from tests.support.internals import flatten, named_values

Phase = enum.Enum("Phase", "WARM_UP DECAY DONE")
Level = enum.IntEnum("Level", "LOW HIGH")
Mode = enum.StrEnum("Mode", "TRAIN EVAL")
Parts = enum.Flag("Parts", "BODY HEAD")
Window = collections.namedtuple("Window", "size phase")
Shape = enum.Enum("Shape", {"SMALL": Window(1, None), "LARGE": Window(2, None)})


class Owner:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def assert_identical(one, other):
    """Equal, and of equal types throughout: an `IntEnum` equals its value."""
    assert one == other
    assert repr(one) == repr(other)


@pytest.mark.parametrize(
    ("value", "plain", "target"),
    [
        (Phase.DECAY, 2, Phase.WARM_UP),
        (Level.HIGH, 2, Level.LOW),
        (Mode.EVAL, "eval", Mode.TRAIN),
        (Parts.BODY | Parts.HEAD, 3, Parts(0)),
        (Shape.LARGE, {"size": 2, "phase": None}, Shape.SMALL),
        (None, None, Phase.WARM_UP),
        ([Phase.DONE, Phase.DECAY], [3, 2], [Phase.WARM_UP]),
        ((Level.HIGH, 7), (2, 7), (Level.LOW, 0)),
        ({Phase.DONE}, {3}, {Phase.WARM_UP}),
        ({Phase.DONE: 0.5}, {3: 0.5}, {Phase.DONE: 0.0}),
        ({(Mode.EVAL, 1): 2}, {("eval", 1): 2}, {(Mode.EVAL, 1): 0}),
        (
            collections.Counter([Phase.DONE]),
            collections.Counter([3]),
            collections.Counter([Phase.DECAY]),
        ),
        ([Window(3, Phase.DONE)], [{"size": 3, "phase": 3}], [Window(0, Phase.DECAY)] * 2),
    ],
)
def test_enums_load_as_their_values_or_as_their_targets(saved, value, plain, target):
    uri = saved({"it": value})
    assert_identical(load(uri)["it"], plain)
    assert_identical(load(uri, into={"it": target})["it"], value)


def test_an_owner_gets_its_enums_back(saved):
    stored = Owner(phase=Phase.DONE, seen={Mode.EVAL: [Level.HIGH]})
    target = load(saved(stored), into=Owner(phase=Phase.DECAY, seen={Mode.TRAIN: [Level.LOW]}))
    assert_identical(target.state, stored.state)


def test_tensors_under_enum_keys_are_named_by_value_and_filled(saved):
    uri, target = saved({Mode.EVAL: np.ones(1), Phase.DONE: np.ones(1)}), np.zeros(1)
    assert list(load(uri, select="3")) == [3]
    loaded = load(uri, into={Phase.DONE: target, Mode.EVAL: None})
    assert_identical(list(loaded), [Phase.DONE, Mode.EVAL])
    assert target == 1


def test_a_value_that_the_enum_lacks_changes_nothing(saved):
    target = {"w": np.zeros(1), "phase": Level.LOW}
    with pytest.raises(ValueError, match=r"'phase'.* 3\b.*Level"):
        load(saved({"w": np.ones(1), "phase": Phase.DONE}), into=target)
    assert target["w"] == 0


@pytest.mark.parametrize(
    "state",
    [
        {Phase.WARM_UP: "a", 1: "b"},
        {Phase.WARM_UP: "a", Level.LOW: "b"},
        {enum.Enum("Listed", {"A": [1]}).A: "a"},
    ],
)
def test_enum_keys_that_would_not_come_back_are_refused(saved, state):
    with pytest.raises(TypeError, match="key"):
        saved(state)


@pytest.mark.parametrize("items", [{Phase.WARM_UP, 1}, {Window(1, 2)}])
def test_a_set_that_would_not_come_back_is_refused(saved, items):
    with pytest.raises(TypeError, match="same set"):
        saved(items)


def test_a_registered_codec_still_decides_for_its_enum(saved):
    Own = enum.Enum("Own", "A B")
    tensorkeep.register_codec(Own, name="test.Own", encode=lambda e: e.name, decode=Own.__getitem__)
    uri = saved({Own.A: Own.B})
    assert load(uri) == load(uri, into={Own.A: Own.A}) == {Own.A: Own.B}


WRITTEN = {
    "lr": 0.1,
    "sizes": [1, {"lr": "${lr}"}],
    "token": "${oc.env:SERVICE_TOKEN}",
    "opt": {"name": "???", "escaped": r"\${lr}"},
}


def test_a_config_is_stored_as_written(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "kept-private")
    config = OmegaConf.create(WRITTEN)
    tensorkeep.save(tmp_path, {"all": config, "list": config.sizes}, metadata=config)
    assert not any(b"kept-private" in file.read_bytes() for file in tmp_path.iterdir())
    assert load(tmp_path) == {"all": WRITTEN, "list": WRITTEN["sizes"]}
    with tensorkeep.open_checkpoint(tmp_path) as checkpoint:
        assert checkpoint.metadata == WRITTEN


def test_a_config_is_updated_in_place_and_keeps_its_flags(saved):
    target = OmegaConf.create({"lr": "???", "sizes": [0, 0, 0], "opt": {"old": 1}})
    OmegaConf.set_struct(target, True)
    OmegaConf.set_readonly(target, True)
    opt, sizes = target.opt, target.sizes
    assert load(saved(OmegaConf.create(WRITTEN)), into=target) is target
    assert OmegaConf.to_container(target) == WRITTEN
    assert (list(opt), sizes[1].lr) == (["name", "escaped"], 0.1)
    assert OmegaConf.is_readonly(target)
    assert OmegaConf.is_struct(target)


@dataclasses.dataclass
class Schema:
    steps: int = 0
    phase: Phase = Phase.WARM_UP


def test_a_structured_config_keeps_its_types(saved):
    target = OmegaConf.structured(Schema)
    load(saved(OmegaConf.structured(Schema(3, Phase.DONE))), into=target)
    assert OmegaConf.to_object(target) == Schema(3, Phase.DONE)
    with pytest.raises(ValueError, match=r"(?s)nothing was changed.*many"):
        load(saved({"phase": 1, "steps": "many"}), into=target)
    assert target.phase is Phase.DONE


class Adam(pydantic.BaseModel, frozen=True):
    kind: Literal["adam"] = "adam"
    rate: float = pydantic.Field(0.1, alias="lr")


class Sgd(Adam):
    kind: Literal["sgd"] = "sgd"


class Settings(pydantic.BaseModel, extra="allow", validate_assignment=True):
    first: Adam = Adam()
    later: list[Adam | Sgd] = []
    phase: Phase | None = None
    batch: int = 1
    _step: int = 0

    @pydantic.field_validator("batch")
    @classmethod
    def for_all_devices(cls, batch):
        return 2 * batch


def test_a_pydantic_model_comes_back_whole_and_is_not_validated_twice(saved):
    stored = Settings(first=Adam(lr=1), later=[Sgd(lr=2)], phase=Phase.DONE, batch=4, note="x")
    stored._step = 9
    uri, target = saved(stored), Settings()
    assert load(uri) == stored.model_dump(mode="json") | {"_step": 9}
    assert load(uri, into=target) is target
    assert_identical(target, stored)
    assert Settings().first.rate == 0.1


def test_what_pydantic_parses_comes_back(saved):
    class Origin(pydantic.BaseModel, frozen=True):
        url: pydantic.HttpUrl | None = None
        time: pydantic.AwareDatetime | None = None
        tags: list[str] = []

    stored = Origin(url="https://example.com/a", time="2026-01-02T03:04:05+02:00", tags=["a"])
    uri, target = saved(stored), Origin()
    assert load(uri)["url"] == "https://example.com/a"
    assert load(uri, into=target) == stored
    assert target == Origin()


@dataclasses.dataclass
class Tracker:
    best: Schema | None = None
    counts: dict[Phase, int] = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        self.total = np.zeros(1)


def test_all_attributes_of_a_dataclass_come_back(saved):
    stored, target = Tracker(Schema(2, Phase.DONE), {Phase.DECAY: 4}), Tracker()
    stored.total += 5
    stored.late = "set in training"
    total = target.total
    load(saved(stored), into=target)
    assert (target, total, target.late) == (stored, 5, "set in training")


def test_a_dataclass_loads_what_holds_only_its_fields(saved):
    assert load(saved({"best": None, "counts": {2: 1}}), into=Tracker()).counts == {Phase.DECAY: 1}
    with pytest.raises(ValueError, match="'counts' is missing"):
        load(saved({"best": None}), into=Tracker())


def test_a_stored_key_never_hides_a_method(saved):
    with pytest.raises(ValueError, match=r"'__post_init__'.*no target"):
        load(saved({"best": None, "counts": {}, "__post_init__": 1}), into=Tracker())


def test_a_helper_on_a_dataclass_is_left_out_with_a_warning(saved):
    stored = Tracker()
    stored.guarded, stored.itself = [np.ones(1), threading.Lock()], stored
    with pytest.warns(UserWarning, match=r"Tracker\.(guarded|itself)") as caught:
        uri = saved([stored, stored.guarded[0]])
    assert len(caught) == 2
    assert load(uri) == [{"best": None, "counts": {}, "total": 0}, 1]
    with pytest.raises(TypeError, match="'best'"):
        saved(Tracker(threading.Lock()))


def test_a_buffer_keeps_its_bytes_and_its_position(saved):
    stored, target = io.BytesIO(b"abc"), io.BytesIO(b"much longer")
    stored.seek(1)
    assert load(saved(stored), into=target) is target
    for buffer in (target, load(saved(stored))):
        assert (buffer.read(), buffer.getvalue()) == (b"bc", b"abc")


@pytest.mark.parametrize(
    ("stored", "target"),
    [
        (argparse.Namespace(step=5, new=[1]), argparse.Namespace(step=0, old=1)),
        (types.SimpleNamespace(d={"a": Phase.DONE}), types.SimpleNamespace(d={"a": Phase.DECAY})),
        (argparse.Namespace(seen=[np.ones(1)]), argparse.Namespace(seen=[])),
        (argparse.Namespace(w=np.ones(1), step=5), argparse.Namespace(w=np.zeros(1))),
        (collections.deque([1, 2], 5), collections.deque([0], 5)),
        (collections.deque([np.ones(1)]), collections.deque([np.zeros(1)])),
        (collections.defaultdict(int, a=1), collections.defaultdict(int, b=2)),
        (collections.Counter("aab"), collections.Counter("ac")),
        ({1, 2}, {3}),
        (bytearray(b"ab"), bytearray(b"xyz")),
        ([3.0, 2.0], []),
        ({"a": 1}, {}),
    ],
)
def test_a_mutable_target_is_updated_whole_and_in_place(saved, stored, target):
    assert load(saved({"it": stored}), into={"it": target})["it"] is target
    assert target == stored


def test_one_placeholder_serves_many_values(saved):
    assert load(saved({"a": [1], "b": [2]}), into=dict.fromkeys("ab", [])) == {"a": [1], "b": [2]}  # noqa: RUF024


def test_an_owner_is_never_handed_its_own_deque(saved):
    own = collections.deque([0])
    assert load(saved(Owner(it=collections.deque([1]))), into=Owner(it=own)).state["it"][0] == 1
    assert own[0] == 0


@pytest.mark.parametrize("make", [argparse.Namespace, lambda **values: OmegaConf.create(values)])
def test_settings_can_be_spared(saved, make):
    uri = saved({"args": make(lr=0.1, out="old")})
    target = make(lr=1.0, out="new", flag=True)
    load(uri, into={"args": target}, exclude=["args/out", "args/flag"])
    assert target == make(lr=0.1, out="new", flag=True)
    with pytest.warns(UserWarning, match="'args/flag' is missing"):
        load(uri, into={"args": target}, strict=False)
    assert target == make(lr=0.1, out="old", flag=True)


MANY = [0.5, -0.0, float("nan"), 1.0, 1, True, None, -(1 << 63), (1 << 64) - 1] * 8000


@pytest.mark.parametrize("numbers", [MANY, tuple(MANY), [*MANY, 1 << 64], collections.deque(MANY)])
def test_many_numbers_keep_their_exact_types(saved, numbers):
    assert repr(load(saved(numbers))) == repr(numbers)


def test_many_numbers_are_one_node_and_still_a_list(saved):
    tree = flatten({"many": MANY})[0]
    assert type(tree[-1][0][-1]) is bytes
    assert repr(named_values(tree)) == repr({"many": MANY})
    uri, target = saved({"many": MANY, "other": 1}), []
    load(uri, into={"many": target}, select="many")
    assert repr(target) == repr(MANY)
    assert load(uri, select="many/3")["many"][:5] == [None, None, None, 1.0, None]


def test_a_dict_of_plain_values_in_a_dataclass_is_updated_whole(saved):
    @dataclasses.dataclass
    class Progress:
        best: dict

    target = Progress(best := {"none yet": 0})
    load(saved(Progress({"loss": 0.5})), into=target)
    assert target.best is best
    assert best == {"loss": 0.5}
