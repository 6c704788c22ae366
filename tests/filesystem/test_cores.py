"""Defaults follow the cores that the process can really use."""

import os
from dataclasses import replace

import pytest

from tests.support.internals import OPS, cores, locate

V1 = "4:memory:/job\n3:cpu,cpuacct:/job\n"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "250000 100000\n"}, [3]),
        ("0::/\n", {"cpu.max": "max 100000\n"}, []),
        ("0::/pod/a:b\n", {"pod/a:b/cpu.max": "800 100", "pod/cpu.max": "50 100"}, [8, 1]),
        (V1, {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, [4]),
        (V1, {"cpu/job/cpu.cfs_quota_us": "-1\n", "cpu/job/cpu.cfs_period_us": "100000\n"}, []),
        ("", {}, []),
    ],
)
def test_quotas_of_control_groups(tmp_path, membership, files, expected):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cores.quotas(tmp_path / "membership", tmp_path)) == expected


@pytest.mark.parametrize(
    ("local", "quotas", "expected"),
    [(True, [], 12), (True, [64, 5], 5), (True, [1], 2), (False, [1], 16)],
)
def test_a_local_store_gets_no_more_threads_than_cores(
    register, monkeypatch, local, quotas, expected
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(12)), raising=False)
    monkeypatch.setattr(cores, "_own_quotas", lambda: quotas)
    declared = replace(OPS.capabilities, local=local, concurrency=16)
    scheme = register(replace(OPS, capabilities=declared))
    assert locate(f"{scheme}://a").capabilities.concurrency == expected
