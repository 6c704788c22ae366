"""The failures that all stores have in common. `RetryPolicy` repeats any `ConnectionError`."""

_MAX_CHARACTERS = 500


class NotAppliedError(ConnectionError):
    """The server turned the request away for now, so it is known to have changed nothing."""


class ChecksumError(ConnectionError):
    """The bytes that reached the server do not have the checksum that we declared."""


class UploadGoneError(OSError):
    """The server no longer has the parts: the upload was aborted, or is already complete."""


def unexpected_reply() -> ConnectionError:
    """For a success that lacks what the store always sends. Gateways and proxies say 200 too."""
    return ConnectionError(
        "The reply did not come from the store; check the endpoint and any proxy"
    )


def data_changed() -> RuntimeError:
    """For a checksum that failed because the caller's buffer changed, which no retry can mend."""
    return RuntimeError(
        "The data changed while it was being uploaded, so it was not published; "
        "pause whatever changes it, or write a copy"
    )


def printable(text: str) -> str:
    """A server's words as one bounded line, with no terminal escapes and no final full stop."""
    return "".join(c if c.isprintable() else " " for c in text[:_MAX_CHARACTERS]).strip(". ")
