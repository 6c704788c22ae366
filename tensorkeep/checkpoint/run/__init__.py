"""Runs: numbered checkpoints under one root. docs/run-format.md gives the protocol."""
