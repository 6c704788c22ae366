import collections

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tensorkeep
from tensorkeep import filesystem as fs
from tests.support.trees import assert_same


def make_state():
    return {
        "encoder": {"w": np.arange(6.0).reshape(2, 3), "blocks": [np.ones(2), np.arange(2)]},
        "head[0]": np.full(3, 0.5, np.float32),
        "step": 7,
    }


@pytest.fixture
def saved(memory_root):
    tensorkeep.save(memory_root, make_state(), metadata={"loss": np.array(0.25), "tags": ("a",)})
    return memory_root


def bytes_read():
    return tensorkeep.metrics()["file"]["bytes_read"]


def test_select(saved):
    state = make_state()
    assert_same(tensorkeep.load(saved, select=["encoder/*"]), {"encoder": state["encoder"]})
    assert_same(tensorkeep.load(saved, select="encoder"), {"encoder": state["encoder"]})
    assert_same(
        tensorkeep.load(saved, select=["*/1", "step", "head[0]"]),
        {"encoder": {"blocks": [None, np.arange(2)]}, "head[0]": state["head[0]"], "step": 7},
    )
    with pytest.warns(UserWarning, match="matches no name"):
        assert tensorkeep.load(saved, select=["decoder/*"]) == {}


@pytest.mark.parametrize("typo", ["encodr", "enc", "encoder/x*", "*/nothing", "head[1]"])
def test_select_points_out_a_typo_among_sound_patterns(saved, typo):
    sound = ["encoder", "encoder/blocks", "encoder/w", "*/1", "st?p", "head[0]"]
    with pytest.warns(UserWarning) as caught:
        assert "encoder" in tensorkeep.load(saved, select=[*sound, typo])
    [message] = [str(w.message) for w in caught]
    assert f"select={[typo]}" in message and "no name" in message and saved in message


@pytest.mark.parametrize("dtype", ["bfloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)])
def test_dtype_casts_only_floats(saved, dtype):
    loaded = tensorkeep.load(saved, dtype=dtype)["encoder"]
    assert_same(loaded["w"], make_state()["encoder"]["w"].astype(ml_dtypes.bfloat16))
    assert_same(loaded["blocks"][1], np.arange(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dtype": "int8"}, "not a floating"), ({"framework": "touch"}, "known: .*numpy")],
)
def test_impossible_options(saved, options, message):
    with pytest.raises(ValueError, match=message):
        tensorkeep.load(saved, **options)


def test_into_fills_in_place_and_replaces_the_rest(saved):
    w = np.zeros((3, 2), np.float32).T
    frozen = np.broadcast_to(np.float32(0), 3)
    target = {"encoder": {"w": w, "blocks": [np.zeros(2), None]}, "head[0]": frozen, "step": 0}
    result = tensorkeep.load(saved, into=target)
    assert result is target
    assert result["encoder"]["w"] is w
    expected = make_state()
    expected["encoder"]["w"] = expected["encoder"]["w"].astype(np.float32)
    assert_same(result, expected)


def test_into_lists_every_misfit_and_changes_nothing(saved):
    blocks = [np.zeros(2), np.zeros(2, np.int8)]
    target = {"encoder": {"w": np.zeros(6), "blocks": blocks}, "extra": np.zeros(1), "step": 0}
    with pytest.raises(ValueError, match="nothing was changed") as raised:
        tensorkeep.load(saved, into=target)
    for name in ("encoder/w", "encoder/blocks/1", "extra", "head[0]"):
        assert repr(name) in str(raised.value)
    assert not blocks[0].any()
    assert target["step"] == 0


def test_into_without_strict_or_with_select_takes_what_fits(saved):
    target = {"head[0]": np.zeros(3), "extra": 1}
    tensorkeep.load(saved, into=target, strict=False)
    assert_same(target, {"head[0]": np.full(3, 0.5), "extra": 1})
    assert tensorkeep.load(saved, into={"step": 0, "extra": 1}, select="step")["step"] == 7


def test_an_object_with_a_state_dict(memory_root):
    class Average:
        def __init__(self, **moments):
            self.total, self.moments = np.zeros(2), moments

        def state_dict(self):
            return collections.OrderedDict(total=self.total, moments=self.moments)

        def load_state_dict(self, state):
            self.moments = state["moments"]

    trained, fresh = Average(first=np.ones(3)), Average()
    trained.total += 4
    tensorkeep.save(memory_root, {"average": trained})
    assert_same(tensorkeep.load(memory_root)["average"], trained.state_dict())
    assert tensorkeep.load(memory_root, into={"average": fresh})["average"] is fresh
    assert_same(fresh.state_dict(), trained.state_dict())


def test_progress(local_root, capsys):
    state, calls = [np.ones(3 << 20), np.ones((900, 900)).T], []
    tensorkeep.save(local_root, state, progress=lambda *counts: calls.append(counts))
    assert calls[-1] == (sum(array.nbytes for array in state),) * 2
    assert calls == sorted(calls)
    tensorkeep.load(local_root, progress=True)
    assert "Loading" in capsys.readouterr().err


def test_what_is_not_there_says_so(root):
    with pytest.raises(FileNotFoundError, match="no checkpoint") as raised:
        tensorkeep.load(root)
    assert root in str(raised.value)


def test_open_checkpoint(saved):
    with tensorkeep.open_checkpoint(saved) as checkpoint:
        assert checkpoint.metadata == {"loss": 0.25, "tags": ("a",)}
        assert list(checkpoint) == ["encoder/w", "encoder/blocks/0", "encoder/blocks/1", "head[0]"]
        w = checkpoint["encoder/w"]
        assert (w.shape, w.dtype, w.nbytes, len(w)) == ((2, 3), np.float64, 48, 2)
        assert_same(np.asarray(w), make_state()["encoder"]["w"])
        assert_same(checkpoint["encoder", "blocks", 1].read(), np.arange(2))
        with pytest.raises(KeyError, match=r"'encoder/w'\?"):
            checkpoint["encoder/W"]
        for index in (2, (0, -4), (0, 0, 0), "w", 1.5):
            with pytest.raises(IndexError):
                w[index]
    with pytest.raises(ValueError, match="closed"):
        w[0]


def test_opening_reads_no_data_and_a_slice_reads_little(local_root):
    table = np.arange(4 << 20, dtype=np.float32).reshape(16, -1)
    tensorkeep.save(local_root, {"table": table})
    before = bytes_read()
    with tensorkeep.open_checkpoint(local_root) as checkpoint:
        assert bytes_read() - before == fs.stat(f"{local_root}/tensorkeep.manifest").size
        assert_same(checkpoint["table"][3:5, 100:200], table[3:5, 100:200])
    assert bytes_read() - before < table.nbytes / 25


CUBE = np.arange(7 * 90 * 130, dtype=np.float64).reshape(7, 90, 130)


@pytest.fixture(scope="module")
def cubes(tmp_path_factory):
    state = {"numbers": CUBE, "text": CUBE.astype("U5"), "ragged": CUBE[:, :3, :4].astype("T")}
    folder = tmp_path_factory.mktemp("cubes")
    tensorkeep.save(folder, state)
    with tensorkeep.open_checkpoint(folder) as checkpoint:
        yield state, checkpoint


@settings(
    derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.data())
def test_any_index_gives_what_numpy_gives(cubes, data):
    state, checkpoint = cubes
    name = data.draw(st.sampled_from(sorted(state)))
    shape = state[name].shape
    index = data.draw(
        arrays.basic_indices(shape, allow_newaxis=True)
        | arrays.integer_array_indices(shape)
        | st.just(np.arange(7) % 2 == 0)
        | st.just((1, slice(None), [3, 1]))
    )
    assert_same(checkpoint[name][index], state[name][index])
