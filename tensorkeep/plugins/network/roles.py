"""Roles that hold one prefix of a bucket, such as `job7/*`, and so may not ask about `job7`."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from typing import Any

from tensorkeep import filesystem as fs

PROBE = ".tensorkeep-probe"
"""Starts the names that are used only to learn how a store behaves."""

Stat = Callable[[Any, str], fs.Stat]
List = Callable[..., Iterator[tuple[str, fs.Stat]]]


def at_edge_of_role(stat: Stat, list_entries: List) -> Stat:
    """`stat`, for which the folder that a role holds is no file, in place of being denied."""

    def stat_or_folder(client: Any, path: str) -> fs.Stat:
        try:
            return stat(client, path)
        except PermissionError:
            # A denial of one object, or a passing one, must not read as missing. At a role's edge,
            # the names inside the folder are allowed and those beside it are not.
            parent = path.rpartition("/")[0]
            is_edge = parent and may_look_inside(client, path)
            if not is_edge or may_look_inside(client, parent) or is_listed(client, path):
                raise
        raise FileNotFoundError(errno.ENOENT, "No such file")

    def may_look_inside(client: Any, path: str) -> bool:
        try:
            stat(client, f"{path}/{PROBE}")
        except FileNotFoundError:
            pass
        except PermissionError:
            return False
        return True

    def is_listed(client: Any, path: str) -> bool:
        """An object may have the same name as the role's folder."""
        with contextlib.suppress(PermissionError):
            return any(name == path for name, _ in list_entries(client, path, recursive=False))
        return False

    return stat_or_folder
