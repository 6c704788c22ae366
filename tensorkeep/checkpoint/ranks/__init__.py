"""Several ranks carrying out one operation: how they talk, fail and stop together."""
