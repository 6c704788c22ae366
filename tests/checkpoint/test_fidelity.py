import argparse
import collections
import dataclasses
import datetime
import decimal
import fractions
import gc
import pathlib
import random
import types
import uuid
import weakref

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tensorkeep
from tensorkeep import filesystem as fs
from tests.support.trees import assert_same, shards_in


@pytest.fixture(params=["folder", "file.safetensors"])
def uri(request, memory_root):
    return f"{memory_root}/{request.param}"


def round_trip(uri, state, **options):
    tensorkeep.save(uri, state)
    return tensorkeep.load(uri, **options)


@pytest.mark.parametrize("name", ["ckpt", "model.safetensors", "a b [1] 100% #?é"])
def test_a_model_goes_to_every_backend_and_back(root, name):
    rng = np.random.default_rng(0)
    state = {"w": rng.random((1500, 1500), np.float32), "layers": [rng.random(9)], "step": 7}
    assert_same(round_trip(f"{root}/{name}", state), state)


def test_every_layout(uri):
    big = np.arange(1400 * 1100, dtype=np.float32).reshape(1400, 1100)
    cube = np.arange(60).reshape(3, 4, 5)
    state = {
        "transposed": big.T,
        "fortran": np.asfortranarray(cube),
        "stepped": big[::3, ::-2],
        "broadcast": np.broadcast_to(np.arange(5), (400_000, 5)),
        "big-endian": big.astype(">f4"),
        "big-endian 0-d": np.array(3, ">i2"),
        "unaligned": np.frombuffer(bytes(range(17)), np.int64, offset=1),
        "0-d": np.array(2.5),
        "empty": np.empty((0, 3), np.int16),
    }
    assert_same(round_trip(uri, state), state)


def test_every_dtype(uri):
    numbers = [*"?bhilBHILefdgFDG", "M8[ns]", "M8[D]", "m8[25s]", "S3", "U5", ">U2"]
    narrow = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e3m4", "float4_e2m1fn", "int4"]
    dtypes = [*map(np.dtype, numbers), *(np.dtype(getattr(ml_dtypes, name)) for name in narrow)]
    state = [np.arange(6).reshape(2, 3).astype(dtype) for dtype in dtypes]
    state += [array.astype(array.dtype.newbyteorder("=")).flat[1] for array in state]
    state += [
        np.array([["a", "é\0"], ["", "\ud800"]], object).T,
        np.array([b"\0\xff", b""], object),
        np.array(b"alone", object),
        np.array(["short", "long " * 100_000], np.dtypes.StringDType()),
        np.array(["NaT"], "M8[s]"),
    ]
    loaded = round_trip(uri, state)
    assert_same(loaded, state)
    assert type(loaded[-3].item()) is bytes


def test_a_memory_map_and_a_bare_array(uri, tmp_path):
    mapped = np.memmap(tmp_path / "raw", np.int32, "w+", shape=(4, 4))
    mapped[:] = 5
    assert_same(round_trip(uri, mapped), np.full((4, 4), 5, np.int32))


def test_awkward_trees(uri):
    state = {
        0: np.ones(1),
        "0": np.zeros(1),
        "a/b": np.ones(2),
        "a": {"b": np.zeros(2)},
        "a/b~2": np.ones(3),
        "__metadata__": np.ones(4),
        "": {"": np.ones(5)},
        "\ud800": np.ones(6),
        (1, "x"): collections.OrderedDict(z=(), y=[], x={}),
        None: [None, True, b"\0", float("nan"), -0.0, 1 << 200, -(1 << 63) - 1, "\udcff"],
        2.5: frozenset({1, 2}),
    }
    assert_same(round_trip(uri, state), state)
    with tensorkeep.open_checkpoint(uri) as checkpoint:
        assert len(set(checkpoint.keys())) == 8
        assert_same(checkpoint["a", "b"][:], state["a"]["b"])
        assert_same(checkpoint["a/b",][:], state["a/b"])
        assert_same(checkpoint["a/b~2"][:], state["a/b~2"])
        assert_same(checkpoint[0,][:], state[0])


@pytest.mark.parametrize("state", [{}, [], None, 3, "text"])
def test_state_without_tensors(uri, state):
    assert_same(round_trip(uri, state), state)


def test_standard_types(uri):
    zone = datetime.timezone(datetime.timedelta(hours=2))
    state = [
        *(collections.Counter({3: 1, "a": 2}), {1, "a"}, range(1, 9, 2), slice(None, 3), 1 - 2j),
        *(collections.defaultdict(list, a=[1]), collections.deque([1, 2], 5), bytearray(b"ab")),
        *(pathlib.Path("a/b"), pathlib.PureWindowsPath("C:/a"), uuid.uuid4(), np.dtype("f2")),
        *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), datetime.timedelta(1, 2, 3)),
        *(datetime.datetime(2020, 1, 2, 3, tzinfo=zone), datetime.date(2020, 1, 2)),
        *(datetime.time(1, 2), types.SimpleNamespace(a=1), argparse.Namespace(lr=0.1)),
    ]
    loaded = round_trip(uri, state)
    assert_same(loaded, state)
    assert (loaded[5].default_factory, loaded[6].maxlen) == (list, 5)


def test_random_generators_go_on_where_they_were(uri):
    state = [random.Random(1), np.random.default_rng(1), np.random.RandomState(1)]
    state.append(np.random.Generator(np.random.Philox(1)))
    loaded = round_trip(uri, state)
    assert [g.random() for g in loaded] == [g.random() for g in state]


def test_a_tied_tensor_is_stored_once_and_comes_back_tied(memory_root):
    weight = np.ones(1 << 20, np.uint8)
    loaded = round_trip(memory_root, {"embed": weight, "head": [weight], "equal": weight.copy()})
    assert loaded["embed"] is loaded["head"][0]
    assert loaded["embed"] is not loaded["equal"]
    assert sum(fs.stat(shard).size for shard in shards_in(memory_root)) < 2.01 * weight.size


def test_records_are_plain_without_a_template_and_themselves_with_one(uri):
    Point = collections.namedtuple("Point", "x y")
    Config = dataclasses.make_dataclass("Config", ["point", "rate"], frozen=True)
    x = np.arange(3)
    assert_same(round_trip(uri, Config(Point(x, 2), 0.5)), {"point": {"x": x, "y": 2}, "rate": 0.5})
    restored = tensorkeep.load(uri, into=Config(Point(np.zeros(3, int), 0), 0.0))
    assert (type(restored), restored.rate) == (Config, 0.5)
    assert_same(restored.point, Point(x, 2))


def test_a_codec_of_the_users_own(uri, monkeypatch):
    class Scaled:
        def __init__(self, values, scale):
            self.values, self.scale = values, scale

    tensorkeep.register_codec(Scaled, name="test.Scaled", encode=vars, decode=lambda t: Scaled(**t))
    loaded = round_trip(uri, {"q": Scaled(np.arange(3), 0.5), "other": 1})["q"]
    assert (type(loaded), loaded.values.tolist(), loaded.scale) == (Scaled, [0, 1, 2], 0.5)

    monkeypatch.delitem(tensorkeep.runtime.values.codecs._by_name, "test.Scaled")
    with pytest.raises(ValueError, match=r"test\.Scaled.*register_codec"):
        tensorkeep.load(uri)
    assert tensorkeep.load(uri, select="other") == {"other": 1}
    with tensorkeep.open_checkpoint(uri) as checkpoint:
        assert checkpoint["q/values"][:].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "value",
    [
        object(),
        len,
        np.ma.masked_array([1], [True]),
        np.array([1, None]),
        np.zeros(1, [("a", "i4")]),
        collections.defaultdict(lambda: 0),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_unsupported_value_is_refused_by_path_before_anything_is_written(local_root, value):
    with pytest.raises(TypeError, match="'a/1/deep'") as raised:
        tensorkeep.save(local_root, {"w": np.ones(3), "a": [0, {"deep": value}]})
    assert local_root in str(raised.value)
    assert not fs.exists(local_root)


def test_depth_has_a_limit_which_also_stops_a_cycle(uri):
    deep, cycle = np.ones(1), []
    for _ in range(128):
        deep = {"x": deep}
    assert_same(round_trip(uri, deep, select="*"), deep)
    cycle += [cycle, cycle]
    for state in ([deep], cycle):
        with pytest.raises(ValueError, match="limit of 128"):
            tensorkeep.save(uri, state)


def test_keeping_one_tensor_frees_the_others(uri):
    loaded = round_trip(uri, {str(n): np.ones(1000) for n in range(50)})
    kept, others = loaded.pop("7"), [weakref.ref(array) for array in loaded.values()]
    gc.disable()
    try:
        del loaded
        assert not any(reference() is not None for reference in others)
    finally:
        gc.enable()
    assert kept.base is None
    assert kept.flags.writeable


SCALARS = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
ARRAYS = arrays.arrays(
    arrays.scalar_dtypes() | arrays.unicode_string_dtypes(max_len=3),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=4),
)
TREES = st.recursive(
    SCALARS | st.floats() | ARRAYS | ARRAYS.map(np.transpose),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.dictionaries(SCALARS, inner, max_size=4)
        | st.dictionaries(SCALARS, inner, max_size=4).map(collections.OrderedDict)
    ),
    max_leaves=12,
)


@settings(
    derandomize=True, max_examples=120, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(TREES)
def test_any_tree_round_trips(uri, state):
    assert_same(round_trip(uri, state), state)
