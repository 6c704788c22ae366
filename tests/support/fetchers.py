"""A fetcher for the cache's tests, which records its calls and can hold them."""

import random
import threading
import time


def content(size, seed=0):
    return random.Random(seed).randbytes(size)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true"
        time.sleep(0.002)


class Files:
    """Serves `files[name]`. `before`, if set, is called with the offset of each fetch."""

    def __init__(self, **files):
        self.files = files
        self.calls = []
        self.before = None
        self.in_flight = self.most_in_flight = 0
        self._lock = threading.Lock()

    def __call__(self, name, offset, out, *, version):
        data = self.files[name]
        with self._lock:
            self.calls.append((name, offset, len(out)))
            self.in_flight += len(out)
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            if self.before:
                self.before(offset)
            part = data[offset : offset + len(out)]
            out[: len(part)] = part
            return len(part)
        finally:
            with self._lock:
                self.in_flight -= len(out)

    def offsets(self):
        return sorted(offset for _, offset, _ in self.calls)
