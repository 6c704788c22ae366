"""The `tensorkeep` command. Its commands are supported; its Python names are not."""
