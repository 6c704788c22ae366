"""`tensorkeep diff`."""

import ml_dtypes
import numpy as np
import pytest

import tensorkeep
from tensorkeep import filesystem as fs
from tests.support.internals import comparing
from tests.support.trees import flip_bit, shards_in

NAN, INF = float("nan"), float("inf")


@pytest.fixture
def diff(cli, memory_root):
    def diff(before, after, *options, status=1):
        tensorkeep.save(f"{memory_root}/a", before)
        tensorkeep.save(f"{memory_root}/b", after)
        return cli("diff", f"{memory_root}/a", f"{memory_root}/b", *options, status=status)

    return diff


def test_added_removed_and_changed(diff):
    same = {"same": np.ones(2), "nan": NAN, "list": [1, NAN]}
    before = {"gone": np.ones(1), "w": np.zeros(4), "shape": np.ones(2), "step": 1, "kind": 1}
    after = {"new": "x", "w": np.eye(2).ravel() / 2, "shape": np.ones(3), "step": 2}
    after["kind"] = np.ones(1, np.int8)
    assert [" ".join(line.split()) for line in diff(before | same, after | same).lines] == [
        "- gone float64 [1]",
        "~ kind 1 -> int8 [1]",
        "+ new 'x'",
        "~ shape float64 [2] -> float64 [3]",
        "~ step 1 -> 2",
        "~ w largest difference 0.5, 2 of 4 elements",
        "",
        "1 added, 1 removed, 4 changed, 3 unchanged.",
    ]
    assert list(diff(before, after, "--select", "s*", "--json").json["changed"]) == [
        "shape",
        "step",
    ]
    assert "matches 'z'" in diff(before, after, "--select", "z", status=2).err
    assert "matches 'z';" in diff(before, after, "--select", "s*", "--select", "z", status=2).err


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([2**63 - 1, 5], [2**63 - 2, 5], (1, 1, 0)),
        ([-(2**63)], [2**63 - 1], (1, 2**64 - 1, 0)),
        (np.uint64([2**64 - 1]), [-1], (1, 2**64, 0)),
        ([2**53 + 1], [2.0**53], (1, 1, 0)),
        (np.uint8([0]), np.uint8([255]), (1, 255, 0)),
        ([NAN, 1, NAN, INF], [NAN, 3, 0, INF], (2, 2, 1)),
        ([INF], [-INF], (1, "Infinity", 0)),
        (np.float16([6e4]), np.float16([-6e4]), (1, 12e4, 0)),
        (np.float32([1.5]), np.array([1.5], ml_dtypes.bfloat16), (0, None, 0)),
        ([True, True], [False, True], (1, 1, 0)),
        (0j, 3 + 4j, (1, 5, 0)),
        (np.array(["a", "b"], object), np.array(["a", "c"], object), (1, None, 0)),
        (np.array(["a" * 40], "T"), np.array(["b" * 40], "T"), (1, None, 0)),
        (np.array(["NaT", 1], "M8[s]"), np.array(["NaT", 2], "M8[s]"), (1, None, 0)),
        (["1"], [1], (1, None, 0)),
    ],
)
def test_differences_are_exact(diff, before, after, expected):
    changed = diff({"x": np.array(before)}, {"x": np.array(after)}, "--json").json["changed"]
    assert tuple(changed["x"]["difference"].values()) == expected


def test_equal_bytes_of_another_dtype_and_crossed_ties_differ(diff):
    one, two = np.ones(2), np.full(2, 2.0)
    before, after = {"a": one, "b": one, "c": two}, {"a": one, "b": two, "c": two.view(np.int64)}
    changed = diff(before, after, "--json").json["changed"]
    assert {name: it["difference"]["elements"] for name, it in changed.items()} == {"b": 2, "c": 2}


def test_nans_with_other_bits_are_equal(diff):
    assert "No differences" in diff(np.array([NAN]), -np.array([NAN]), status=0).out


def test_equal_checksums_spare_the_download(cli, root):
    state = {"large": np.ones(1 << 21), "w": np.zeros(3)}
    tensorkeep.save(f"{root}/a", state)
    tensorkeep.save(f"{root}/b.safetensors", state | {"w": np.ones(3)})
    flip_bit(max(shards_in(f"{root}/a"), key=lambda shard: fs.stat(shard).size), -1)
    report = cli("diff", f"{root}/a", f"{root}/b.safetensors", "--json", status=1).json
    assert (list(report["changed"]), report["unchanged"]) == (["w"], 1)
    assert report["unread"] == 1
    same = cli("diff", f"{root}/a", f"{root}/b.safetensors", "--select", "large")
    assert "spared reading 1 tensor; `tensorkeep verify`" in same.out


@pytest.mark.parametrize("other", ["b.safetensors", "b.npz"])
def test_across_formats_and_batches(cli, tmp_path, monkeypatch, other):
    monkeypatch.setattr(comparing, "_BATCH_BYTES", 10_000)
    before = np.random.default_rng(0).integers(0, 9, (3, 70, 50))
    after = before.copy()
    after[0, 0, 0] += 3
    after[2, 69, 49] -= 40
    tensorkeep.save(tmp_path / "a", {"w": before, "v": before + 1})
    tensorkeep.save(tmp_path / "b.safetensors", {"w": after, "v": before + 1})
    np.savez_compressed(tmp_path / "b.npz", w=np.asfortranarray(after), v=before + 1)
    for pair in (("a", other), (other, "a")):
        report = cli("diff", *(tmp_path / name for name in pair), "--json", status=1).json
        assert report["changed"]["w"]["difference"] == {"elements": 2, "largest": 40, "nan": 0}
        assert report["unchanged"] == 1


def test_a_window_that_was_garbled_on_the_way_is_no_difference(cli, gcs_server, gcs_root, tmp_path):
    np.savez(tmp_path / "a.npz", w=np.arange(500_000))
    fs.copy(tmp_path / "a.npz", remote := f"{gcs_root}/a.npz")
    cli("inspect", remote)
    opening = sum(request.operation == "read" for request in gcs_server.requests)
    gcs_server.inject("corrupt", on="read", skip=opening)
    cli("diff", tmp_path / "a.npz", remote)


def test_damage_is_not_called_a_difference(cli, local_root):
    for name, value in (("a", 0), ("b", 1)):
        tensorkeep.save(f"{local_root}/{name}", {"w": np.full(4, value)})
    flip_bit(shards_in(f"{local_root}/b")[0], -1)
    outcome = cli("diff", f"{local_root}/a", f"{local_root}/b", status=1)
    assert "is damaged" in outcome.err and not outcome.out


def test_metadata_counts_only_when_asked_for(cli, local_root):
    a, b = f"{local_root}/a", f"{local_root}/b"
    tensorkeep.save(a, np.ones(1))
    tensorkeep.save(b, np.ones(1), metadata={"loss": 2.0})
    cli("diff", a, b)
    report = cli("diff", a, b, "--metadata", "--json", status=1).json
    assert (report["added"], report["removed"]) == ({"loss": {"value": 2.0}}, {})


def test_a_missing_shard_is_damage_though_the_checksums_are_equal(cli, root):
    for name in "ab":
        tensorkeep.save(f"{root}/{name}", {"w": np.ones(3)})
    fs.remove(shards_in(f"{root}/b")[0])
    for pair in ("ab", "ba"):
        outcome = cli("diff", *(f"{root}/{name}" for name in pair), status=1)
        assert "it is missing, affecting 'w'" in outcome.err and not outcome.out
