"""The storage that real jobs have: several hosts on one share, a full disk, denied permissions."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tensorkeep.process.threads import end_idle_helpers

_CACHE_SECONDS = 600
_DAC_OVERRIDE, _DAC_READ_SEARCH, _FOWNER = 1 << 1, 1 << 2, 1 << 3
_CAPABILITY_VERSION_3 = 0x20080522


class Share(NamedTuple):
    """One folder, as its file server and two hosts see it."""

    server: Path
    first: Path
    second: Path


@contextlib.contextmanager
def two_hosts(scratch, *, cached=False):
    """A `Share` of two FUSE mounts below `scratch`, or a skip where they cannot be had.

    The kernel keeps each mount's locks and caches apart, as two hosts would on NFS or Lustre.
    With `cached`, a mount remembers attributes and missing names for longer than any test lasts.
    """
    share = Share(*(Path(scratch, name) for name in Share._fields))
    share.server.mkdir(parents=True)
    seconds = _CACHE_SECONDS if cached else 0
    options = ",".join(f"{cache}_timeout={seconds}" for cache in ("attr", "entry", "negative"))
    command = ["bindfs", "--no-allow-other", "-o", options, share.server]
    with _mounted(command, share.first), _mounted(command, share.second):
        yield share


@contextlib.contextmanager
def small_disk(folder, size):
    """`folder` as a filesystem of `size` bytes, or a skip where that cannot be had."""
    with _mounted(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs"], Path(folder)):
        yield Path(folder)


@contextlib.contextmanager
def unprivileged():
    """Makes file modes bind even root, in this thread and the threads and forks that it starts.

    A new program gets root's privileges back, so start it with `unprivileged_command`.
    """
    if os.geteuid() != 0:
        yield
        return
    if sys.platform != "linux":
        pytest.skip("File modes do not bind root, and only Linux can change that")
    libc = ctypes.CDLL(None, use_errno=True)
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()

    def call(function):
        end_idle_helpers()  # Each thread keeps the capabilities that it started with.
        if function(header, sets):
            raise OSError(ctypes.get_errno(), f"{function.__name__} failed")

    call(libc.capget)
    effective = sets[0]
    sets[0] &= ~(_DAC_OVERRIDE | _DAC_READ_SEARCH | _FOWNER)
    call(libc.capset)
    try:
        yield
    finally:
        sets[0] = effective
        call(libc.capset)


def unprivileged_command(*words):
    """The command line `words`, such that file modes bind it even if root runs it."""
    if os.geteuid() != 0:
        return list(words)
    if not shutil.which("setpriv"):
        pytest.skip("File modes do not bind root, and setpriv is not installed")
    return ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner", *words]


@contextlib.contextmanager
def denied(path, mode=0):
    """Gives `path` this mode for a while, and makes it bind: 0 denies all, 0o555 denies changes."""
    before = os.stat(path).st_mode
    os.chmod(path, mode)
    try:
        with unprivileged():
            yield
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.chmod(path, before)


@pytest.fixture
def share(tmp_path):
    with two_hosts(tmp_path / "share") as share:
        yield share


@pytest.fixture
def cached_share(tmp_path):
    with two_hosts(tmp_path / "cached-share", cached=True) as share:
        yield share


@pytest.fixture
def disk_of(tmp_path):
    """Call it with a size in bytes, for the path of a filesystem that holds no more."""
    with contextlib.ExitStack() as stack:
        yield lambda size: stack.enter_context(small_disk(tmp_path / f"disk-{size}", size))


# Unmounts "$0" once the process "$1" says so, or has died: a killed test leaves nothing mounted.
_KEEPER = """
until read -t 1 _; do [ $? -gt 128 ] && kill -0 "$1" || break; done
umount -l "$0" || fusermount -uz "$0"
"""


@contextlib.contextmanager
def _mounted(command, point):
    if sys.platform != "linux" or not shutil.which(command[0]):
        pytest.skip(f"Mounting needs Linux and {command[0]}")
    point.mkdir(parents=True)
    keeper = subprocess.Popen(
        ["bash", "-c", _KEEPER, point, str(os.getpid())],
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        result = subprocess.run([*command, point], capture_output=True, text=True)
        if result.returncode:
            pytest.skip(f"{command[0]} cannot mount here: {result.stderr.strip()}")
        yield
    finally:
        keeper.communicate(b"\n")
