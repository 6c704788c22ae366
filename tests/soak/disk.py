"""What a folder could hold after a power cut, if only what was synced is sure to last.

It trusts a filesystem no further than POSIX does. A file's bytes last once that file is synced, a
name once its directory is, and nothing else is ordered, even within one directory.
"""

import os
import posix
import stat
import threading
from pathlib import Path

# No reader sees staged files or locks, so they would only multiply the states.
_HIDDEN = (".tensorkeep-partial", ".tensorkeep-lock")


class Disk:
    """Watches `root` through `handle`, for `intercepted`. What is there at first is durable."""

    def __init__(self, root, *, skipped_sync=None):
        self.survivors = set()
        """Each tree that a power cut could have left so far, as pairs of a path and its bytes."""
        self.syncs = []
        """The path that each sync was for, which ends in a slash for a directory."""
        self._skipped_sync, self._lock = skipped_sync, threading.Lock()
        self._pins, self._paths = {}, {}
        self._now = {}
        """The bytes of each file, under its inode, and the inode under each (directory, name)."""
        self._root, self._root_path = posix.stat(root).st_ino, str(root)
        self._look()
        self._durable = dict(self._now)

    def handle(self, name, proceed, arguments):
        with self._lock:
            self.survivors |= self.after_power_cut()
            return self._sync(*arguments) if name == "fsync" else proceed()

    def after_power_cut(self):
        """With all unsynced changes lost, all kept, and each one alone lost or alone kept."""
        self._look()
        now, durable = self._now, self._durable
        unsynced = [key for key in now if now[key] != durable.get(key)]
        states = [durable, now]
        states += [now | {key: durable.get(key)} for key in unsynced]
        states += [durable | {key: now[key]} for key in unsynced]
        return {frozenset(self._tree(state, self._root, "")) for state in states}

    def close(self):
        for fd in self._pins.values():
            os.close(fd)

    def _sync(self, fd):
        inode = posix.fstat(fd).st_ino
        if inode not in self._paths:  # A directory above the root.
            return
        if len(self.syncs) != self._skipped_sync:
            owned = [key for key in self._now if inode == (key[0] if type(key) is tuple else key)]
            self._durable.update({key: self._now[key] for key in owned})
        self.syncs.append(self._paths[inode])

    def _look(self):
        self._now.update({key: None for key in self._now if type(key) is tuple})
        self._visit("")

    def _visit(self, path):
        whole = f"{self._root_path}/{path}"
        status = posix.stat(whole)
        if status.st_ino not in self._pins:  # Held open, so that no inode is used twice.
            self._pins[status.st_ino] = posix.open(whole, os.O_RDONLY)
        if stat.S_ISDIR(status.st_mode):
            folder = path and f"{path}/"
            self._paths[status.st_ino] = folder or "./"
            for name in posix.listdir(whole):
                self._now[status.st_ino, name] = self._visit(folder + name)
        else:
            self._paths[status.st_ino] = path
            self._now[status.st_ino] = posix.pread(self._pins[status.st_ino], status.st_size, 0)
        return status.st_ino

    def _tree(self, state, directory, folder):
        for key, inode in state.items():
            if (
                type(key) is tuple
                and key[0] == directory
                and inode
                and not key[1].endswith(_HIDDEN)
            ):
                if self._paths[inode].endswith("/"):
                    yield f"{folder}{key[1]}/", None
                    yield from self._tree(state, inode, f"{folder}{key[1]}/")
                else:
                    yield folder + key[1], state.get(inode) or b""


def reboot(tree, root: Path):
    """Make `tree` real."""
    root.mkdir()
    for path, data in sorted(tree):
        if data is None:
            (root / path).mkdir()
        else:
            (root / path).write_bytes(data)
