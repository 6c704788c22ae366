"""The lock that makes checking a file's version and replacing the file one step, on any host.

It rests only on what the file server decides: `mkdir`, `rename`, and an `rmdir` that fails unless
the folder is empty. `flock` would not do, since NFS, Lustre and FUSE grant it to every host.

The lock of `name` is the folder `.name.tensorkeep-lock` beside it. A writer whose bytes are in a
staged file, which has a name that nobody else will ever use, does this:

1. It makes the folder, after waiting until there is none.
2. It moves its staged file in, and lists the folder. It holds the lock if that file is alone.
3. It checks its condition, past the mount's caches.
4. It renames the file out of the folder onto `name`, which commits and unlocks in one step.
5. It removes the empty folder.

A waiter that sees the same file in the folder for a while breaks the lock, by moving that file
back out to its staged name. This is why the protocol is safe:

- There is one holder. Of two files in the folder, the one that came later is not alone when its
  writer looks. A folder with a file in it cannot be removed, and is never renamed. So it does no
  harm if `mkdir` has two winners, or if a writer stalls in step 1 and enters a successor's folder.
- A holder whose lock was broken cannot commit, since the source of its rename is gone. The server
  lets either that rename or the breaker's succeed. The holder starts again at step 1.
- A breaker moves one file by its unique name, so a second breaker, however late, cannot remove a
  successor. Anyone may remove an empty folder.
- Breaking is therefore safe at any instant, and time decides only how soon it happens. The waiter
  measures that on its own clock. No state lives in the process, so Ctrl-C, a fork or a signal
  handler can at worst leave a lock for the next call to break.
- A call that NFS sent twice can report failure after it worked. Each step takes that as a reason to
  look at where the file is, or to start again.

A new file is published with `link` where there are hard links, since that fails if the name is
taken. So a write that has no condition and replaces nothing needs no lock.

A delete renames the file to the lock's own name, and unlinks it there. The server refuses that
rename while the folder exists, so a delete never falls between a holder's steps 3 and 4. It holds
nothing, and needs no free space. Whoever finds a file under the lock's name may unlink it.

A move has no staged file. It holds the locks of both names with empty folders as its tokens, and
spells both paths through these, so that they lead nowhere once a lock is broken.

Where a mount imitates `rename` by copying, as some do for buckets, breaking a lock cannot stop a
copy that has begun, and so one host at a time may write.
"""

import contextlib
import errno
import itertools
import os
import random
import stat
import time
from collections.abc import Callable, Sequence

from tensorkeep import filesystem as fs

from . import lookup
from .staging import lock_path, staged_stem, staging_path, write_id
from .system import NO_ROOM, UNSUPPORTED, cannot_commit, ignoring, opened

_PATIENCE_SECONDS = 2.0
# A holder in this process may be the very code that our signal handler has interrupted.
_PATIENCE_WITH_OURSELVES_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 0.05
_MOST_FAILURES = 50
_UNREADABLE = "/"  # Stands for the tokens in a folder that we may not list.
_NOT_THERE = {*lookup.GONE, errno.ENOTDIR}
_OCCUPIED = {errno.EEXIST, errno.ENOTEMPTY, errno.EISDIR}
_DENIED = {errno.EACCES, errno.EPERM}

_jitter = random.SystemRandom()
_our_tokens: set[str] = set()
"""The tokens of this process, or of the one that it was forked from. Only a hint for waiters."""


class _Lost(Exception):
    """The lock was not won, or has been broken."""


class Lock:
    """The lock of the file `target`."""

    def __init__(self, target: str) -> None:
        self.path = lock_path(target)
        self._directory = self.path.rpartition("/")[0]
        self._losses = self._failures = 0

    def hold(self, token: str, action: Callable[[str], object]) -> None:
        """Call `action` with the path that the staged file `token` has inside the lock.

        The action's last step must depend on that path. If it fails because the lock was broken,
        it is called again. Raises `FileNotFoundError` if the token is neither here nor there.
        """
        name = token.rpartition("/")[2]
        inside = f"{self.path}/{name}"
        _our_tokens.add(write_id(name))
        try:
            while True:
                try:
                    self._make_folder()
                    self._enter(token, inside)
                    action(inside)
                except BaseException as error:
                    if not self._withdraw(token, inside, error):
                        raise
                else:
                    self._remove_folder()
                    return
                self._losses += 1
                _pause(0.001 * self._losses)
        finally:
            _our_tokens.discard(write_id(name))

    def delete_file(self, path: str) -> None:
        """Delete the file at `path`, at an instant when nobody holds this lock."""
        while True:
            try:
                os.rename(path, self.path)
            except OSError as error:
                if error.errno in lookup.GONE:
                    if self.clear_remains():  # A rename that was sent twice has moved it anyway.
                        return
                    raise
                # Mounts differ in how they say that the folder is in the way.
                if error.errno not in _OCCUPIED and not lookup.exists(self.path):
                    break
                self.wait_until_free()
            else:
                self.clear_remains()
                return
        # The disk is full, or the mount cannot rename. Then nobody can commit either.
        os.unlink(path)

    def wait_until_free(self) -> None:
        """Return once the lock has been seen to be free, breaking it if its holder takes long."""
        seen: list[str] = []
        since = time.monotonic()
        while tokens := self._holders():
            if tokens != seen:
                seen, since = tokens, time.monotonic()
            waited = time.monotonic() - since
            is_ours = _our_tokens.issuperset(map(write_id, tokens))
            patience = _PATIENCE_WITH_OURSELVES_SECONDS if is_ours else _PATIENCE_SECONDS
            # On a slow server, two writers must not take turns to break each other's lock for ever.
            if waited > patience * (1 + self._losses):
                self._evict(tokens)
            _pause(0.001 + waited / 4)
        self.clear()

    def clear(self) -> None:
        """Remove what is under the lock's name, unless a token is in it."""
        with ignoring({*lookup.GONE, *_OCCUPIED}):
            try:
                os.rmdir(self.path)
            except NotADirectoryError:
                self.clear_remains()

    def clear_remains(self) -> bool:
        """Unlink the file that a delete has moved to the lock's name, and say if there was one."""
        try:
            os.unlink(self.path)
        except OSError as error:
            if error.errno not in {*_NOT_THERE, errno.EISDIR} and os.path.isfile(self.path):
                raise
            return False
        return True

    def _make_folder(self) -> None:
        for attempt in itertools.count():
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.path)
                break
            if attempt and self._is_ours_and_empty():  # A `mkdir` that was sent twice made it.
                break
            _pause(0.001)  # Whoever made the folder may be about to move a file into it.
            self.wait_until_free()
        parent = os.stat(self._directory or "/")
        if parent.st_mode & 0o022 or parent.st_uid != os.geteuid():
            self._share(parent)

    def _is_ours_and_empty(self) -> bool:
        """Another user's folder is never entered, since they could swap the file in it."""
        with ignoring(_NOT_THERE):
            status = lookup.fresh_lstat(self.path)
            return (
                stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not self.tokens()
            )
        return False

    def _share(self, parent: os.stat_result) -> None:
        """Whoever may change the directory must be able to break the lock, whatever our umask."""
        refusals = {*UNSUPPORTED, *_DENIED}
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        with ignoring({*_NOT_THERE, *_DENIED, errno.ELOOP}), opened(self.path, flags) as fd:
            with ignoring(refusals):
                os.fchown(fd, -1, parent.st_gid)
            with ignoring(refusals):
                os.fchmod(fd, stat.S_IMODE(parent.st_mode) | stat.S_IRWXU)
            with ignoring(refusals):
                os.fchown(fd, parent.st_uid, -1)

    def _enter(self, token: str, inside: str) -> None:
        try:
            os.rename(token, inside)
            present = set(map(write_id, os.listdir(self.path)))
        except OSError as error:
            # The folder was removed while it was empty, and may be another user's by now.
            is_race = error.errno in _NOT_THERE or error.errno in _DENIED
            if is_race and self._may_try_again() and any(map(lookup.exists, (inside, token))):
                raise _Lost from None
            raise
        if write_id(token) not in present and not self._may_try_again():
            raise cannot_commit("does not list a file that was just moved")
        if present != {write_id(token)}:
            raise _Lost

    def _may_try_again(self) -> bool:
        """A race ends, but a mount that always answers like this must not hang the writer."""
        self._failures += 1
        return self._failures < _MOST_FAILURES

    def _withdraw(self, token: str, inside: str, error: BaseException) -> bool:
        """Leave the lock after `error`, and return whether to try for it again."""
        was_inside = False
        with contextlib.suppress(OSError):  # At worst, the next writer breaks the lock.
            os.rename(inside, token)
            was_inside = True
        self._remove_folder()
        if isinstance(error, OSError) and error.errno in _NOT_THERE and not was_inside:
            return self._may_try_again() and lookup.exists(token)  # A waiter has moved it out.
        return isinstance(error, _Lost)

    def _remove_folder(self) -> None:
        with contextlib.suppress(OSError):  # An empty folder holds nobody up.
            os.rmdir(self.path)

    def tokens(self) -> list[str]:
        """The names in the folder. A link in its place is a deleted file, and is not followed."""
        with ignoring(_NOT_THERE):
            if stat.S_ISDIR(lookup.fresh_lstat(self.path).st_mode):
                return sorted(os.listdir(self.path))
        return []

    def _holders(self) -> list[str]:
        """Like `tokens`, for a folder that its maker may not have opened to other users yet."""
        try:
            return self.tokens()
        except PermissionError:
            self.clear()
            return [_UNREADABLE] if lookup.exists(self.path) else []

    def _evict(self, tokens: Sequence[str]) -> None:
        for name in tokens:
            if name == _UNREADABLE:
                raise self._stuck(errno.EACCES, "another user holds it")
            if staged_stem(name) is None:
                raise self._stuck(errno.ENOTEMPTY, f"somebody has put {name!r} in it")
            lookup.refresh(inside := f"{self.path}/{name}")
            try:
                with ignoring(_NOT_THERE):
                    try:
                        os.rename(inside, f"{self._directory}/{name}")
                    except OSError as error:
                        if error.errno not in {*NO_ROOM, *_DENIED}:
                            raise
                        discard_token(inside)
            except PermissionError:
                raise self._stuck(errno.EACCES, "another user holds it") from None

    def _stuck(self, code: int, why: str) -> OSError:
        return OSError(code, f"The lock {self.path} cannot be broken: {why}; delete that folder")


def holding(paths: Sequence[str], action: Callable[[dict[str, str]], object]) -> None:
    """Call `action` under the locks of `paths`, with a spelling of each that needs its lock."""
    # Taken in one order, so that two moves do not wait for each other.
    locks = sorted({lock_path(path): path for path in paths}.items())

    def take(index: int, tokens: dict[str, str]) -> None:
        if index == len(locks):
            action({p: f"{tokens[lock_path(p)]}/../../{os.path.basename(p)}" for p in paths})
            return
        name, path = locks[index]

        def go_on(inside: str) -> None:
            take(index + 1, tokens | {name: inside})
            discard_token(inside)

        token = staging_path(path)
        try:
            with contextlib.suppress(FileExistsError):  # NFS may have sent the call twice.
                os.mkdir(token)
            Lock(path).hold(token, go_on)
        finally:
            discard_token(token)

    take(0, {})


def discard_staged(path: str) -> None:
    """Delete the staged file `path`, which its writer may be moving into or out of its lock."""
    directory, _, name = path.rpartition("/")
    lock = Lock(f"{directory}/{staged_stem(name)}")
    if not discard_token(path):
        if discard_token(f"{lock.path}/{name}"):
            lock.clear()
        else:
            discard_token(path)


def discard_token(path: str) -> bool:
    """Delete a staged file, or the folder that a move uses as one, and say if it was there."""
    try:
        (os.rmdir if stat.S_ISDIR(lookup.fresh_lstat(path).st_mode) else os.unlink)(path)
    except OSError as error:
        if error.errno not in _NOT_THERE:
            raise
        return False
    return True


def _pause(seconds: float) -> None:
    fs.check_cancelled()
    time.sleep(min(seconds, _LONGEST_PAUSE_SECONDS) * _jitter.uniform(0.5, 1))
