"""`tensorkeep gc`, `plugins`, `config` and `cache`."""

import numpy as np
import pytest

import tensorkeep
from tensorkeep import filesystem as fs
from tests.support.internals import locate, registry
from tests.support.mounts import denied
from tests.support.stores import read_tree


def test_gc_is_a_dry_run_unless_told_otherwise(cli, root):
    with tensorkeep.CheckpointManager(root) as manager:
        manager.save(1, {"w": np.ones(3)})
    fs.write_bytes(f"{root}/notes.txt", b"mine")
    wanted = read_tree(root).keys()
    fs.write_bytes(f"{root}/{(dead := f'step_2/run-{0:020}-00000.safetensors')}", bytes(1500))
    assert "Would delete 1 file (1.5 kB)" in cli("gc", root).out
    assert fs.exists(f"{root}/{dead}")
    assert cli("gc", root, "--delete", "--json").json["files"] == {dead: 1500}
    assert read_tree(root).keys() == wanted
    assert cli("gc", root).out == "Nothing to collect.\n"
    assert "--min-age must be a duration" in cli("gc", root, "--min-age", "old", status=2).err


def test_gc_says_what_it_keeps_and_takes_the_user_s_word(cli, local_root):
    fs.write_bytes(f"{local_root}/{0:08}-{0:020}-00000.safetensors", b"x")
    assert "could still commit" in cli("gc", local_root, "--delete").rows["kept"]
    assert "Deleted 1 file" in cli("gc", local_root, "--delete", "--no-writers").out
    assert read_tree(local_root) == {}


def test_gc_looks_below_and_gives_no_false_all_clear(cli, local_root):
    dead = f"team/a/{0:08}-{0:020}-00000.safetensors"
    fs.write_bytes(f"{local_root}/{dead}", b"x")
    said = cli("gc", local_root).out
    assert dead in said and "Nothing to collect" not in said
    with denied(f"{local_root}/team/a", 0o555):
        outcome = cli("gc", local_root, "--delete", "--no-writers", status=1)
    assert dead in outcome.rows["failed"] and "Deleted" not in outcome.out
    assert "Deleted 1 file" in cli("gc", local_root, "--delete", "--no-writers").out


def test_gc_gives_up_other_uploads_only_when_old_and_told_to(cli, local_root):
    folder, old = locate(local_root), ("--min-age", "0s")
    writer = (folder / "model.safetensors").create()
    assert cli("gc", local_root, "--all-uploads", "--delete").out == "Nothing to collect.\n"
    assert "--all-uploads" in cli("gc", local_root, *old, "--delete").rows["kept"]
    assert cli("gc", local_root, *old, "--all-uploads").rows["upload"] == "model.safetensors"
    assert len(list(folder.uploads())) == 1
    cli("gc", local_root, *old, "--all-uploads", "--delete")
    assert not list(folder.uploads())
    writer.abort()


@pytest.fixture
def broken_plugin(tmp_path, monkeypatch):
    (info := tmp_path / "acme-2.5.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 2.5\n")
    (info / "entry_points.txt").write_text("[tensorkeep.plugins]\nacme = acme_sdk_plugin:OPS\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry.installed.cache_clear()
    yield
    registry.installed.cache_clear()


def test_plugins_lists_versions_capabilities_and_failures(cli, broken_plugin):
    found = {it["scheme"]: it for it in cli("plugins", "--json").json["schemes"]}
    assert found["acme"]["packages"][0]["version"] == "2.5"
    assert found["s3"]["capabilities"]["atomic_commit"] and found["s3"]["abi_version"] == 1
    outcome = cli("plugins")
    assert "No module named 'acme_sdk_plugin'" in outcome.out
    assert "atomic, conditional" in outcome.rows["file://"]
    assert "acme" not in cli("config").out.partition("\n")[2]


def test_config_gives_sources_and_hides_secrets(cli, tmp_path, monkeypatch):
    (file := tmp_path / "my.toml").write_text(
        '[cache]\nblock_size = "2MiB"\n["s3://bucket"]\nsecret_access_key = "hunter2"\n'
    )
    monkeypatch.setenv("TENSORKEEP_CONFIG", str(file))
    monkeypatch.setenv("TENSORKEEP_S3_REGION", "mars-1")
    rows = cli("config", "s3://bucket/key").rows
    assert rows["cache.block_size"] == f"2MiB [cache] in {file}"
    assert rows["region"].startswith("mars-1") and "TENSORKEEP_S3_REGION" in rows["region"]
    assert cli("config", "s3").rows["secret_access_key"] == "unset the default"
    everything = cli("config", "--json")
    assert everything.json["settings"]["s3://bucket/"]["secret_access_key"]["value"] == "***"
    assert "hunter2" not in everything.out + cli("config").out


def test_cache_shows_its_use_and_clears(cli, gcs_root, tmp_path, monkeypatch):
    assert "no disk cache" in cli("cache").out
    monkeypatch.setenv("TENSORKEEP_GS_CACHE_DISK_DIR", str(tmp_path))
    (tmp_path / "mine").write_text("")
    fs.write_bytes(f"{gcs_root}/file", bytes(50_000))
    fs.read_bytes(f"{gcs_root}/file")
    [cache] = cli("cache", "--json").json["caches"]
    assert cache["blocks"] == 1 and cache["bytes"] >= 50_000
    assert "freed" in cli("cache", "clear").out
    assert cli("cache").out == f"{tmp_path}: 0 B in 0 blocks\n" and (tmp_path / "mine").exists()
