import glob

import pytest

from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults
from tests.support.stores import write_tree

NAMES = ["a.txt", ".b.txt", "ab", "d/a.txt", "d/e/a.txt", "d/e/f/c", "d2/ab", "r[1]/x", "o[pen"]
PATTERNS = [
    *("*", "*.txt", "?b", "[ad]*", "[!a]*", "*/", "*/a*", "*/e", "*/e/", "d*/*/a.txt", "no/*"),
    *("**/a.txt", "**/*", "**/e/**/c", "d/**/*.txt", "**/*/", "**.txt", "*/**/a.txt", "**/**/c"),
    *("r[[]1]/*", "r[[]1]", "r[1]/*", "o[pen", "o[p*", "a.txt", "a.txt/", "d/", "no", "a.txt/*"),
]


def test_it_agrees_with_pythons_glob(root, tmp_path):
    for place in (root, tmp_path / "model"):
        write_tree(place, dict.fromkeys(NAMES, b""))
        fs.mkdir(f"{place}/empty")
    options = {"root_dir": tmp_path / "model", "recursive": True, "include_hidden": True}
    for pattern in PATTERNS:
        expected = sorted({f"{root}/{name}" for name in glob.glob(pattern, **options)})
        assert fs.glob(f"{root}/{pattern}") == expected, pattern
    assert fs.glob(f"{root}/d/**") == fs.glob(f"{root}/d/**/*")
    assert fs.glob([f"{root}/a*", f"{root}/?b"]) == [f"{root}/a.txt", f"{root}/ab"]


def test_a_relative_pattern_gives_relative_paths(tmp_path, monkeypatch):
    write_tree(tmp_path, dict.fromkeys(NAMES, b""))
    monkeypatch.chdir(tmp_path / "d")
    assert fs.glob("*/*.txt") == ["e/a.txt"]
    assert fs.glob("../a?") == ["../ab"]


def test_the_literal_prefix_goes_to_the_server(gcs_server):
    for step in range(10_000):
        gcs_server.put(f"bucket/run/step_{step}", b"")
    assert len(fs.glob("gs://bucket/run/step_99*")) == 111
    assert [request.query["prefix"] for request in gcs_server.requests] == ["run/step_99"]


def test_a_listing_error_is_raised(memory_root):
    write_tree(memory_root, dict.fromkeys(NAMES, b""))
    faults = Faults()
    uri = faults.mount(memory_root)
    faults.before(PermissionError("Denied"), slot="list", path="*/d2/*")
    with pytest.raises(PermissionError, match="d2"):
        fs.glob(f"{uri}/*/a*")
