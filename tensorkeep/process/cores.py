"""How many cores this process can keep busy."""

import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if its container has a CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *_own_quotas()])


@cache
def _own_quotas() -> list[int]:
    return list(quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")))


def quotas(membership: Path, mount: Path) -> Iterator[int]:
    """The CPU quota, in whole cores, of our control group and of each one above it."""
    for line in _read(membership).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):  # A container may see its own group as the root.
            if not controllers:
                limit = _read(mount / level / "cpu.max")
            elif "cpu" in controllers.split(","):  # Version 1.
                names = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
                limit = " ".join(_read(mount / "cpu" / level / name) for name in names)
            else:
                break
            match limit.split():
                case [quota, period] if quota.isdigit():  # Or it is "max" or -1: no limit.
                    yield math.ceil(int(quota) / int(period))


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
