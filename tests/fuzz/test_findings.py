"""Inputs that once took hours or gigabytes, or got past the documented errors."""

import decimal
import fractions
import gzip
import json

import numpy as np
import pytest

import tensorkeep
from tensorkeep import CorruptCheckpointError
from tests.fuzz.folders import with_zarr_header
from tests.fuzz.oracle import DOCUMENTED, ROOT, read_every_way, stored
from tests.fuzz.ours import with_tree
from tests.fuzz.theirs import bundle_table
from tests.support.formats import npy
from tests.support.internals import (
    Start,
    bundle_index,
    flatten,
    index_format,
    manifest,
    parse_duration,
    parse_size,
    settings_for,
)
from tests.support.manifests import with_checksums, without_checksums

pytestmark = pytest.mark.usefixtures("traced")

# Enough to fail the test, and not the machine.
MANY = range(5_000_000)


def state_of(name, **changes):
    state = getattr(np.random, name)(0).state
    state["state"] = {key: np.asarray(item).tolist() for key, item in state["state"].items()}
    if "buffer" in state:
        state["buffer"] = state["buffer"].tolist()
    (state["state"] if "pos" in changes else state).update(changes)
    return state


@pytest.mark.parametrize(
    ("codec", "payload"),
    [
        *((name, MANY) for name in ("set", "frozenset", "tensorkeep.per_rank", "date", "range")),
        ("deque", {"items": MANY, "maxlen": None}),
        ("Fraction", ("1e100000",)),
        ("Fraction", (decimal.Decimal("1e100000"),)),
        ("Fraction", (3**50_000, 7**50_000)),
        ("Decimal", 1 << 100_000),
        ("numpy.Generator", state_of("MT19937", pos=1 << 30)),
        ("numpy.Generator", state_of("Philox", buffer_pos=-(1 << 30))),
        ("numpy.Generator", state_of("SFC64", state={"state": MANY})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_codec_takes_only_what_it_would_store(codec, payload):
    node = ["codec", codec, flatten(payload)[0]]
    with stored(with_tree(node)), pytest.raises(ValueError, match=f"the codec '{codec}' failed"):
        tensorkeep.load(ROOT)


def test_a_number_that_would_not_load_is_not_saved(memory_root):
    with pytest.raises(ValueError, match=r"limit.*65,536 bits"):
        tensorkeep.save(memory_root, fractions.Fraction(1, 3**50_000))


@pytest.mark.parametrize(
    "node",
    [
        ["codec", "unregistered", None],
        ["codec", "range", None],
        ["dict", [["codec", "set", ["list", []]]], [None]],
        ["scalar", "U1", b"\xff" * 4],
        ["scalar", "datetime64[0s]", bytes(8)],
        ["scalar", "longdouble99_16", bytes(16)],
    ],
)
def test_a_value_that_cannot_be_built_is_refused_by_name_of_its_file(node):
    assert not read_every_way(with_tree(node, node))
    assert not read_every_way(with_tree(["dict", [["codec", "deque", node]], [0]]))


def test_another_processors_tensor_is_refused_by_name_of_its_file():
    files = with_tree(0)
    head, parts = without_checksums(files[manifest.NAME])
    head["layouts"][0][0] = "longdouble99_8"
    assert not read_every_way(files | {manifest.NAME: with_checksums(head, parts)})


def test_a_time_unit_of_zero_does_not_crash_the_process():
    sound = npy(np.zeros(2, "M8[10s]"))
    assert read_every_way({"m.npy": sound}, "m.npy")
    assert not read_every_way({"m.npy": sound.replace(b"[10s]", b"[00s]")}, "m.npy")


def test_a_long_key_is_not_repeated_in_every_name_below_it():
    key = "k/" * 50_000
    with stored(with_tree(["dict", [key], [["list", [0] * 10_000]]])):
        assert len(tensorkeep.load(ROOT, select="k")[key]) == 10_000
        with tensorkeep.open_checkpoint(ROOT) as checkpoint:
            assert len(set(checkpoint)) == 10_000
            assert checkpoint[key, 9_999].shape == (2, 3)


def test_select_on_a_name_of_millions_of_slashes():
    with stored(with_tree(["dict", ["/" * 4_000_000, "a"], [0, 0]])):
        assert list(tensorkeep.load(ROOT, select="a")) == ["a"]


def test_select_keeps_a_key_that_is_not_equal_to_itself(memory_root):
    tensorkeep.save(memory_root, {np.float32("nan"): 1, "other": 2})
    assert list(tensorkeep.load(memory_root, select="nan").values()) == [1]


def test_a_small_bundle_cannot_spell_huge_names():
    rows = [(0, b"", b""), (0, b"k" * 16_000, b"")]
    rows += [(16_000, b"%d" % n, b"") for n in range(2000)]
    files = {"m.index": bundle_table(rows)}
    with stored(files), pytest.raises(CorruptCheckpointError, match="impossibly long"):
        tensorkeep.open_checkpoint(f"{ROOT}/m")


def test_a_bundles_entry_that_only_begins_like_a_usual_one():
    assert bundle_index._entry(b"\x08\x80\x12").dtype == 0x12 << 7


@pytest.mark.parametrize("places", [[(2, 2), (1, 1)], [(1, 1), (1, 1)], [(1, 2)]])
def test_a_runs_steps_are_in_order_and_in_their_own_folders(places):
    steps = [{"step": n, "folder": f"step_{at}", "attempt": f"run-{n:020}"} for n, at in places]
    data = gzip.compress(json.dumps({"version": 1, "steps": steps}).encode())
    with pytest.raises(ValueError, match=r"out of order|another step's"):
        index_format.decode(data, ROOT)


def test_a_steps_metrics_are_an_attempts():
    """Any other text would go into the copy of the scores, and make all of that unreadable."""
    step = {"step": 1, "folder": "step_1", "attempt": f"run-{0:020}", "metrics_of": "a"}
    with pytest.raises(ValueError, match="not a run's"):
        index_format.decode(gzip.compress(json.dumps({"version": 1, "steps": [step]}).encode()), "")


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
def test_an_amount_past_any_float(parse):
    with pytest.raises(ValueError, match="must be a"):
        parse(10**400)


def test_a_folder_with_a_null_is_refused_by_name_of_its_file(tmp_path, monkeypatch):
    (path := tmp_path / "config.toml").write_text('[cache]\ndisk_dir = "~\\u0000"')
    monkeypatch.setenv("TENSORKEEP_CONFIG", str(path))
    with pytest.raises(ValueError, match=r"(?s)disk_dir.*config\.toml"):
        settings_for("memory", "memory://a")


@pytest.mark.parametrize("logs", [1, [1], [[{}]]])
def test_a_trainers_logs_are_dicts(logs, tmp_path):
    state = {"global_step": 1, "log_history": logs}
    (tmp_path / "trainer_state.json").write_text(json.dumps(state))
    with pytest.raises(CorruptCheckpointError, match="log_history"):
        Start(tmp_path, ROOT)


def test_a_pin_raises_any_writer_version_only_while_it_lasts():
    pins = {"holder": {"attempt": f"run-{0:020}", "time_ns": 0}}
    data = gzip.compress(json.dumps({"version": 1, "writer_version": 0, "pins": pins}).encode())
    index = index_format.decode(data, ROOT)
    assert index_format.decode(index_format.Encoder().encode(index), ROOT) == index


@pytest.mark.interop
@pytest.mark.parametrize(
    ("changes", "words"),
    [({"shape": [1 << 20, 3]}, "more than .* chunks"), ({"data_type": "\x1b[2J"}, r"\\x1b\[2J")],
    ids=["a million tiny chunks", "a terminal's escape"],
)
def test_a_zarr_header_is_refused_cheaply_and_printably(changes, words):
    with stored(with_zarr_header(**changes)), pytest.raises(DOCUMENTED, match=words):
        tensorkeep.open_checkpoint(ROOT)
