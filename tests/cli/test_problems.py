"""Errors are brief, and their remedies name the option or the variable that helps."""

import numpy as np
import pytest

import tensorkeep
from tensorkeep import filesystem as fs
from tests.support.internals import problems
from tests.support.trees import shards_in


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("convert run/step_1 plain", "--overwrite"),
        ("convert plain local://{here}/new", "--overwrite"),
        ("cp -n objects.npz local://{here}/new", "--no-clobber"),
        ("cp -n objects.npz plain/tensorkeep.manifest", "--no-clobber"),
        ("convert objects.npz new", "--select"),
        ("diff run plain", "`tensorkeep inspect`"),
        ("convert plain new --format huggingface", "--subtree"),
        ("inspect {shard}", "name the checkpoint's folder"),
    ],
)
def test_remedies_are_in_the_command_s_terms(cli, tmp_path, monkeypatch, arguments, remedy):
    monkeypatch.chdir(tmp_path)
    tensorkeep.save("plain", state := {"w": np.ones(2), "step": 1})
    with tensorkeep.CheckpointManager("run") as manager:
        manager.save(1, state)
    np.savez("objects.npz", pickled=np.array([{}], object))
    words = [word.format(here=tmp_path, shard=shards_in("plain")[0]) for word in arguments.split()]
    assert remedy in cli(*words, status=2).err


def test_a_denial_names_the_variable_for_credentials(cli, gcs_server, gcs_root):
    gcs_server.token = "secret"
    assert "TENSORKEEP_GS_TOKEN" in cli("ls", gcs_root, status=2).err


def test_damage_to_many_tensors_is_still_brief(cli, memory_root):
    tensorkeep.save(memory_root, {f"layer{n}": np.ones(1) for n in range(30)})
    fs.remove(shards_in(memory_root)[0])
    err = cli("inspect", memory_root, "--stats", status=1).err
    assert err.endswith(f"it is missing, affecting 'layer0' and 29 more. {problems.RESTORE}\n")
