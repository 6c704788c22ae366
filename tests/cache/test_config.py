import dataclasses
import datetime
import math
import os
import pickle

import pytest

from tensorkeep import CacheConfig
from tests.support.internals import ExpiringMap

MIB = 1 << 20


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        *((text, 64 * MIB) for text in ("64MiB", " 64 mib\r", "64M", "64Mi", "64\xa0MiB")),
        *((number, 64 * MIB) for number in (67108864, "67108864", "67,108,864", "67_108_864")),
        *(("64 mb", 64_000_000), ("1.5G", 1536 * MIB), (".5kB", 500), (2e9, 2_000_000_000)),
        *(("1e6", 1_000_000), ("0", 0), ("512 bytes", 512)),
    ],
)
def test_sizes(typed, size):
    assert CacheConfig(disk_max_bytes=typed).disk_max_bytes == size


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        *(("30s", 30), ("30", 30), (0.5, 0.5), ("500 ms", 0.5), ("1.5 Minutes", 90)),
        *(("1h30m", 5400), (datetime.timedelta(days=1), 86400), ("inf", math.inf)),
    ],
)
def test_durations(typed, seconds):
    assert CacheConfig(max_staleness=typed).max_staleness == seconds


@pytest.mark.parametrize(
    ("field", "value", "advice"),
    [
        ("max_bytes", "64 MiBs", r"\bMiB\?"),
        ("max_bytes", "1,5G", r"\bsize\b"),
        ("max_bytes", "1.5", "whole number"),
        ("max_bytes", "inf", "finite"),
        ("max_bytes", True, r"\bsize\b"),
        ("max_bytes", "9" * 100_000, r"\bsize\b"),
        ("block_size", "-1MiB", r"least.* 0\b"),
        ("max_staleness", math.nan, "duration"),
        ("max_staleness", "1 30", "duration"),
        ("max_staleness", "30 secnds", r"\bseconds\?"),
        ("disk_dir", "gs://bucket", "local folder"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_impossible_value_names_its_field(field, value, advice):
    with pytest.raises(ValueError, match=f"{field}=.*{advice}"):
        CacheConfig(**{field: value})


def test_a_size_that_is_left_out_makes_way():
    assert CacheConfig(max_bytes="1MiB").block_size == MIB // 4
    assert CacheConfig(block_size="512MiB").max_bytes == 2048 * MIB
    with pytest.raises(ValueError, match="at least 8"):
        CacheConfig(block_size=8, max_bytes=7)


def test_it_is_a_plain_value():
    config = CacheConfig(block_size="4MiB", disk_dir="~/blocks")
    assert config.disk_dir == os.path.expanduser("~/blocks")
    assert pickle.loads(pickle.dumps(config)) == config
    assert dataclasses.replace(config, max_staleness="1m").block_size == 4 * MIB


def test_remembered_results_are_bounded_and_expire():
    now = [0]
    results = ExpiringMap(2, clock=lambda: now[0])
    for key in "abc":
        results.refresh(key, key.upper)
        results.get("a", 10)
    now[0] = 10
    assert [results.get(key, 10) for key in "abc"] == ["A", None, "C"]
    assert results.get("a", 9.9) is None
