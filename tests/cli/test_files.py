"""`tensorkeep ls`, `cat`, `cp` and `rm`."""

import os

import pytest

from tensorkeep import filesystem as fs
from tests.support.stores import read_tree, write_tree
from tests.support.web import WebServer

FILES = {"a1.txt": b"one", "a10.txt": b"ten", "a2.txt": b"", "sub/a1.txt": b"\0\xff\r\n\x1b"}


@pytest.fixture
def tree(root):
    write_tree(root, FILES)
    return root


def test_ls(cli, tree):
    assert cli("ls", tree).lines == ["a1.txt", "a2.txt", "a10.txt", "sub/"]
    assert cli("ls", "-r", tree).lines[-2:] == ["sub/", "sub/a1.txt"]
    assert cli("ls", f"{tree}/**/a1.*").lines == [f"{tree}/a1.txt", f"{tree}/sub/a1.txt"]
    assert cli("ls", "-l", tree).lines[0].startswith("3 B")
    entries = cli("ls", tree, "--json").json["entries"]
    assert [(it["type"], it["bytes"]) for it in entries[-2:]] == [("file", 3), ("directory", None)]
    assert entries[0]["uri"] == f"{tree}/a1.txt"
    assert f"{tree}/none" in cli("ls", f"{tree}/none", status=2).err


def test_cat_gives_the_exact_bytes(cli, tree):
    fs.write_bytes(f"{tree}/large", large := os.urandom(5 * 65536 + (1 << 20)))
    outcome = cli("cat", f"{tree}/sub/a1.txt", f"{tree}/a?.txt", f"{tree}/large", f"{tree}/a1.txt")
    assert outcome.data == FILES["sub/a1.txt"] + b"one" + large + b"one"
    assert "directory" in cli("cat", f"{tree}/a1.txt", tree, status=2).err


def test_a_query_string_is_no_pattern_and_its_secret_stays_hidden(cli, tmp_path):
    with WebServer() as server:
        server.files["/w.bin?token=hunter2"] = b"data"
        outcome = cli("cp", f"{server.url}/w.bin?token=hunter2", tmp_path, "--json")
        err = cli("cat", f"{server.url}/gone?token=hunter2", status=2).err
    assert read_tree(tmp_path) == {"w.bin": b"data"}
    assert "No such file" in err and "hunter2" not in outcome.out + err


def test_cp_names_its_copies_as_cp_does(cli, tree, tmp_path):
    out = tmp_path / "out"
    assert cli("cp", "-r", tree, out, "--json").json["file_count"] == len(FILES)
    assert read_tree(out) == FILES
    cli("cp", "-r", out / "sub", f"{tree}/sub")
    cli("cp", out / "a10.txt", f"{tree}/a1.txt")
    cli("cp", f"{out}/a?.txt", f"{tree}/new/")
    added = {"sub/sub/a1.txt": FILES["sub/a1.txt"], "new/a1.txt": b"one", "new/a2.txt": b""}
    assert read_tree(tree) == FILES | added | {"a1.txt": b"ten"}


def test_cp_of_a_directory_s_contents(cli, tmp_path):
    write_tree(tmp_path, {"from/a": b"1", "to/b": b"2"})
    cli("cp", "-r", f"{tmp_path}/from/.", tmp_path / "to")
    assert read_tree(tmp_path / "to") == {"a": b"1", "b": b"2"}


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("cp @/a1.txt @/sub @/new/", "add -r"),
        ("cp @/a1.txt @/*.none @/new/", "Nothing matches"),
        ("cp -r @ @/sub", "inside itself"),
        ("cp @/a1.txt @", "onto or inside itself"),
        ("cp @/a*.txt @/new", "end it in '/'"),
        ("cp @/**/a1.txt @/new/", "would both become"),
        ("cp -n @/a2.txt @/a1.txt @/sub", "leave out --no-clobber"),
        ("cp @/a1.txt", "needs a source and a destination"),
        ("rm @/a1.txt @/sub", "add -r"),
        ("rm @/a1.txt @/*.none", "Nothing matches"),
        ("rm @/a1.txt @/none", "No such"),
        ("rm -r @/a1.txt/", "Not a directory"),
        ("rm", "needs a URI"),
    ],
)
def test_a_refusal_changes_nothing(cli, tree, arguments, complaint):
    words = [word.replace("@", tree) for word in arguments.split()]
    assert complaint in cli(*words, status=2).err
    assert read_tree(tree) == FILES


def test_a_name_that_exists_is_not_a_pattern(cli, root):
    write_tree(root, {"w[0]": b"literal", "w0": b"other", "*": b"star"})
    assert cli("cat", f"{root}/w[0]").data == b"literal"
    cli("rm", f"{root}/w[0]", f"{root}/*")
    assert read_tree(root) == {"w0": b"other"}


def test_rm(cli, tree):
    assert cli("rm", f"{tree}/a?.txt", "--dry-run").out.count("Would delete") == 2
    assert read_tree(tree) == FILES
    cli("rm", f"{tree}/a?.txt", f"{tree}/a1.txt")
    assert sorted(read_tree(tree)) == ["a10.txt", "sub/a1.txt"]
    assert cli("rm", "-r", f"{tree}/**", "--json").json["uris"] == [
        f"{tree}/a10.txt",
        f"{tree}/sub",
    ]
    assert read_tree(tree) == {}


def test_rm_deletes_links_and_not_what_they_lead_to(cli, tmp_path):
    write_tree(tmp_path, {"kept/file": b"1"})
    (tmp_path / "link").symlink_to("kept")
    (tmp_path / "broken").symlink_to("nowhere")
    cli("rm", "-r", f"{tmp_path}/link/", tmp_path / "broken")
    assert os.listdir(tmp_path) == ["kept"] and read_tree(tmp_path) == {"kept/file": b"1"}


def test_rm_spares_what_nobody_means_to_delete(cli, tmp_path, memory_root, monkeypatch):
    write_tree(tmp_path, {"home/file": b"1", "work/~/a": b"2"})
    write_tree(memory_root, FILES)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    for vital in (".", "..", tmp_path / "home", memory_root.removesuffix("/root")):
        assert "Refusing" in cli("rm", "-r", vital, status=2).err
    cli("rm", "-r", "*")
    assert read_tree(tmp_path) == {"home/file": b"1"} and read_tree(memory_root) == FILES


@pytest.mark.parametrize("key", ["../escaped", "sub/../../escaped", "/escaped"])
def test_cp_never_writes_outside_its_destination(cli, memory_root, tmp_path, key):
    write_tree(memory_root, {key: b"x"})
    for source in (memory_root, f"{memory_root}/*"):
        cli("cp", "-r", source, f"{tmp_path}/a/out/", status=2)
    assert os.listdir(tmp_path) == []


def test_cp_does_not_follow_a_link_in_its_destination(cli, memory_root, tmp_path):
    write_tree(memory_root, {"sub/file": b"new"})
    write_tree(tmp_path, {"outside/file": b"old", "out/other": b""})
    (tmp_path / "out/sub").symlink_to(tmp_path / "outside")
    cli("cp", "-r", f"{memory_root}/*", tmp_path / "out", status=2)
    assert read_tree(tmp_path / "outside") == {"file": b"old"}
