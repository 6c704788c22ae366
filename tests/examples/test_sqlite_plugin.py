"""The example plugin, installed and used as a stranger's package would be."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tensorkeep import filesystem as fs

EXAMPLE = Path(__file__).parents[2] / "examples/tensorkeep-sqlite"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python, away from the example's sources, with the example installed."""
    home = tmp_path_factory.mktemp("sqlite")
    path = os.pathsep.join([str(home / "site"), os.environ["PYTHONPATH"]])
    environment = os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def python(*arguments):
        command = [sys.executable, *arguments]
        run = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        return run.stdout

    offline = ["--no-index", "--no-build-isolation", "--no-deps", "--disable-pip-version-check"]
    python("-m", "pip", "install", *offline, "--target", "site", EXAMPLE)
    (home / "test_sqlite.py").write_text((EXAMPLE / "test_sqlite.py").read_text())
    return python


def test_it_is_as_short_as_the_guide_says():
    assert len((EXAMPLE / "tensorkeep_sqlite.py").read_text().splitlines()) < 150


def test_it_passes_the_suite_and_its_gaps_are_visible_skips(python):
    report = python("-m", "pytest", "-q", "-rs", "test_sqlite.py")
    assert int(re.search(r"(\d+) passed", report)[1]) > 35
    assert set(re.findall(r"sqlite:// does not declare (\w+)", report)) == {
        *("real_directories", "copy", "rename", "list_uploads"),
        *("new_appendable_file", "new_read_only_memory_region"),
    }


def test_a_checkpoint_saved_by_one_process_loads_in_another(python):
    start = "import numpy, tensorkeep; uri = 'sqlite://run/final'; "
    python("-c", start + "tensorkeep.save(uri, {'w': numpy.arange(1_000_000), 'step': 7})")
    shown = python(
        "-c", start + "state = tensorkeep.load(uri); print(state['w'].sum(), state['step'])"
    )
    assert shown.split() == ["499999500000", "7"]


def test_the_guide_names_every_slot_and_capability():
    guide = (EXAMPLE.parents[1] / "docs/plugins.md").read_text()
    tables = (fs.FilesystemOps, fs.RandomAccessFileOps, fs.WritableFileOps, fs.Capabilities)
    names = [field.name for table in tables for field in dataclasses.fields(table)]
    assert [name for name in names if not re.search(rf"[`.]{name}[`(.]", guide)] == []
