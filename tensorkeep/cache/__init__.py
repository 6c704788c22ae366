"""A block cache over any fetcher."""
