import os
import random
from dataclasses import replace

import pytest

from tensorkeep import configure
from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults
from tests.support.internals import locate, transfer
from tests.support.internals import plugins_memory as memory
from tests.support.stores import read_tree, write_tree

FILES = {"one": b"1", "sub/two": b"22", "sub/deep/none": b""}
both = pytest.mark.parametrize("operation", [fs.copy, fs.rename])


@pytest.fixture(params=["same store", "to disk", "from disk"])
def ends(root, tmp_path, request):
    other = root if request.param == "same store" else tmp_path / "other"
    places = f"{root}/a", f"{other}/b"
    return places[::-1] if request.param == "from disk" else places


@both
def test_a_tree(ends, operation):
    source, target = ends
    write_tree(source, FILES)
    fs.mkdir(f"{source}/empty")
    operation(source, target)
    assert read_tree(target) == FILES
    assert fs.listdir(f"{target}/empty") == []
    assert fs.exists(source) == (operation is fs.copy)


@both
def test_overwriting_must_be_asked_for(ends, operation):
    source, target = ends
    write_tree(source, FILES)
    write_tree(target, {"one": b"old", "sub/two": b"old", "kept": b"kept"})
    for name in ("/one", ""):
        with pytest.raises(FileExistsError) as caught:
            operation(source + name, target + name)
        assert caught.value.filename == target + name
    operation(f"{source}/one", f"{target}/one", overwrite=True)
    assert fs.exists(f"{source}/one") == (operation is fs.copy)
    operation(source, target, overwrite=True)
    assert read_tree(target) == FILES | {"kept": b"kept"}


@both
def test_impossible_requests_change_nothing(root, operation):
    write_tree(root, FILES)
    for source, target, kind in [
        ("no", "new/name", FileNotFoundError),
        ("one", "sub", IsADirectoryError),
        ("one", "new/", IsADirectoryError),
        ("sub", "one", NotADirectoryError),
        ("one", "one", ValueError),
        ("sub", "sub/inside", ValueError),
    ]:
        with pytest.raises(kind):
            operation(f"{root}/{source}", f"{root}/{target}", overwrite=True)
    assert read_tree(root) == FILES
    assert fs.listdir(root) == ["one", "sub"]


def test_a_tree_merges_into_its_parent_unless_it_would_overwrite_itself(root):
    files = {"a/x": b"1", "a/a/x": b"2"}
    write_tree(root, files)
    with pytest.raises(ValueError, match="would write inside"):
        fs.rename(f"{root}/a", root, overwrite=True)
    assert read_tree(root) == files
    fs.rename(f"{root}/a/a", root, overwrite=True)
    assert read_tree(root) == {"a/x": b"1", "x": b"2"}


def test_a_pipe_stops_a_copy_instead_of_hanging_it(tmp_path, memory_root):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match=r"\btree\b.*\bpipe\b"):
        fs.copy(tmp_path, memory_root)


def test_the_server_copies_by_itself(gcs_server, gcs_root):
    write_tree(f"{gcs_root}/a", FILES)
    gcs_server.reset()
    fs.copy(f"{gcs_root}/a", f"{gcs_root}/b")
    assert not {"read", "upload"} & {request.operation for request in gcs_server.requests}
    assert read_tree(f"{gcs_root}/b") == FILES


@pytest.mark.parametrize("size", [0, 100, 200, 201, 400, 1234])
def test_a_large_file_moves_in_windows_and_reports_progress(register, tmp_path, size):
    limits = replace(memory.OPS.capabilities, request_size=100, concurrency=2)
    source = f"{register(replace(memory.OPS, capabilities=limits))}://large"
    data, reports = random.Random(size).randbytes(size), []
    fs.write_bytes(source, data)
    ends = locate(source), locate(tmp_path / "copy")
    transfer.copy_many([ends], overwrite=False, progress=lambda *pair: reports.append(pair))
    assert (tmp_path / "copy").read_bytes() == data
    assert reports == sorted(reports)
    assert (reports[0], reports[-1]) == ((0, size), (size, size))
    assert len(reports) > size // 200


def test_no_crash_in_a_move_loses_a_file(memory_root):
    faults = Faults()
    uri = faults.mount(memory_root)
    write_tree(f"{memory_root}/a", FILES)
    for crash in faults.crash_everywhere(lambda: fs.rename(f"{uri}/a", f"{uri}/b")):
        assert FILES in (read_tree(f"{memory_root}/a"), read_tree(f"{memory_root}/b")), crash
        fs.rmtree(memory_root)
        write_tree(f"{memory_root}/a", FILES)


@pytest.mark.parametrize("name", ["", "/one"])
def test_a_source_that_changes_during_a_move_is_kept(memory_root, tmp_path, name):
    write_tree(memory_root, {"one": b"1"})
    faults = Faults()
    target = faults.mount(tmp_path / "target")
    faults.after(lambda call: write_tree(memory_root, {"one": b"2"}), slot="commit")
    with pytest.raises(fs.FileChangedError, match="nothing was deleted"):
        fs.rename(memory_root + name, target)
    assert read_tree(memory_root) == {"one": b"2"}


@pytest.mark.parametrize("name", ["", "/one"])
def test_moving_onto_itself_by_another_name_loses_nothing(root, name):
    write_tree(root, FILES)
    with pytest.raises(ValueError, match="same place"):
        fs.rename(root + name, Faults().mount(root) + name, overwrite=True)
    assert read_tree(root) == FILES


@both
@pytest.mark.parametrize("key", ["../out", "a/../../out", "..", "/out", "a//b", "./a", "../dir/"])
def test_no_key_leads_out_of_the_destination(memory_root, tmp_path, operation, key):
    write_tree(memory_root, {"fine": b""})
    (fs.makedirs if key.endswith("/") else lambda uri: fs.write_bytes(uri, b""))(
        f"{memory_root}/{key}"
    )
    with pytest.raises(ValueError, match=r"\bsafe\b.*target"):
        operation(memory_root, tmp_path / "target")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("key", ["link/file", "file link"])
def test_no_link_leads_out_of_the_destination(memory_root, tmp_path, key):
    write_tree(memory_root, {key: b"new"})
    write_tree(tmp_path, {"outside/file": b"old", "target/other": b""})
    os.symlink(tmp_path / "outside", tmp_path / "target/link")
    os.symlink(tmp_path / "outside/file", tmp_path / "target/file link")
    with pytest.raises(ValueError, match="symbolic link"):
        fs.copy(memory_root, tmp_path / "target", overwrite=True)
    assert read_tree(tmp_path / "outside") == {"file": b"old"}


def test_a_name_that_is_both_file_and_directory_is_refused_by_a_disk(memory_root, tmp_path):
    write_tree(memory_root, {"a": b"", "a/b": b""})
    with pytest.raises(NotADirectoryError, match=r"\bboth\b.*file.*directory"):
        fs.copy(memory_root, tmp_path / "target")
    assert os.listdir(tmp_path) == []


def test_moving_links_copies_what_they_lead_to_and_deletes_only_them(tmp_path, memory_root):
    write_tree(tmp_path, {"blobs/x": b"blob", "tree/plain": b"plain"})
    os.symlink("../blobs/x", tmp_path / "tree/file")
    os.symlink("../blobs", tmp_path / "tree/dir")
    fs.rename(tmp_path / "tree", memory_root)
    assert read_tree(memory_root) == {"plain": b"plain", "file": b"blob", "dir/x": b"blob"}
    assert read_tree(tmp_path) == {"blobs/x": b"blob"}


@pytest.mark.parametrize("scheme", ["file", "local"])
@pytest.mark.parametrize("merging", [False, True])
def test_a_tree_moves_with_a_link_to_one_of_its_own_files(tmp_path, scheme, merging):
    write_tree(tmp_path, {"tree/a": b"a"})
    os.symlink("a", tmp_path / "tree/z")
    if merging:
        fs.mkdir(tmp_path / "new")
    fs.rename(f"{scheme}://{tmp_path}/tree", f"{scheme}://{tmp_path}/new", overwrite=True)
    assert read_tree(tmp_path) == {"new/a": b"a", "new/z": b"a"}


def test_a_circular_link_stops_a_copy_before_it_starts(tmp_path, memory_root):
    write_tree(tmp_path, FILES)
    os.symlink(".", tmp_path / "loop")
    with pytest.raises(OSError, match="symbolic links"):
        fs.copy(tmp_path, memory_root)
    assert not fs.exists(memory_root)


def test_a_prefix_with_settings_of_its_own_is_still_inside_its_tree(memory_root):
    files = {"a": b"outer", "sub/a": b"inner"}
    write_tree(memory_root, files)
    configure(f"{memory_root}/sub", retry={"deadline": 1})
    with pytest.raises(ValueError, match="inside itself"):
        fs.rename(memory_root, f"{memory_root}/sub", overwrite=True)
    assert read_tree(memory_root) == files


@both
def test_a_final_slash_chooses_the_directory_over_a_file_of_that_name(memory_root, operation):
    write_tree(memory_root, {"a": b"file", "a/x": b"inside"})
    with pytest.raises(IsADirectoryError):
        fs.remove(f"{memory_root}/a/")
    operation(f"{memory_root}/a/", f"{memory_root}/b")
    assert read_tree(f"{memory_root}/b") == {"x": b"inside"}
    assert fs.read_bytes(f"{memory_root}/a") == b"file"
