"""The mounts and denials that other tests rely on are the hazards that they are meant to be."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.mounts import denied, unprivileged_command


def test_two_hosts_share_files_but_not_folder_locks(share):
    (share.first / "file").write_text("shared")
    assert (share.second / "file").read_text() == "shared"
    folders = [os.open(host, os.O_RDONLY) for host in (share.first, share.second)]
    for folder in folders:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    for folder in folders:
        os.close(folder)


def test_a_caching_host_remembers_a_missing_name(cached_share):
    assert not (cached_share.second / "file").exists()
    (cached_share.first / "file").touch()
    assert not (cached_share.second / "file").exists()


def test_a_small_disk_fills(disk_of):
    with pytest.raises(OSError) as caught:
        (disk_of(1 << 20) / "file").write_bytes(bytes(2 << 20))
    assert caught.value.errno == errno.ENOSPC


def test_a_denial_binds_threads_and_programs_and_then_ends(tmp_path):
    (file := tmp_path / "file").touch()
    with denied(file), ThreadPoolExecutor() as pool:
        assert isinstance(pool.submit(file.read_bytes).exception(), PermissionError)
        assert subprocess.run(unprivileged_command("cat", file), capture_output=True).returncode
    assert file.read_bytes() == b""


@pytest.mark.usefixtures("share")  # For its skip.
def test_a_killed_test_leaves_nothing_mounted(tmp_path):
    code = f"""
import os
from tests.support.mounts import two_hosts
with two_hosts({str(tmp_path)!r}):
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    while any(os.path.ismount(tmp_path / host) for host in ("first", "second")):
        time.sleep(0.05)
