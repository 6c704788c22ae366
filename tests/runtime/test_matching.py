"""The rules of `into=` that hold for every framework."""

import collections
import dataclasses
import gc
import random
import types
import weakref

import numpy as np
import pytest

from tensorkeep import load, register_codec


class Cursor:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = state


@dataclasses.dataclass(frozen=True)
class Record:
    weight: object
    step: int = 0


class Slotted:
    __slots__ = ("weight",)

    def __init__(self, weight):
        self.weight = weight


register_codec(Slotted, name="test.Slotted", encode=lambda it: it.weight, decode=Slotted)


@pytest.mark.parametrize(
    ("wrap", "get"),
    [
        (Record, lambda record: record.weight),
        (Slotted, lambda slotted: slotted.weight),
        (collections.namedtuple("Named", "weight"), lambda named: named.weight),
        (lambda weight: types.SimpleNamespace(weight=weight), lambda space: space.weight),
        (lambda weight: collections.defaultdict(list, w=weight), lambda mapping: mapping["w"]),
        (lambda weight: Cursor(inner=[weight]), lambda cursor: cursor.state["inner"][0]),
    ],
)
def test_tensors_are_filled_inside_any_container(saved, wrap, get):
    weight = np.zeros(2)
    loaded = load(saved(wrap(np.ones(2))), into=wrap(weight))
    assert type(loaded) is type(wrap(weight))
    assert get(loaded) is weight
    assert weight.tolist() == [1, 1]


def test_plain_values_may_have_grown(saved):
    stored = {"losses": [3, 2], "notes": {"a": 1}, "data": Cursor(seen={"x": 2}), "w": np.ones(1)}
    target = {"losses": [], "notes": {}, "data": Cursor(seen={"y": 0}), "w": None}
    load(saved(stored), into=target)
    assert (target["losses"], target["notes"]) == ([3, 2], {"a": 1})
    assert (target["data"].state, target["w"].tolist()) == ({"seen": {"x": 2}}, [1])


@pytest.mark.parametrize(
    ("stored", "target", "problem"),
    [
        ({"w": np.ones(1)}, object(), "'it'.*target.*type object"),
        ({"w": np.ones(1)}, {}, "'it/w'.*no target"),
        ([np.ones(1)], {"w": np.ones(1)}, "'it'.*stored.*type list"),
        ({1, 2}, np.ones(1), "'it'.*stored.*type set"),
        (3, Cursor(at=0), "'it'.*stored.*type int"),
        (Cursor(at=1), Cursor(epoch=0), "'it/epoch' is missing"),
        (np.array([2**53 + 1]), np.ones(1), "int64.*float64.*hold"),
        ([np.ones(2), np.zeros(2)], [np.ones(2)] * 2, "'it/0' and 'it/1' differ"),
        ([np.ones(2), np.zeros(2)], [one := np.ones(2), one.view()], "'it/0' and 'it/1' differ"),
        ([np.ones(1), np.zeros(1)], [one[1:], one[1:]], "'it/0' and 'it/1' differ"),
        (np.arange(2.0), np.ndarray(2, float, one, strides=0), "expanded"),
    ],
)
def test_no_target_is_passed_over_in_silence(saved, stored, target, problem):
    witness = np.zeros(1)
    with pytest.raises(ValueError, match=problem):
        load(saved({"witness": np.ones(1), "it": stored}), into={"witness": witness, "it": target})
    assert not witness.any()


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_random_generators_are_set_in_place(saved, make):
    original, target = make(1), make(2)
    assert load(saved(original), into=target) is target
    assert target.random() == original.random()


def test_views_of_one_array_are_told_apart(saved):
    whole = np.zeros(4)
    load(saved([np.ones(2), np.full(2, 2.0)]), into=[whole[::2], whole[1::2]])
    assert whole.tolist() == [1, 2, 1, 2]


def test_a_target_that_contains_itself_is_reported_briefly(saved):
    target = {"w": np.zeros(1)}
    target["left"] = target["right"] = target
    with pytest.raises(ValueError, match="'left/right' is missing"):
        load(saved({"w": np.ones(1)}), into=target)


def test_a_read_only_array_is_replaced(saved):
    pattern = np.broadcast_to(0.0, 2)
    loaded = load(saved([np.ones(2), np.full(2, 2.0)]), into=[pattern, pattern])
    assert [array.tolist() for array in loaded] == [[1, 1], [2, 2]]


def test_an_owner_is_never_handed_its_own_containers(saved):
    class Buffer(Cursor):
        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state["items"].clear()
            self.state["items"].extend(state["items"])

    target = load(saved(Buffer(items=[np.ones(1)])), into=Buffer(items=[np.zeros(1)]))
    assert [item.tolist() for item in target.state["items"]] == [[1]]


def test_an_owner_takes_numbers_in_whichever_form_they_were_saved(saved):
    start = np.zeros(())
    stored = Cursor(first=np.array(1.0), last=np.array(2.0), best=0.5)
    target = load(saved(stored), into=Cursor(first=start, last=start, best=start))
    assert target.state == {"first": 1, "last": 2, "best": 0.5}


def test_a_wrapper_may_pass_on_the_methods_of_what_it_wraps(saved):
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    assert load(saved(Wrapper(Cursor(at=3))), into=Wrapper(Cursor(at=0))).state == {"at": 3}


def test_a_lenient_load_that_matches_no_name_says_so(saved):
    with pytest.warns(UserWarning, match="none is loaded") as caught:
        load(saved({"w": np.ones(1)}), into={"model.w": np.zeros(1)}, strict=False)
    assert caught[0].filename == __file__


def test_a_target_that_keeps_the_error_is_still_collected(saved):
    target = Cursor(w=np.zeros(1))
    try:
        load(saved({"a": {"w": np.zeros(2)}}), into={"a": target})
    except ValueError as error:
        target.error = error
    reference, target = weakref.ref(target), None
    gc.collect()
    assert reference() is None
