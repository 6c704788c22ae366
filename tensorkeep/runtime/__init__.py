"""Tensors as host bytes, nested state as a tree, and the way in for other array libraries.

Each of these imports only those above it:

dtypes, table    the stored names of dtypes, and the table that an adapter fills in
staging          host memory on its way into a library's tensors
registry, ranks  finding the adapter for a value, and the distributed job that it knows of
values           which objects are containers, and the codecs of the rest
tree             the stored form of nested state, and the names in it
flatten          a save: from the user's state to a tree
scope            `subtree=`, `rename=`, `select=` and `exclude=`
into             a load with `into=`: pairing a tree with the user's objects
adapters         one package for each framework, which the registry loads by name
"""

from .registry import ArrayLibrary, register

__all__ = ["ArrayLibrary", "register"]
