"""One adapter for each array library, named like it, with its table as `OPS`.

What an adapter needs of its framework's private parts is in its module `private`.
"""
