"""Checkpoints. Their public names are exported by `tensorkeep` itself."""
