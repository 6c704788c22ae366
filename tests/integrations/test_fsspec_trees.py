"""Copying, moving and removing many files through fsspec."""

import os

import pytest

import tensorkeep
from tensorkeep import filesystem as files
from tensorkeep.integrations import fsspec_filesystem
from tensorkeep.testing import Faults
from tests.integrations.test_fsspec import split
from tests.support.stores import read_tree, write_tree

TREE = {"one": b"1", "two": b"2", "sub/three": b"3"}
each_way_to_name_a_tree = pytest.mark.parametrize(
    ("pattern", "options"), [("/", {}), ("/*", {}), ("/", {"maxdepth": 5})]
)


@pytest.mark.parametrize(
    ("source", "target", "options", "expected"),
    [
        ("a/x", "b", {}, {"b": b"x", "a/sub/y": b"y"}),
        ("a", "b", {"recursive": True}, {"b/x": b"x", "b/sub/y": b"y"}),
        ("a/*", "b/", {}, {"b/x": b"x", "a/sub/y": b"y"}),
        ("a", "b/", {"recursive": True, "maxdepth": 1}, {"b/x": b"x", "a/sub/y": b"y"}),
        ("a", "a/in", {"recursive": True}, {"a/in/x": b"x", "a/in/sub/y": b"y"}),
    ],
)
def test_a_move_deletes_only_what_it_has_moved(root, source, target, options, expected):
    filesystem, path = split(root)
    write_tree(root, {"a/x": b"x", "a/sub/y": b"y"})
    filesystem.mv(f"{path}/{source}", f"{path}/{target}", **options)
    assert read_tree(root) == expected
    assert filesystem.isdir(f"{path}/a") == any(name.startswith("a/") for name in expected)


def test_a_move_that_cannot_be_done_moves_nothing(root):
    filesystem, path = split(root)
    write_tree(root, tree := {"a/x": b"1", "b/x": b"2"})
    with pytest.raises(ValueError, match="replace one another"):
        filesystem.mv([f"{path}/a/x", f"{path}/b/x"], f"{path}/c/")
    with pytest.raises(IsADirectoryError, match="recursive=True"):
        filesystem.mv(f"{path}/a", f"{path}/c")
    assert read_tree(root) == tree


def test_a_move_of_listed_pairs_takes_a_directorys_files_along(root):
    filesystem, path = split(root)
    write_tree(root, tree := {"a/x": b"x", "a/sub/y": b"y", "z": b"z"})
    pairs = [f"{path}/z", f"{path}/a"], [f"{path}/c", f"{path}/b"]
    with pytest.raises(IsADirectoryError, match="recursive=True"):
        filesystem.mv(*pairs)
    assert read_tree(root) == tree
    filesystem.mv(*pairs, recursive=True)
    assert read_tree(root) == {"b/x": b"x", "b/sub/y": b"y", "c": b"z"}


def test_a_move_sees_through_two_spellings_of_one_target(tmp_path):
    write_tree(tmp_path, tree := {"a": b"1", "b": b"2"})
    sources, targets = [f"{tmp_path}/a", f"{tmp_path}/b"], [f"{tmp_path}/c", f"{tmp_path}/./c"]
    with pytest.raises(ValueError, match="replace one another"):
        fsspec_filesystem("file").mv(sources, targets)
    assert read_tree(tmp_path) == tree


def test_moving_a_link_leaves_what_it_leads_to(tmp_path):
    write_tree(tmp_path, {"real/x": b"x"})
    (tmp_path / "link").symlink_to(tmp_path / "real")
    fsspec_filesystem("file").mv(f"{tmp_path}/link", f"{tmp_path}/moved", recursive=True)
    assert sorted(files.listdir(tmp_path)) == ["moved", "real"]
    assert (tmp_path / "moved/x").read_bytes() == (tmp_path / "real/x").read_bytes() == b"x"


@each_way_to_name_a_tree
def test_no_crash_in_a_move_splits_a_tree(memory_root, pattern, options):
    faults = Faults()
    filesystem, path = split(faults.mount(memory_root))
    write_tree(f"{memory_root}/a", TREE)

    def move():
        filesystem.mv(f"{path}/a{pattern}", f"{path}/b/", recursive=True, **options)

    for crash in faults.crash_everywhere(move):
        assert TREE in (read_tree(f"{memory_root}/a"), read_tree(f"{memory_root}/b")), crash
        files.rmtree(memory_root)
        write_tree(f"{memory_root}/a", TREE)


@each_way_to_name_a_tree
def test_a_move_that_is_denied_halfway_leaves_a_checkpoint(gcs_server, gcs_root, pattern, options):
    filesystem, path = split(gcs_root)
    tensorkeep.save(f"{gcs_root}/a", {"step": 1})
    write_tree(f"{gcs_root}/a", TREE)
    before = read_tree(f"{gcs_root}/a")
    gcs_server.inject("error", on="rewrite", status=403, skip=1, times=None)
    with pytest.raises(PermissionError):
        filesystem.mv(f"{path}/a{pattern}", f"{path}/b/", recursive=True, **options)
    gcs_server.reset()
    assert read_tree(f"{gcs_root}/a") == before
    assert tensorkeep.load(f"{gcs_root}/a") == {"step": 1}


def test_a_file_that_changes_during_a_move_keeps_all_in_place(memory_root):
    faults = Faults()
    filesystem, path = split(faults.mount(memory_root))
    write_tree(f"{memory_root}/a", TREE)
    faults.after(
        lambda call: write_tree(memory_root, {"a/two": b"new"}),
        slot=["commit", "write_file", "copy"],
        nth=len(TREE),
    )
    with pytest.raises(files.FileChangedError, match="nothing was deleted"):
        filesystem.mv(f"{path}/a/*", f"{path}/b/", recursive=True)
    assert read_tree(f"{memory_root}/a") == TREE | {"two": b"new"}


def test_a_disk_moves_a_tree_to_a_new_name_in_one_step(tmp_path):
    write_tree(tmp_path / "a", TREE)
    inode = (tmp_path / "a").stat().st_ino
    fsspec_filesystem("file").mv(tmp_path / "a", tmp_path / "b", recursive=True)
    assert (tmp_path / "b").stat().st_ino == inode


@each_way_to_name_a_tree
@pytest.mark.parametrize("merging", [False, True])
def test_links_in_a_tree_move_as_links(tmp_path, pattern, options, merging):
    write_tree(tmp_path, {"run/a": b"a", "outside/x": b"x"})
    links = {"z": "a", "chain": "z", "broken": "nothing", "step": "../outside"}
    for name, leads_to in links.items():
        (tmp_path / "run" / name).symlink_to(leads_to)
    if merging:
        (tmp_path / "new").mkdir()
    filesystem = fsspec_filesystem("file")
    filesystem.mv(f"{tmp_path}/run{pattern}", f"{tmp_path}/new/", recursive=True, **options)
    assert {name: os.readlink(tmp_path / "new" / name) for name in links} == links
    assert (tmp_path / "new/chain").read_bytes() == b"a"
    assert read_tree(tmp_path / "outside") == {"x": b"x"}
    assert not list(tmp_path.glob("run/*"))


def test_a_store_that_cannot_rename_copies_what_a_link_leads_to(fsspec_root):
    filesystem, path = split(fsspec_root)
    write_tree(path, {"run/a": b"a"})
    os.symlink("a", f"{path}/run/z")
    filesystem.mv(f"{path}/run/*", f"{path}/new/", recursive=True)
    assert read_tree(path) == {"new/a": b"a", "new/z": b"a"}


def test_a_move_does_not_write_through_a_link(tmp_path):
    write_tree(tmp_path, {"a/x": b"1", "a/y": b"2", "b/other": b"", "blob": b"blob"})
    (tmp_path / "b/y").symlink_to("../blob")
    before = read_tree(tmp_path)
    with pytest.raises(ValueError, match="symbolic link"):
        fsspec_filesystem("file").mv(f"{tmp_path}/a/*", f"{tmp_path}/b/")
    assert read_tree(tmp_path) == before


def test_a_move_onto_itself_through_a_link_loses_nothing(tmp_path):
    write_tree(tmp_path / "a", TREE)
    (tmp_path / "b").symlink_to("a")
    with pytest.raises(files.FileChangedError):
        fsspec_filesystem("file").mv(f"{tmp_path}/a/*", f"{tmp_path}/b/", recursive=True)
    assert read_tree(tmp_path / "a") == TREE


@pytest.mark.parametrize("name", ["run", "run/step"])
@pytest.mark.parametrize("maxdepth", [None, 5])
def test_removing_stops_at_a_link(tmp_path, name, maxdepth):
    write_tree(tmp_path, {"run/a": b"a", "outside/x": b"x"})
    (tmp_path / "run/step").symlink_to("../outside")
    fsspec_filesystem("file").rm(f"{tmp_path}/{name}", recursive=True, maxdepth=maxdepth)
    assert not (tmp_path / "run/step").is_symlink()
    assert read_tree(tmp_path / "outside") == {"x": b"x"}


@pytest.mark.parametrize("name", ["a/", "*/"])
@pytest.mark.parametrize("maxdepth", [None, 5])
def test_a_final_slash_removes_only_directories(memory_root, name, maxdepth):
    filesystem, path = split(memory_root)
    write_tree(memory_root, {"a": b"file", "a/x": b"inside", "b": b"plain"})
    with pytest.raises(NotADirectoryError):
        filesystem.rm(f"{path}/b/", recursive=True, maxdepth=maxdepth)
    with pytest.raises(IsADirectoryError):
        filesystem.rm_file(f"{path}/a/")
    filesystem.rm(f"{path}/{name}", recursive=True, maxdepth=maxdepth)
    assert read_tree(memory_root) == {"a": b"file", "b": b"plain"}


@pytest.mark.parametrize("method", ["mv", "copy", "get"])
@pytest.mark.parametrize("merging", [False, True])
def test_a_final_slash_takes_the_directory_and_not_the_file(memory_root, tmp_path, method, merging):
    filesystem, path = split(memory_root)
    write_tree(memory_root, {"a": b"file", "a/x": b"inside"})
    target = f"{tmp_path if method == 'get' else memory_root}/z"
    if merging:
        files.makedirs(target)
    getattr(filesystem, method)(f"{path}/a/", f"{target}/", recursive=True)
    assert files.stat(target).is_directory
    assert read_tree(target) == {"x": b"inside"}
    assert files.read_bytes(f"{memory_root}/a") == b"file"
    assert files.exists(f"{memory_root}/a/x") == (method != "mv")


def test_a_final_slash_counts_in_listed_pairs(memory_root):
    filesystem, path = split(memory_root)
    write_tree(memory_root, {"a": b"file", "a/x": b"inside"})
    filesystem.mv([f"{path}/a/"], [f"{path}/z/"], recursive=True)
    assert read_tree(memory_root) == {"a": b"file", "z/x": b"inside"}


@pytest.mark.parametrize("method", ["copy", "get", "put"])
@pytest.mark.parametrize("name", ["run", "run/*", "latest"])
def test_a_copy_takes_the_files_of_a_linked_directory_once(tmp_path, method, name):
    write_tree(tmp_path, {"run/a": b"a", "outside/sub/x": b"x"})
    (tmp_path / "run/step").symlink_to("../outside")
    (tmp_path / "latest").symlink_to("run")
    options = {"mode": "create"} if method == "put" else {}  # Refuses a second copy.
    copy = getattr(fsspec_filesystem("file"), method)
    copy(f"{tmp_path}/{name}", f"{tmp_path}/new", recursive=True, **options)
    assert read_tree(tmp_path / "new") == {"a": b"a", "step/sub/x": b"x"}
    assert not (tmp_path / "new/step").is_symlink()
