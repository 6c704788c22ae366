"""Serves a fake Cloud Storage until interrupted. The first line printed is its URL."""

import argparse
import contextlib
import threading

from .server import FakeGCS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tensorkeep.testing.gcs", description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="the default is any free port")
    with FakeGCS(port=parser.parse_args().port) as server, contextlib.suppress(KeyboardInterrupt):
        print(server.url, flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
