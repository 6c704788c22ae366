"""`tensorkeep verify`."""

import numpy as np
from safetensors.numpy import save_file

import tensorkeep
from tensorkeep import filesystem as fs
from tests.support.internals import export, huggingface
from tests.support.trees import flip_bit, manifest_in, shards_in


def findings(outcome):
    checked = outcome.json["checked"]
    return {(it["step"], *damage["tensors"]) for it in checked for damage in it["damage"]}


def save_run(root, steps):
    with tensorkeep.CheckpointManager(root, incremental=True) as manager:
        for step in steps:
            manager.save(step, {"frozen": np.ones(1 << 20), "w": np.full(9, step)})


def test_a_sound_checkpoint(cli, root):
    tensorkeep.save(root, {"w": np.ones(5), "empty": np.ones(0), "s": np.array(["a"], object)})
    assert cli("verify", root).out.startswith("OK ")
    assert cli("verify", root, "--json").json["ok"] is True


def test_lists_all_damage(cli, local_root):
    tensorkeep.save(local_root, {name: np.ones(600_000) for name in "abcde"})
    missing, short, flipped, header, _ = shards_in(local_root)
    fs.remove(missing)
    fs.write_bytes(short, fs.read_bytes(short)[:-1])
    flip_bit(flipped, 5000)
    flip_bit(flipped, -1)
    flip_bit(header, 20)
    [verdict] = cli("verify", local_root, "--json", status=1).json["checked"]
    damage = [(it["uri"], *it["tensors"]) for it in verdict["damage"]]
    assert damage == [(missing, "a"), (short, "b"), (flipped, "c"), (header, "d")]
    assert cli("verify", local_root, status=1).out.count("affects") == 4


def test_lists_all_damage_to_a_hugging_face_folder(cli, root, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 8000)
    tensorkeep.save(root, {name: np.ones(1000) for name in "abcdef"}, format="huggingface")
    missing, short, page, flipped, swapped, sound = sorted(fs.glob(f"{root}/*.safetensors"))
    fs.remove(missing)
    fs.write_bytes(short, fs.read_bytes(short)[:-1])
    fs.write_bytes(page, b"<!DOCTYPE html><html></html>")
    flip_bit(flipped, -1)
    fs.write_bytes(swapped, fs.read_bytes(sound))
    for uri in (root, f"{root}/{huggingface.INDEX_NAME}"):
        [verdict] = cli("verify", uri, "--json", status=1).json["checked"]
        damage = [(it["uri"], *it["tensors"]) for it in verdict["damage"]]
        assert damage == [(missing, "a"), (short, "b"), (page, "c"), (flipped, "d"), (swapped, "e")]


def test_says_which_of_a_folder_s_files_it_read(cli, tmp_path):
    save_file({"w": np.ones(3)}, file := tmp_path / "model.safetensors")
    (tmp_path / "pytorch_model.bin").write_bytes(b"")
    assert cli("verify", tmp_path).out.startswith(f"READABLE {file}:")
    assert cli("inspect", tmp_path).lines[0] == str(file)


def test_a_damaged_manifest_is_a_finding(cli, root):
    tensorkeep.save(root, {"w": np.ones(5)})
    flip_bit(manifest_in(root), -1)
    assert manifest_in(root) in cli("verify", root, status=1).out


def test_says_when_there_are_no_checksums(cli, tmp_path):
    save_file({"w": np.ones(3)}, file := tmp_path / "m.safetensors")
    assert "no checksums" in cli("verify", file).out
    assert cli("verify", file, "--json").json["checked"][0]["checksummed"] is False
    file.write_bytes(file.read_bytes()[:-1])
    assert "interrupted download" in cli("verify", file, status=1).out


def test_another_format_s_crcs_are_checked_and_pickles_are_left_alone(cli, tmp_path):
    np.savez(file := tmp_path / "m.npz", w=np.ones(9000), pickled=np.array([{}], object))
    assert cli("verify", file, "--json").json["checked"][0]["unchecked"] == ["pickled"]
    assert "all but 1 matching" in cli("verify", file).out
    flip_bit(file, 5000)
    assert findings(cli("verify", file, "--json", status=1)) == {(None, "w")}


def test_an_absence_or_a_denial_is_not_damage(cli, gcs_server, gcs_root):
    assert "no checkpoint here" in cli("verify", gcs_root, status=2).err
    tensorkeep.save(gcs_root, {"w": np.ones(5)})
    gcs_server.inject("error", on="read", match=".safetensors", status=403, times=None)
    assert "damaged" not in cli("verify", gcs_root, status=2).err


def test_reads_the_store_and_not_the_disk_cache(cli, gcs_server, gcs_root, tmp_path):
    tensorkeep.configure(gcs_root, cache={"disk_dir": str(tmp_path)})
    tensorkeep.save(gcs_root, {"w": np.ones(50_000)})
    tensorkeep.load(gcs_root)
    gcs_server.inject("error", on="read", match=".safetensors", status=403, times=None)
    tensorkeep.load(gcs_root)
    assert ".safetensors" in cli("verify", gcs_root, status=2).err


def test_a_run_s_shared_shards_are_read_once(cli, memory_root):
    save_run(memory_root, range(4))
    before = tensorkeep.metrics()["memory"]["bytes_read"]
    assert cli("verify", memory_root).lines[-1] == "4 of 4 steps intact; the latest of them is 3."
    assert 8 << 20 < tensorkeep.metrics()["memory"]["bytes_read"] - before < 9 << 20


def test_a_run_blames_every_step_that_uses_the_damage(cli, local_root):
    save_run(local_root, (1, 2, 3))
    flip_bit(max(shards_in(f"{local_root}/tensorkeep.pool"), key=lambda it: fs.stat(it).size), -1)
    fs.remove(manifest_in(f"{local_root}/step_2"))
    found = findings(cli("verify", local_root, "--json", status=1))
    assert found == {(1, "frozen"), (2,), (3, "frozen")}


def test_a_run_s_damaged_index(cli, local_root):
    save_run(local_root, (1, 2))
    flip_bit(f"{local_root}/tensorkeep.run", 30)
    out = cli("verify", local_root, status=1).out
    assert (
        f"DAMAGED {local_root}/tensorkeep.run" in out
        and "2 of 2 steps intact" in out
        and "Restore" in out
    )


def test_a_run_without_its_index_has_lost_nothing(cli, local_root):
    save_run(local_root, (1, 2))
    fs.remove(f"{local_root}/tensorkeep.run")
    outcome = cli("verify", local_root)
    assert "2 of 2 steps intact" in outcome.out and "tensorkeep.run: it is missing" in outcome.err
