"""Runs the named groups, or all of them, each in a fresh process."""

import os
import platform
import subprocess
import sys
from pathlib import Path


def main() -> int:
    known = sorted(p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py"))
    groups = sys.argv[1:] or known
    if unknown := set(groups) - set(known):
        sys.exit(f"No group named {', '.join(sorted(unknown))}. There are: {', '.join(known)}")
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    commands = ([sys.executable, "-m", f"benchmarks.bench_{group}"] for group in groups)
    return max(subprocess.call(command) for command in commands)


sys.exit(main())
