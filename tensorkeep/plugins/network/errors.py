"""A server's words, made fit for an error message."""

_MAX_CHARACTERS = 500


def printable(text: str) -> str:
    """One line of bounded length, with nothing that a terminal would obey and no full stop."""
    return "".join(c if c.isprintable() else " " for c in text[:_MAX_CHARACTERS]).strip(". ")
