"""Checkpoints: saving, loading and their format."""
