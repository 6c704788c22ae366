"""Standing between this process and the kernel."""

import contextlib
import os
import socket
from unittest import mock

FILE_CALLS = (
    *("open", "stat", "lstat", "fstat", "scandir", "pread", "preadv", "writev", "pwritev"),
    *("fsync", "mkdir", "rmdir", "link", "rename", "replace", "unlink", "utime", "listdir"),
)
SOCKET_CALLS = ("send", "sendall", "sendmsg", "recv_into")


@contextlib.contextmanager
def intercepted(handle):
    """Have `handle(name, proceed, arguments)` make each call, by calling `proceed()`."""

    def wrap(name, real):
        return lambda *args, **options: handle(name, lambda: real(*args, **options), args)

    with contextlib.ExitStack() as stack:
        for owner, names in ((os, FILE_CALLS), (socket.socket, SOCKET_CALLS)):
            for name in names:
                stack.enter_context(
                    mock.patch.object(owner, name, wrap(name, getattr(owner, name)))
                )
        yield
