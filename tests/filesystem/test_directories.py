import os

import pytest

from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults
from tests.support.internals import check_below_root, locate
from tests.support.stores import read_tree, write_tree

FILES = {"top": b"1", "a/one": b"22", "a/b/two": b"", "ab/three": b"333"}


@pytest.fixture
def tree(root):
    write_tree(root, FILES)
    fs.mkdir(f"{root}/empty")
    return root


def test_listing(tree):
    assert fs.listdir(tree) == ["a", "ab", "empty", "top"]
    assert fs.listdir(f"{tree}/a/") == ["b", "one"]
    assert fs.listdir(f"{tree}/empty") == []
    assert [fs.isdir(f"{tree}/{name}") for name in ("a", "empty", "top", "to")] == [1, 1, 0, 0]
    assert fs.stat(f"{tree}/a").is_directory
    assert fs.stat(f"{tree}/a/one").size == 2


def test_a_listing_is_never_stale(tree):
    assert "new" not in fs.listdir(tree)
    assert not fs.exists(f"{tree}/new")
    fs.write_bytes(f"{Faults().mount(tree)}/new", b"")  # As another client would.
    assert "new" in fs.listdir(tree)
    assert fs.exists(f"{tree}/new")


@pytest.mark.parametrize(
    ("call", "name", "kind"),
    [
        (fs.listdir, "no", FileNotFoundError),
        (fs.listdir, "top", NotADirectoryError),
        (fs.rmtree, "no", FileNotFoundError),
        (fs.rmtree, "top", NotADirectoryError),
        (fs.mkdir, "a", FileExistsError),
        (fs.mkdir, "top", FileExistsError),
        (fs.mkdir, "no/new", FileNotFoundError),
        (fs.mkdir, "top/new", NotADirectoryError),
        (fs.makedirs, "top", FileExistsError),
        (fs.makedirs, "top/new/deep", NotADirectoryError),
        (lambda uri: fs.makedirs(uri, exist_ok=False), "empty", FileExistsError),
    ],
)
def test_errors_are_alike_everywhere(tree, call, name, kind):
    with pytest.raises(kind):
        call(f"{tree}/{name}")
    assert read_tree(tree) == FILES


def test_makedirs(root):
    for _ in range(2):
        fs.makedirs(f"{root}/a/b")
    fs.rmtree(f"{root}/a/b")
    assert list(fs.walk(root)) == [(root, ["a"], []), (f"{root}/a", [], [])]


def test_walk(tree):
    top_down = [
        (tree, ["a", "ab", "empty"], ["top"]),
        (f"{tree}/a", ["b"], ["one"]),
        (f"{tree}/a/b", [], ["two"]),
        (f"{tree}/ab", [], ["three"]),
        (f"{tree}/empty", [], []),
    ]
    assert list(fs.walk(tree)) == top_down
    assert list(fs.walk(tree, topdown=False)) == [top_down[i] for i in (2, 1, 3, 4, 0)]
    assert list(fs.walk(f"{tree}/no")) == []
    seen = []
    for directory, directories, _ in fs.walk(tree):
        seen.append(directory)
        directories[:] = [name for name in directories if name == "ab"]
    assert seen == [tree, f"{tree}/ab"]


def test_walk_raises_or_reports_a_denial(memory_root):
    write_tree(memory_root, FILES)
    faults, errors = Faults(), []
    uri = faults.mount(memory_root)
    faults.before(PermissionError("Denied"), slot="list", path="*/a/")
    with pytest.raises(PermissionError):
        list(fs.walk(uri))
    assert [step[0] for step in fs.walk(uri, onerror=errors.append)] == [uri, f"{uri}/ab"]
    assert [error.filename for error in errors] == [f"{uri}/a"]


def test_rmtree_spares_neighbours_with_the_same_prefix(tree):
    fs.rmtree(f"{tree}/a")
    assert fs.listdir(tree) == ["ab", "empty", "top"]
    fs.rmtree(f"{tree}/")
    assert not fs.exists(tree)


def test_rmtree_lists_once(gcs_root):
    write_tree(gcs_root, FILES)
    faults = Faults()
    fs.rmtree(faults.mount(gcs_root))
    assert not fs.exists(gcs_root)
    assert [call.slot for call in faults.calls].count("list") == 1


def test_links_are_never_followed(tmp_path):
    write_tree(tmp_path, {"precious/file": b"keep", "tree/file": b""})
    os.symlink(tmp_path / "precious", tmp_path / "tree/link")
    os.symlink(tmp_path / "nowhere", tmp_path / "tree/broken")
    assert [step[1:] for step in fs.walk(tmp_path / "tree")] == [(["link"], ["broken", "file"])]
    with pytest.raises(NotADirectoryError, match="symbolic link"):
        fs.rmtree(f"{tmp_path}/tree/link/")
    fs.rmtree(tmp_path / "tree")
    assert read_tree(tmp_path) == {"precious/file": b"keep"}


def test_rmtree_takes_unfinished_files_too(local_root):
    file = fs.open(f"{local_root}/sub/unfinished", "w")
    fs.rmtree(local_root)
    with pytest.raises(OSError, match=r"\bdeleted\b.*commit"):
        file.close()
    assert not os.path.exists(local_root)


@pytest.mark.parametrize("uri", ["memory://", "memory:///", "file://"])
def test_an_empty_name_never_removes_a_whole_store(uri, memory_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for root in (memory_root, tmp_path):
        write_tree(root, FILES)
    for remove in (fs.rmtree, lambda source: fs.rename(source, f"{memory_root}-moved")):
        with pytest.raises(ValueError, match="whole store"):
            remove(uri)
    assert read_tree(memory_root) == read_tree(tmp_path) == FILES


@pytest.mark.parametrize("path", ["/", "//"])
def test_the_root_of_the_disk_counts_as_a_whole_store(path):
    with pytest.raises(ValueError, match="whole store"):
        check_below_root(locate(path))
