"""Writing a Hugging Face folder: shards of whole tensors, the side files, and last the index.

This decides what the files hold. `publishing` decides how they take an older model's place.
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

from msgspec.structs import replace

from ...filesystem.location import Location
from ...runtime import tree
from ...runtime.table import HostTensor
from ...runtime.tree.names import Leaves, join
from ...util.batching import batch_by_size
from ..format.header import METADATA_KEY, can_describe
from ..progress import shares_of
from ..save.deferred import release
from ..save.payloads import Contents, WriteOptions
from .huggingface import ADAPTER_ENTRIES, INDEX_NAME, MODEL_ENTRIES, encode_index
from .publishing import Export, Send
from .safetensors import SUFFIX
from .safetensors_writer import PreparedFile

SHARD_BYTES = 2_000_000_000

_COMPILED = "_orig_mod."
_PARALLEL = "module."


def write(
    folder: Location,
    contents: Contents,
    options: WriteOptions,
    *,
    may_replace: bool = False,
    shard_bytes: int | None = None,
) -> None:
    """Several files cannot replace a model atomically, so it is refused unless `may_replace`."""
    groups = _shards_of(named := _named_tensors(folder, contents), shard_bytes or SHARD_BYTES)
    with Export(folder, contents.files, options, MODEL_ENTRIES, may_replace) as export:
        # The old model's shards serve its readers until the new index is there.
        stem = f"model-{os.urandom(8).hex()}" if export.old_shards else "model"
        count = len(groups)
        files = [f"{stem}-{n + 1:05}-of-{count:05}{SUFFIX}" for n in range(count)]
        sizes = [sum(tensor.spec.nbytes for tensor in group.values()) for group in groups]
        homes = {name: file for file, group in zip(files, groups, strict=True) for name in group}
        last_homes = {id(named[name]): file for name, file in homes.items()}  # A tie has several.
        # One at a time, so that the first shard settles a race between two exports.
        for file, group, share in zip(files, groups, shares_of(options.meter, sizes), strict=True):
            shard = _prepared(folder / file, group, contents, replace(options, meter=share))
            export.create(file, shard.head, shard.send)
            for tensor in group.values():
                if last_homes[id(tensor)] == file:
                    release(tensor)
        index = encode_index(homes, sum(sizes), contents.files)
        export.publish(INDEX_NAME, lambda name: (index, partial(export.put, name, index)))


def write_adapter(folder: Location, contents: Contents, options: WriteOptions) -> None:
    """A PEFT adapter, which is always one file. It may replace another."""
    named = _named_tensors(folder, contents)

    def prepare(name: str) -> tuple[bytes, Send]:
        file = _prepared(folder / name, named, contents, options)
        return file.head, file.send

    with Export(folder, contents.files, options, ADAPTER_ENTRIES, may_replace=True) as export:
        export.publish(ADAPTER_ENTRIES[0], prepare)


def write_side_files(folder: Location, contents: Contents, options: WriteOptions) -> None:
    """Files that go with no weights of their own, such as a tokenizer's."""
    with Export(folder, contents.files, options, (), may_replace=True) as export:
        export.put_side_files()


def _prepared(
    location: Location, named: dict[str, HostTensor], contents: Contents, options: WriteOptions
) -> PreparedFile:
    # Two exports of one model would write equal bytes, and each could take the other's file for
    # its own. A nonce tells them apart.
    part = Contents(tree.flat_tree(list(named)), contents.metadata, list(named.values()))
    return PreparedFile(location, part, options, os.urandom(16).hex())


def _named_tensors(folder: Location, contents: Contents) -> dict[str, HostTensor]:
    """Every tensor under each of its names, unless the folder could not hold the state."""
    leaves = Leaves(contents.tree)
    names = unwrapped(leaves.names, contents.wrappers)
    named = {name: contents.tensors[at] for name, at in zip(names, leaves.nodes, strict=True)}
    if not named or "" in named or METADATA_KEY in named:
        problem = "this is not a dict of named tensors"
    elif others := Leaves(contents.tree, tensors=False).names:
        problem = f"{others[0]!r:.200} is no tensor; pass only the weights (--subtree, --select)"
    elif len(named) < len(names):
        [(name, _)] = Counter(names).most_common(1)
        problem = f"two tensors are named {name!r:.200} once the prefixes of wrappers are gone"
    elif encoded := next(_encoded(contents.tree, ""), None):
        problem = f"{encoded!r:.200} is no plain tensor, and from_pretrained cannot join its parts"
    elif odd := [name for name, tensor in named.items() if not can_describe(tensor.spec)]:
        problem = f"{odd[0]!r:.200} is {named[odd[0]].spec.dtype}, which safetensors lacks"
    else:
        return named
    raise ValueError(f"Cannot save to {folder} as a Hugging Face model: {problem}")


def unwrapped(names: list[str], wrappers: Sequence[str] | None) -> list[str]:
    """The names that the model itself has, without what wrappers such as DDP have added.

    A module says where its `wrappers` are. A state dict cannot, and there a `module.` is taken for
    a wrapper's only if every name begins with it.
    """

    def unwrap(name: str) -> str:
        *path, last = (f"{part}." for part in name.split("."))
        prefixes = zip(path, accumulate(path), strict=True)
        kept = [part for part, prefix in prefixes if part != _COMPILED and prefix not in known]
        return "".join(kept) + last[:-1]

    known = set(wrappers or ())
    names = list(map(unwrap, names))
    if wrappers is None and all(name.startswith(_PARALLEL) for name in names):
        return [name.removeprefix(_PARALLEL) for name in names]
    return names


def _encoded(node: tree.Node, name: str) -> Iterator[str]:
    """The names of the values that a codec has taken apart, such as sparse tensors."""
    if tree.is_codec(node) and name:
        yield name
    for key, child in tree.entries_of(tree.without_codecs(node)):
        yield from _encoded(child, join(name, key))


def _shards_of(named: dict[str, HostTensor], limit: int) -> list[dict[str, HostTensor]]:
    sizes = [tensor.spec.nbytes for tensor in named.values()]
    return list(map(dict, batch_by_size(list(named.items()), sizes, limit)))
