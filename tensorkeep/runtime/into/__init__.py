"""`into=`: pairing a stored tree with the objects of the user. Start at `matching`."""
