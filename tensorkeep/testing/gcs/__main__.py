"""Serves a fake Cloud Storage until interrupted. The first line printed is its URL."""

import argparse
import contextlib
import ssl
import threading

from .server import FakeGCS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tensorkeep.testing.gcs", description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="the default is any free port")
    parser.add_argument("--tls", nargs=2, metavar=("CERTIFICATE", "KEY"), help="speak HTTPS")
    arguments, tls = parser.parse_args(), None
    if arguments.tls:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(*arguments.tls)
    with FakeGCS(port=arguments.port, tls=tls) as server, contextlib.suppress(KeyboardInterrupt):
        print(server.url, flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
