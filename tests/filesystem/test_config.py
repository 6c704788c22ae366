import logging
import math
import os
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

import tensorkeep
from tensorkeep import CacheConfig, RetryPolicy, configure
from tensorkeep import filesystem as fs
from tests.support.internals import describe, locate, settings_for
from tests.support.internals import plugins_memory as memory

MIB = 1 << 20


def init(
    *,
    endpoint: str | None = None,
    token: str | None = None,
    part_size: int = 8,
    timeout: "float | None" = None,
    verify: bool = True,
    mode: Literal["fast", "safe"] = "safe",
    home: Path | None = None,
    extra: dict[str, str] | None = None,
    workers=4,
    client: "OnlyForTypeCheckers" = None,  # noqa: F821
):
    if part_size < 5:
        raise ValueError("part_size must be at least 5")
    return locals()


@pytest.fixture
def scheme(register):
    theirs = {"ACME_BLOCK_MB": ("cache.block_size", "{}MiB")}
    return register(replace(memory.OPS, init=init, environment=theirs))


@pytest.fixture
def variable(scheme, monkeypatch):
    return lambda name, text: monkeypatch.setenv(name.replace("*", scheme.upper()), text)


@pytest.fixture
def config_file(scheme, tmp_path, monkeypatch):
    def write(text, encoding="utf-8", newline="\n"):
        path = tmp_path / "settings.toml"
        path.write_text(text.replace("acme", scheme), encoding=encoding, newline=newline)
        monkeypatch.setenv("TENSORKEEP_CONFIG", str(path))

    return write


def store(scheme, path="bucket/key"):
    return locate(f"{scheme}://{path}").store


def test_each_source_outranks_those_before_it(scheme, variable, config_file):
    config_file('[cache]\nblock_size = "1MiB"\n["acme://other"]\ncache.block_size = 99')
    assert store(scheme, "other/key").settings.cache.block_size == 99
    steps = [
        lambda: None,
        lambda: variable("ACME_BLOCK_MB", "2"),
        lambda: variable("TENSORKEEP_CACHE_BLOCK_SIZE", "3M"),
        lambda: variable("TENSORKEEP_*_CACHE_BLOCK_SIZE", ' "4 MiB"\r'),
        lambda: configure(scheme, cache=CacheConfig(block_size="5MiB")),
        lambda: configure(f"{scheme}://bucket", cache={"block_size": 6 * MIB}),
    ]
    for size, step in enumerate(steps, start=1):
        step()
        assert store(scheme).settings.cache.block_size == size * MIB
    assert store(scheme, "bucket2/key").settings.cache.block_size == 5 * MIB


def test_calls_merge_and_none_takes_one_back(scheme, variable):
    variable("TENSORKEEP_*_ENDPOINT", "from-variable")
    configure(scheme, endpoint="called", retry={"deadline": "1m"})
    configure(scheme.upper(), token="t", retry={"stall_timeout": 5})
    assert store(scheme).settings.options == {"endpoint": "called", "token": "t"}
    assert store(scheme).settings.retry == RetryPolicy(deadline=60, stall_timeout=5)
    configure(scheme, endpoint=None, retry={"deadline": None})
    assert store(scheme).handle["endpoint"] == "from-variable"
    assert store(scheme).settings.retry == RetryPolicy(stall_timeout=5)


def test_a_cache_config_replaces_the_last_and_leaves_the_rest_open(scheme, variable):
    variable("TENSORKEEP_CACHE_DISK_DIR", "/scratch")
    configure(scheme, cache=CacheConfig(max_staleness=5))
    configure(scheme, cache=CacheConfig(max_bytes=0))
    assert store(scheme).settings.cache == CacheConfig(max_bytes=0, disk_dir="/scratch")
    configure(scheme, cache=CacheConfig(disk_dir=None))
    assert store(scheme).settings.cache == CacheConfig()


def test_a_store_lasts_until_its_own_settings_change(scheme, variable):
    first = store(scheme)
    variable("UNRELATED", "1")
    configure(f"{scheme}://other", token="t")
    assert store(scheme) is first
    configure(scheme, token="t")
    assert store(scheme) is not first


def test_aliases_share_their_settings_and_their_store(register, tmp_path, monkeypatch):
    table = replace(memory.OPS, init=init, aliases=("usual", "other"))
    for name in table.aliases:
        fs.register(name, table)
    (tmp_path / "settings.toml").write_text('["other://bucket"]\nworkers = 9')
    monkeypatch.setenv("TENSORKEEP_CONFIG", str(tmp_path / "settings.toml"))
    monkeypatch.setenv("TENSORKEEP_OTHER_TOKEN", "t")
    configure("usual", endpoint="one")
    configure("other://bucket", part_size=7)
    assert store("other") is store("usual")
    expected = {"workers": 9, "token": "t", "endpoint": "one", "part_size": 7}
    assert store("other").settings.options == expected
    configure("other", endpoint=None)
    assert store("usual").handle["endpoint"] is None
    assert store(register(table)).settings.options == {}


def test_gcs_is_another_spelling_of_gs(gcs_server):
    configure("gs://aliased", cache={"max_staleness": 7})
    fs.write_bytes("gs://aliased/a", b"data")
    assert store("gcs", "aliased/a").settings.cache.max_staleness == 7
    assert fs.glob("gcs://aliased/*") == ["gcs://aliased/a"]
    with pytest.raises(ValueError, match=r"aliased/a.*itself"):
        fs.rename("gs://aliased/a", "gcs://aliased/a", overwrite=True)


def test_a_folder_with_accents_works_in_an_ascii_locale(config_file, tmp_path):
    config_file('[cache]\ndisk_dir = "caf\xe9"')
    program = "from tensorkeep.filesystem.config.settings import *; import os\n"
    program += "os.mkdir(disk_cache_dir('memory://'))"
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", program], env=os.environ | ascii_locale, check=True)
    assert "caf\xe9".encode() in os.listdir(os.fsencode(tmp_path))


def test_a_python_that_cannot_pass_calls_to_children_says_so(scheme, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="do not inherit"):
        patch.setattr("multiprocessing.current_process", object)
        configure(scheme, token="t")
    assert store(scheme).handle["token"] == "t"


def test_tensorflows_variables_set_the_gcs_cache(monkeypatch):
    monkeypatch.setenv("GCS_READ_CACHE_BLOCK_SIZE_MB", "16")
    monkeypatch.setenv("GCS_READ_CACHE_MAX_SIZE_MB", "64")
    monkeypatch.setenv("GCS_STAT_CACHE_MAX_AGE", "5")
    expected = CacheConfig(block_size="16MiB", max_bytes="64MiB", max_staleness=5)
    assert settings_for("gs", "gs://bucket").cache == expected
    assert settings_for("memory", "memory://bucket").cache == CacheConfig()


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        *(("token", "0123", "0123"), ("part_size", "64MiB", 64 * MIB), ("timeout", "2m", 120.0)),
        *(("verify", "No", False), ("mode", "FAST", "fast"), ("home", "/a", Path("/a"))),
        *(("verify", "on", True), ("part_size", "0100", 100), ("timeout", "-1", -1.0)),
        *(("part_size", "1.5G", 1536 * MIB), ("workers", "0.5", 0.5), ("timeout", "inf", math.inf)),
        *(("extra", '{"a": "b"}', {"a": "b"}), ("workers", "9", 9), ("client", "1", "1")),
    ],
)
def test_text_reaches_the_plugin_with_the_type_that_it_wants(scheme, variable, name, text, value):
    variable(f"TENSORKEEP_*_{name.upper()}", text)
    received = store(scheme).handle[name]
    assert (received, type(received)) == (value, type(value))


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"endpont": "x"}, r"\bendpoint\?"),
        ({"endpont": None}, r"\bendpoint\?"),
        ({"block_size": 1}, r"\bcache\.block_size\?"),
        ({"cache": {"max_byte": 1}}, r"\bcache\.max_bytes\?"),
        ({"cache": True}, "cache.*CacheConfig.*bool"),
        ({"cache": {"block_size": 8, "max_bytes": 4}}, "at least 8"),
        ({"retry": RetryPolicy(stall_timeout=0)}, "more than 0"),
        ({"mode": "fsat"}, r"\bfast\?"),
        ({"part_size": 1.5}, "whole number"),
        ({"token": 53243}, "must be text"),
    ],
    ids=str,
)
def test_a_mistaken_call_is_explained_and_changes_nothing(scheme, options, advice):
    with pytest.raises(ValueError, match=advice) as refusal:
        configure(scheme, verify=False, **options)
    assert f"configure('{scheme}')" in str(refusal.value) and "53243" not in str(refusal.value)
    assert store(scheme).settings.options == {}


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("TENSORKEEP_*_ENDPONT", "x", r"\bendpoint\?"),
        ("TENSORKEEP_*_VERIFY", "maybe", "true or false"),
        ("TENSORKEEP_*_PART_SIZE", "2", "at least 5"),
        ("TENSORKEEP_CACHE_MAX_SIZE", "1", r"\bTENSORKEEP_CACHE_MAX_BYTES\?"),
        ("TENSORKEEP_CAHCE_DISK_DIR", "/x", r"\bTENSORKEEP_CACHE_DISK_DIR\?"),
        ("TENSORKEEP_RETRY_DEADLINE", "-1", r"least.* 0\b"),
        ("TENSORKEEP_CONFIG", "/no/such/file.toml", "cannot be read"),
        ("ACME_BLOCK_MB", "lots", r"\bsize\b"),
    ],
)
def test_a_mistaken_variable_is_named(scheme, variable, name, text, advice):
    variable(name, text)
    with pytest.raises(ValueError, match=advice) as refusal:
        fs.exists(f"{scheme}://bucket/key")
    assert name.replace("*", scheme.upper()) in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("[cahce]\nmax_bytes = 1", r"\bcache\?"),
        ("max_bytes = 1", r"\bcache\.max_bytes\?"),
        ("[acme]\nendpont = 'x'", r"\bendpoint\?"),
        ("[acme.cache]\nblock_size = '4 MiBs'", r"\bMiB\?"),
        ("[cache]\nblock_size = 4MiB", "line 2"),
        ('[cache]\ndisk_dir = "C:\\Users\\me"', "line 2.*single quotes"),
        ("[cache]\nblock_size = \u201c4MiB\u201d", "line 2.*straight quotes"),
    ],
)
def test_a_mistake_in_the_file_is_named(scheme, config_file, text, advice):
    config_file(text)
    with pytest.raises(ValueError, match=f"settings.toml.*{advice}"):
        store(scheme)


@pytest.mark.parametrize("folder", ["café", "€uro", "½§°"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_file_saved_on_windows(scheme, config_file, tmp_path, encoding, folder):
    config_file(f"[acme]\ncache.disk_dir = '{folder}'\n", encoding, newline="\r\n")
    assert store(scheme).settings.cache.disk_dir == str(tmp_path / folder)


def test_objects_reach_the_plugin_as_they_are_and_scalars_as_builtins(scheme):
    extra, client = {"retries": 3}, object()
    configure(scheme, extra=extra, client=client, part_size=np.int64(7), token=Path("a"), verify=0)
    received = store(scheme).handle
    assert received["extra"] is extra and received["client"] is client
    assert repr([received[name] for name in ("part_size", "token", "verify")]) == "[7, 'a', False]"


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CONFIG_HOME is Linux's")
def test_the_users_own_file_is_found(scheme, tmp_path, monkeypatch):
    (tmp_path / "tensorkeep").mkdir()
    (tmp_path / "tensorkeep/config.toml").write_text("[retry]\ndeadline = '5m'")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert store(scheme).retry.deadline == 300


def test_a_required_option_is_asked_for(register):
    with pytest.raises(ValueError, match=r"option database.*configure\("):
        store(register(replace(memory.OPS, init=lambda database: None)))


def test_the_report_gives_sources_and_neither_it_nor_the_log_a_secret(scheme, variable, caplog):
    caplog.set_level(logging.DEBUG, "tensorkeep")
    variable("TENSORKEEP_*_TOKEN", "s3cret")
    configure(scheme, endpoint="http://me:s3cret@host", extra={"Authorization": "s3cret"})
    report = {name: rest for name, *rest in describe(f"{scheme}://bucket")}
    assert report["token"] == ["***", f"the variable TENSORKEEP_{scheme.upper()}_TOKEN"]
    assert report["cache.max_bytes"] == [256 * MIB, "the default"]
    assert "s3cret" not in f"{report} {store(scheme).settings} {caplog.text}"
    assert scheme in caplog.text


def test_the_report_shows_a_path_unless_it_is_a_secret(register):
    def init(folder=Path("/srv/data"), key_file=Path("/srv/key")):
        return folder, key_file

    report = describe(f"{register(replace(memory.OPS, init=init))}://bucket")
    assert [value for _, value, _ in report[:2]] == ["/srv/data", "***"]


CHILDREN = """
import multiprocessing, os, subprocess, sys, threading
import tensorkeep
from tensorkeep.filesystem.config import settings_for

def child(method, generations):
    settings = settings_for("gs", "gs://bucket/key")
    assert (settings.options["token"], settings.cache.max_bytes) == ("s3" + "cret", 4096)
    assert "s3" + "cret" not in f"{os.environ} {sys.orig_argv}"
    if method != "fork":
        try:
            settings_for("gs", "gs://locked/key")
        except ValueError as error:
            assert "cannot be pickled" in str(error)
        else:
            raise AssertionError("It ran without its token")
    if generations:
        start(method, generations - 1)

def start(method, generations):
    process = multiprocessing.get_context(method).Process(target=child, args=(method, generations))
    process.start()
    process.join()
    assert process.exitcode == 0

if __name__ == "__main__":
    tensorkeep.configure("gs", token="s3" + "cret")
    tensorkeep.configure("gs://bucket", cache={"max_bytes": "4KiB"})
    tensorkeep.configure("gs://locked", token=threading.Lock())
    start(sys.argv[1], 1)
"""


@pytest.mark.parametrize(
    "method", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.interop)]
)
def test_children_and_grandchildren_inherit_calls(tmp_path, method):
    (tmp_path / "main.py").write_text(CHILDREN)
    assert subprocess.call([sys.executable, tmp_path / "main.py", method], env=os.environ) == 0


def test_calls_and_metrics_lose_nothing_under_threads(scheme):
    def work(number):
        for round_number in range(30):
            configure(f"{scheme}://b{number}", part_size=5 + round_number)
            fs.write_bytes(f"{scheme}://b{number}/key", b"abc")
            assert store(scheme, f"b{number}/key").handle["part_size"] == 5 + round_number

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert tensorkeep.metrics()[scheme]["bytes_written"] == 4 * 30 * 3
