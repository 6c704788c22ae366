"""A write that `gc` on another host gives up is cancelled, and never "not found"."""

import errno

import pytest

from tensorkeep import filesystem as fs
from tests.support.internals import locate


def test_a_commit_is_cancelled_once_another_host_has_aborted_it(share):
    fs.write_bytes(share.first / "file", b"old")
    other_host = locate(share.second)
    with pytest.raises(OSError) as caught, fs.open(share.first / "file", "wb") as file:
        file.write(b"new")
        [upload] = other_host.uploads()
        other_host.abort_upload(upload)
    assert caught.value.errno == errno.ECANCELED
    assert fs.read_bytes(share.first / "file") == b"old"
