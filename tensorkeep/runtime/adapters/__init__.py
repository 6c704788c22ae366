"""One module for each array library, named like it, with its table as `OPS`."""
