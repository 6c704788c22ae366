"""The stored bytes of a checkpoint, and their limits. No I/O happens here."""
