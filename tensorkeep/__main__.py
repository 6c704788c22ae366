"""`python -m tensorkeep`."""

from .cli.app import run

run()
