"""Errors are brief, and their remedies name options and variables, not Python's keywords."""

import ast
from pathlib import Path

import numpy as np
import pytest

import tensorkeep
from tensorkeep import filesystem as fs
from tensorkeep.cli import problems
from tests.support.trees import shards_in


@pytest.fixture(scope="module")
def library_text():
    package = Path(tensorkeep.__file__).parent
    sources = (it.read_text() for it in package.rglob("*.py") if it.parent.name != "cli")
    nodes = (node for source in sources for node in ast.walk(ast.parse(source)))
    return "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))


@pytest.mark.parametrize("phrase", problems._REWORDED)
def test_the_library_still_says_what_is_reworded(library_text, phrase):
    assert phrase in library_text


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("convert run/step_1 plain", "; pass --overwrite to replace it"),
        ("convert plain local://{here}/new", "pass --overwrite (to cp, no --no-clobber), and keep"),
        ("cp -n objects.npz plain/tensorkeep.manifest", "; leave out --no-clobber to replace it"),
        ("convert objects.npz new", "choose the other tensors with --select"),
        ("diff run plain", "such as 'step_1'; `tensorkeep inspect` lists them"),
        ("convert plain new --format huggingface", "weights with --subtree or --select"),
        ("inspect {shard}", "; name the checkpoint's folder"),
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
    assert "set TENSORKEEP_GS_TOKEN" in cli("ls", gcs_root, status=2).err


def test_damage_to_many_tensors_is_still_brief(cli, memory_root):
    tensorkeep.save(memory_root, {f"layer{n}": np.ones(1) for n in range(30)})
    fs.remove(shards_in(memory_root)[0])
    err = cli("inspect", memory_root, "--stats", status=1).err
    assert err.endswith(f"it is missing, affecting 'layer0' and 29 more. {problems.RESTORE}\n")
