"""`tensorkeep inspect`."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorkeep
from tensorkeep import filesystem as fs
from tests.support.internals import tree_rows
from tests.support.trees import shards_in
from tests.support.web import WebServer


def test_shows_tensors_values_and_metadata_without_reading_any_shard(cli, root):
    weight = np.zeros((500, 4), np.float32)
    state = {"net": {"w": weight, "tied": weight}, "step": 7, "betas": (0.9, 0.99)}
    tensorkeep.save(root, state, metadata={"loss": float("nan")})
    for shard in shards_in(root):
        fs.write_bytes(shard, b"x" * fs.stat(shard).size)
    rows = cli("inspect", root).rows
    assert rows["net/w"] == "float32 [500, 4] 8.0 kB"
    assert rows["net/tied"].endswith("tied to net/w")
    assert (rows["step"], rows["betas"]) == ("= 7", "= (0.9, 0.99)")
    report = cli("inspect", root, "--json").json
    assert report["tensors"]["net/w"] == {"dtype": "float32", "shape": [500, 4], "bytes": 8000}
    assert (report["bytes"], report["metadata"]) == (8000, {"loss": "NaN"})
    assert "checksum" in cli("inspect", root, "--stats", status=1).err


def test_says_which_shards_are_missing_or_short_and_still_lists(cli, root):
    tensorkeep.save(root, {name: np.ones(1_100_000) for name in "abc"})
    missing, short, _ = shards_in(root)
    fs.remove(missing)
    fs.write_bytes(short, fs.read_bytes(short)[:-1])
    outcome = cli("inspect", root, status=1)
    assert outcome.rows.keys() >= set("abc")
    assert "it is missing, affecting 'a'" in outcome.err and "interrupted" in outcome.err
    damage = cli("inspect", root, "--json", status=1).json["damage"]
    assert [(it["uri"], *it["tensors"]) for it in damage] == [(missing, "a"), (short, "b")]
    assert cli("inspect", root, "--select", "c", "--json").json["damage"] == []


def test_many_missing_shards_are_told_briefly(cli, local_root):
    tensorkeep.save(local_root, {name: np.ones(600_000) for name in "abcde"})
    for shard in shards_in(local_root):
        fs.remove(shard)
    *shown, last = cli("inspect", local_root, status=1).err.splitlines()
    assert len(shown) == 3 and "2 more files" in last


def test_a_denied_shard_is_not_called_missing(cli, gcs_server, gcs_root):
    tensorkeep.save(gcs_root, {"w": np.ones(5)})
    gcs_server.inject("error", match=".safetensors", status=403, times=None)
    assert "damaged" not in cli("inspect", gcs_root, status=2).err


def test_every_kind_of_value_makes_valid_json(cli, memory_root):
    values = {
        "huge": 1 << 20000,
        "bytes": b"\xff",
        "surrogate": "\udc80",
        "scalar": np.float32("inf"),
        "long": np.longdouble(1),
        "complex": np.complex64(1j),
        "day": np.datetime64("2020-01-01"),
        "empty": {},
        (1, 2): None,
    }
    tensorkeep.save(memory_root, values, metadata=values)
    assert cli("inspect", memory_root).rows["huge"].endswith("...")
    report = cli("inspect", memory_root, "--json").json
    assert report["values"]["scalar"] == "Infinity"
    assert int(report["metadata"]["huge"], 16) == 1 << 20000
    assert len(report["values"]) == len(values)


def test_stats_agree_with_numpy_over_many_windows(cli, local_root):
    large = np.random.default_rng(0).normal(3, 1, (1500, 2001)).astype(np.float32)
    large[7, 7], large[-1, -1], large[900, 0] = np.nan, np.nan, -np.inf
    tensorkeep.save(local_root, {"large": large})
    stats = cli("inspect", local_root, "--stats", "--json").json["tensors"]["large"]["stats"]
    finite = large[np.isfinite(large)].astype(float)
    assert (stats["min"], stats["max"]) == (finite.min(), finite.max())
    assert stats["mean"] == pytest.approx(finite.mean(), rel=1e-12)
    assert (stats["nan"], stats["infinite"]) == (2, 1)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.array([2**63 - 1, 2**63 - 2]), (2**63 - 2, 2**63 - 1, 2.0**63, 0)),
        (np.array([1, np.nan, 3], ml_dtypes.bfloat16), (1, 3, 2, 1)),
        (np.array([1, 2], ml_dtypes.float8_e5m2), (1, 2, 1.5, 0)),
        (np.array([-8, 7], ml_dtypes.int4), (-8, 7, -0.5, 0)),
        (np.array([1e308, 1e308]), (1e308, 1e308, 1e308, 0)),
        (np.array([True, False]), (0, 1, 0.5, 0)),
        (np.array(3 + 4j), (5, 5, 5, 0)),
        (np.full(2, np.nan), (None, None, None, 2)),
        (np.empty((0, 3)), (None, None, None, 0)),
    ],
)
def test_stats_of_each_kind_of_number(cli, memory_root, values, expected):
    tensorkeep.save(memory_root, {"x": values, "words": np.array(["a"], object)})
    tensors = cli("inspect", memory_root, "--stats", "--json").json["tensors"]
    assert tuple(tensors["x"]["stats"][key] for key in ("min", "max", "mean", "nan")) == expected
    assert "stats" not in tensors["words"]
    assert "x" in cli("inspect", memory_root, "--stats").rows


def test_select(cli, memory_root):
    tensorkeep.save(memory_root, {"a": {"w": np.ones(1), "n": 1}, "b": np.ones(2), "c": 2})
    report = cli("inspect", memory_root, "--select", "a", "--select", "[c]", "--json").json
    assert (list(report["tensors"]), report["values"]) == (["a/w"], {"a/n": 1, "c": 2})
    assert "matches 'z*'" in cli("inspect", memory_root, "--select", "z*", status=2).err
    typo = cli("inspect", memory_root, "--select", "a", "--select", "z", status=2)
    assert "matches 'z';" in typo.err


def test_select_takes_a_branch_of_the_tree(cli, memory_root):
    tensorkeep.save(memory_root, {name: np.ones(1) for name in ("h.1.w", "h.1.b", "h.10.w")})
    report = cli("inspect", memory_root, "--select", "h.1", "--json").json
    assert list(report["tensors"]) == ["h.1.w", "h.1.b"]


def test_a_scheme_alone_is_not_searched(cli, gcs_server, gcs_root):
    assert "not a bucket name" in cli("inspect", "gs://", status=2).err
    assert not gcs_server.requests


def test_a_run_shows_its_steps_and_metrics(cli, root):
    with tensorkeep.CheckpointManager(root, keep_last=2) as manager:
        for step in (8, 9, 10):
            manager.save(step, {"w": np.ones(2)}, metrics={"loss": 1 / step})
    steps = cli("inspect", root, "--json").json["steps"]
    assert [(s["step"], s["metrics"]["loss"]) for s in steps] == [(9, 1 / 9), (10, 0.1)]
    assert cli("inspect", root).rows["10"].endswith(" 0.1")
    assert "w" in cli("inspect", steps[-1]["uri"]).rows
    assert "name one of its steps" in cli("inspect", root, "--stats", status=2).err


def test_a_folder_on_a_web_server_which_cannot_be_listed(cli, tmp_path):
    save_file({"w": np.ones(3, np.float16)}, tmp_path / "file")
    with WebServer() as server:
        server.files["/m/model.safetensors"] = (tmp_path / "file").read_bytes()
        assert cli("inspect", f"{server.url}/m").rows["w"] == "float16 [3] 6 B"


def test_a_bare_array(cli, tmp_path):
    np.save(tmp_path / "x.npy", np.ones(3))
    assert cli("inspect", tmp_path / "x.npy").rows["(unnamed)"] == "float64 [3] 24 B"


def test_the_tree_folds_only_consecutive_layers_that_are_alike():
    rows = {f"h.{n}.{part}": ["same"] for n in (0, 1, 10, 11, 2, 3, 5, 9) for part in "ab"}
    rows |= {"h.3.b": ["odd"], "h": ["itself"], "opt/0/only.w": ["x"]}
    drawn = [" ".join([name.lead + name.text, *cells]) for name, *cells in tree_rows(rows)]
    assert drawn == [
        "h itself",
        "h",
        *("├─ {0..2}", "│  ├─ a same", "│  └─ b same"),
        *("├─ 3", "│  ├─ a same", "│  └─ b odd"),
        *("├─ 5", "│  ├─ a same", "│  └─ b same"),
        *("└─ {9..11}", "   ├─ a same", "   └─ b same"),
        "opt/0/only.w x",
    ]


def test_a_name_of_thousands_of_parts_is_one_row():
    [[name]] = tree_rows({"a." * 5000: []})
    assert name.text == "a." * 5000
