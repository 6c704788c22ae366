"""What a worker is not allowed to do: by its role in the store, or by the mode of a folder."""

import contextlib
import errno
import os
from pathlib import Path

from tensorkeep.testing import Faults

SAVE, DELETION, UPLOADS = "denied save", "denied deletion", "denied upload listing"
READ_ONLY = "read-only folder"
_SLOTS = {
    SAVE: ("new_writable_file", "write_file", "copy", "rename", "create_dir"),
    DELETION: ("delete", "delete_many", "delete_dir", "abort_upload"),
    UPLOADS: ("list_uploads",),
}
KINDS = tuple(_SLOTS)


class Role:
    """A layer that refuses some ops, as a bucket's policy does. It starts by allowing all."""

    def __init__(self, journal):
        self._journal, self._faults = journal, Faults()
        self.layer, self.allow_all = self._faults.layer, self._faults.reset

    def deny(self, kind, only=""):
        """Refuse the ops of this kind, on every path that contains `only`."""

        def refuse(call):
            paths = call.args[0] if call.slot == "delete_many" else [call.path]
            if any(only in path for path in paths):
                self._journal.note("fault", kind=kind)
                raise PermissionError(errno.EACCES, f"Injected: {kind}")

        self._faults.before(refuse, slot=_SLOTS[kind])


@contextlib.contextmanager
def read_only_folder(top, random, journal):
    """Makes `top`, or a folder in it, read-only for every worker, as `chmod a-w` does."""
    with contextlib.suppress(FileNotFoundError):
        folder = random.choice([Path(top), *sorted(Path(top).glob("[!.]*/"))])
        os.stat(folder)
        journal.note("fault", kind=READ_ONLY)
        folder.chmod(0o555)
    yield
    make_writable(top)


def make_writable(top):
    """Undoes `read_only_folder`, even for a worker that was killed or a folder that was moved."""
    for folder, _, _ in os.walk(top):
        with contextlib.suppress(FileNotFoundError):
            os.chmod(folder, 0o755)
