"""The built-in storage plugins. They are found by entry point, and nothing imports them."""
