"""Files that are not ours: originals behind links, pipes, and files that others write in place."""

import contextlib
import os
import shutil
import socket

import numpy as np
import pytest

import tensorkeep
from tensorkeep import filesystem as fs
from tests.support.internals import locate


def state(number):
    return {"frozen": np.arange(1000.0), "w": np.full(9, number)}


def save_step(root, number, **options):
    manager = tensorkeep.CheckpointManager(root, keep_last=1, **options)
    manager.save(number, state(number))


def restore(root):
    return tensorkeep.CheckpointManager(root).restore().state


def rewind(root, number):
    tensorkeep.CheckpointManager(root).save(1, state(number), rewind=True)


KINDS = {
    "folder": (lambda root, n: tensorkeep.save(root, state(n)), tensorkeep.load),
    "file": (
        lambda root, n: tensorkeep.save(root / "w.safetensors", state(n)),
        lambda root: tensorkeep.load(root / "w.safetensors"),
    ),
    "export": (
        lambda root, n: tensorkeep.save(root, state(n), format="huggingface"),
        tensorkeep.load,
    ),
    "run": (save_step, restore),
    "incremental run": (lambda root, n: save_step(root, n, incremental=True), restore),
    "rewind": (rewind, restore),
}


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("kind", KINDS)
def test_a_save_into_a_copy_made_of_links_spares_the_original(tmp_path, kind, link):
    (save, load), original, copy = KINDS[kind], tmp_path / "original", tmp_path / "copy"
    save(original, 1)
    before = contents(original)
    shutil.copytree(original, copy, copy_function=link)
    if kind == "export":
        with pytest.raises(FileExistsError):
            save(copy, 2)
    else:
        save(copy, 2)
        assert load(copy)["w"][0] == 2
    assert contents(original) == before


@pytest.mark.parametrize("kind", ["folder", "file", "run"])
def test_a_save_onto_a_broken_link_is_refused(tmp_path, kind):
    (save, _), original, copy = KINDS[kind], tmp_path / "original", tmp_path / "copy"
    save(original, 1)
    shutil.copytree(original, copy, copy_function=os.symlink)
    for path in contents(original):
        path.unlink()
    with pytest.raises(OSError, match=r"link.*original"):
        save(copy, 2)
    assert not contents(original)


def make_socket(path):
    with socket.socket(socket.AF_UNIX) as server, contextlib.chdir(path.parent):
        server.bind(path.name)


@pytest.mark.parametrize("make", [os.mkfifo, make_socket, lambda p: p.symlink_to(os.devnull)])
@pytest.mark.parametrize("kind", ["folder", "file", "export", "incremental run"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_special_file_in_any_place_is_refused_and_never_opened(tmp_path, monkeypatch, kind, make):
    def open_no_special(path, flags, *args, real=os.open, **options):
        assert os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path), path
        return real(path, flags, *args, **options)

    (save, load), original = KINDS[kind], tmp_path / "original"
    save(original, 1)
    monkeypatch.setattr(os, "open", open_no_special)
    for number, path in enumerate(contents(original)):
        copy = shutil.copytree(original, tmp_path / str(number))
        (special := copy / path.relative_to(original)).unlink()
        make(special)
        with pytest.raises((OSError, tensorkeep.CorruptCheckpointError)) as caught:
            load(copy)
        assert not isinstance(caught.value, FileNotFoundError)
        with contextlib.suppress(OSError):
            save(copy, 2)
            assert load(copy)["w"][0] == 2


def test_a_pipe_that_takes_a_files_place_after_its_stat_is_not_waited_for(tmp_path):

    fs.write_bytes(file := tmp_path / "file", b"old")
    seen = fs.stat(file)
    file.unlink()
    os.mkfifo(file)
    with pytest.raises(fs.FileChangedError):
        locate(file).open(seen)


@pytest.mark.parametrize("has_grown_before", [False, True])
def test_a_longer_rewrite_with_the_same_end_is_no_append(tmp_path, has_grown_before):
    (path := tmp_path / "file").write_bytes(b"a" * 200_000 + bytes(10_000))
    with fs.open(path, "rb") as file:
        if has_grown_before:
            with path.open("ab") as log:
                log.write(b"more")
        assert file.read(10) == b"a" * 10
        path.write_bytes(b"b" * 200_000 + bytes(20_000))
        with pytest.raises(fs.FileChangedError):
            file.read()


def test_a_log_that_keeps_growing_is_read_as_it_was_opened(tmp_path):
    (path := tmp_path / "log").write_bytes(data := os.urandom(200_000))
    parts = []
    with fs.open(path, "rb") as file, path.open("ab", buffering=0) as log:
        while part := file.read(30_001):
            parts.append(part)
            log.write(b"line\n")
    assert b"".join(parts) == data


@pytest.mark.parametrize("rows", [100, 110])
def test_tensors_never_come_from_a_file_that_was_rewritten(tmp_path, rows):
    table = np.zeros((110, 1024), "f4")
    np.save(path := tmp_path / "table.npy", table[:100])
    os.utime(path, ns=(1, 1))
    with tensorkeep.open_checkpoint(path) as checkpoint:
        (lazy,) = checkpoint.values()
        assert not lazy[0].any()
        table[50] = 1
        np.save(path, table[:rows])
        with pytest.raises(fs.FileChangedError):
            lazy[50]
