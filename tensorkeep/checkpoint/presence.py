"""Telling a file that is gone from one that a mount only remembers as missing.

A mount such as gcsfuse caches the answer "no such file", and cannot be made to ask again. A
folder's listing does not come from that cache, so a file is gone only if the listing lacks it too.
"""

import errno

from ..filesystem import Stat
from ..filesystem.location import Location
from ..filesystem.parallel import sleep
from ..filesystem.store import Caching

_WAITS = (0, 0.1, 0.4, 1.5, 4.0)
"""In seconds. Together they outlast the 5 for which gcsfuse remembers a missing file."""


def find_surely(location: Location) -> Stat | None:
    """Like `Location.find`, for a caller that will set aside or delete on the word "missing".

    Raises `BlockingIOError` if the file is listed, and stays out of reach.
    """
    for wait in (*_WAITS, None):
        if stat := location.find(Caching.REFRESH):
            return stat
        listed = dict(location.parent.children(location.name)).get(location.name)
        if listed is None or listed.is_symlink or listed.is_directory:
            return None
        if wait:
            sleep(wait)
    raise location.error(
        errno.EAGAIN,
        "Its folder lists this file, but this host still has it cached as missing; try again "
        "later, or mount with a shorter cache of missing names",
    )
