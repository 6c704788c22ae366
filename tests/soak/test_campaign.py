"""A slice of `make soak`, and proof that it can fail."""

import re
import subprocess
import sys

import pytest

IMPOSSIBLE = "No order of the calls allows: "


def soak(options):
    """In a process of its own, since it forks."""
    command = [sys.executable, "-m", "tests.soak", *options.split()]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("backend", "faults"),
    [("local", 80), ("gcs", 350), pytest.param("minio", 450, marks=pytest.mark.interop)],
)
def test_faults_lose_nothing(backend, faults):
    result = soak(f"--backends {backend} --faults {faults}")
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) faults, 0 violations", result.stdout)[1]) >= faults
    assert re.search(r"save_step: ok +[1-9]", result.stdout)


@pytest.mark.parametrize(
    ("flaw", "subject", "verdict"),
    [
        ("skips_checksums", "file", "Nothing explains: .* load.* AssertionError"),
        ("takes_errors_for_absence", "folder", IMPOSSIBLE + ".*(NotFound|Corrupt|overwrite=False)"),
        ("deletes_before_committing", "folder", IMPOSSIBLE + ".* load.* CorruptCheckpointError"),
        ("ignores_conditions", "run", IMPOSSIBLE + "|Nothing explains"),
        ("frees_shared_shards", "run", "restore.* CorruptCheckpointError|Passing over"),
        ("collects_nothing", "run", "Dead data remains"),
        ("hangs", "folder", "A worker hangs"),
    ],
)
def test_a_broken_product_is_caught(flaw, subject, verdict):
    result = soak(f"--backends local --subjects {subject} --sabotage {flaw}")
    assert result.returncode == 1
    assert re.search(verdict, result.stdout), result.stdout + result.stderr
