"""What all ranks must have in common, and saying where they differ.

A framework declares replicas only inside one mesh. Two sub-meshes may hold true replicas, as with
tensor parallelism inside data parallelism, or other layers or experts that are numbered alike.
Only their values can tell.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from ...filesystem import run_parallel
from ...process.cores import usable_cores
from ...runtime.ranks import PER_RANK
from ...runtime.scope.selection import Selection
from ...runtime.table import HostTensor, Spec, whole
from ...runtime.tree import MAPPINGS, SEQUENCES, Node, build, tensors_in
from ...runtime.tree.names import Leaves
from ..format.pieces import digest
from .payloads import Contents, payload

Claim: TypeAlias = tuple[int, bytes]
"""A rank's sub-mesh for one tensor, and the fingerprint of what the rank holds of it."""

_MAX_THREADS = 4  # Several ranks usually share a machine.
_NAMES_SHOWN = 10


def fingerprints(tensors: Sequence[HostTensor]) -> list[bytes]:
    """For each tensor, a digest of the boxes that this rank holds, with their values."""
    return run_parallel(_fingerprint, tensors, workers=min(usable_cores(), _MAX_THREADS))


def are_replicas(claims: set[Claim]) -> bool:
    """Whether every sub-mesh holds the same boxes, with the same values, as every other.

    Ranks inside one sub-mesh are not compared, so its declared replicas may drift apart.
    """
    submeshes = {submesh for submesh, _ in claims}
    distinct = {fingerprint for _, fingerprint in claims}
    return len(claims) == len(submeshes) * len(distinct)


def not_replicas(names: Sequence[str]) -> ValueError:
    shown = ", ".join(repr(name[:200]) for name in names[:_NAMES_SHOWN])
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ValueError(
        f"Groups of ranks hold different tensors under one name, so nothing was saved: {shown}"
        f"{more}. Pipeline stages and experts need names of their own, and so does their "
        "optimizers' state, as torch.distributed.checkpoint.state_dict.get_state_dict gives it; "
        "save those through tensorkeep.integrations.StorageWriter"
    )


def _fingerprint(tensor: HostTensor) -> bytes:
    blocks = tensor.blocks if tensor.data is None else whole(tensor.data)  # type: ignore[arg-type]
    described: list[Any] = [tensor.spec.dtype, tensor.spec.shape]
    for block in blocks:
        spec = Spec(tensor.spec.dtype, tuple(block.data.shape))
        described.append((block.start, spec.shape, payload(0, "", spec, block.data).digests()))
    return digest(msgspec.msgpack.encode(described))


Description: TypeAlias = dict[str, list[Any]]
"""For each name, its form in words and then its value or digest, if that has to be equal."""

_DIFFERENCES_SHOWN = 10


class Parted:
    """A rank's contents, parted into what is common to all ranks and what is its own.

    Common tensors are numbered in the order of their names, so the order of a dict is free.
    """

    def __init__(self, contents: Contents) -> None:
        own: dict[str, Node] = {}

        def set_aside(path: str, node: Node) -> Node:
            own[path] = node[1][0]
            return path

        tree = rewrite(contents.tree, int, set_aside)
        leaves = Leaves(tree)
        names: dict[int, str] = {}
        for name, index in sorted(zip(leaves.names, leaves.nodes, strict=True)):
            names.setdefault(index, name)
        self.tree = rewrite(tree, {old: new for new, old in enumerate(names)}.__getitem__)
        self.names = list(names.values())
        self.tensors = [contents.tensors[index] for index in names]

        indices = list(dict.fromkeys(i for node in own.values() for i in tensors_in(node)))
        numbers = {old: new for new, old in enumerate(indices)}
        self.own_trees = {path: rewrite(node, numbers.__getitem__) for path, node in own.items()}
        self.own_tensors = [contents.tensors[index] for index in indices]
        all_names = Leaves(contents.tree).first_names() if indices else {}
        self.own_names = [all_names[index] for index in indices]
        for name, tensor in zip(self.own_names, self.own_tensors, strict=True):
            if tensor.data is None:
                raise ValueError(f"{name!r} is spread over the ranks, so it cannot be in a PerRank")

        self._selection = Selection(contents.from_rank0)
        for index, tensor in enumerate(self.tensors):
            if tensor.submesh not in (None, 0) and self.is_from_rank0(self.names[index]):
                self.tensors[index] = replace(tensor, blocks=())  # Rank 0's sub-mesh writes it.

    def is_from_rank0(self, name: str) -> bool:
        return bool(self._selection.patterns) and self._selection.matches(name)

    def describe(self, *, hashed: bool) -> Description:
        """What has to be equal on all ranks. Replicas that a framework declares are trusted."""
        plain = [
            index
            for index, tensor in enumerate(self.tensors)
            if hashed and tensor.data is not None and not self.is_from_rank0(self.names[index])
        ]
        digests = fingerprints([self.tensors[index] for index in plain])
        digest_of = dict(zip(plain, digests, strict=True))
        description: Description = {}
        leaves = Leaves(self.tree)
        for name, index in zip(leaves.names, leaves.nodes, strict=True):
            tensor, first_name = self.tensors[index], self.names[index]
            form = f"a {'sharded' if tensor.data is None else 'plain'} {tensor.spec.dtype} tensor"
            form += "" if tensor.submesh is None else " on a sub-mesh"
            tie = "" if name == first_name else f" tied to {first_name!r}"
            description[name] = [f"{form} of shape {tensor.spec.shape}{tie}", digest_of.get(index)]
        leaves = Leaves(self.tree, tensors=False)
        for name, node in zip(leaves.names, leaves.nodes, strict=True):
            if type(node) is str and node in self.own_trees:
                description.setdefault(name, []).extend(["a PerRank", None])
            elif not self.is_from_rank0(name):
                description.setdefault(name, []).extend([_shown(node), digest(repr(node).encode())])
        return dict(sorted(description.items()))

    def on_submeshes(self) -> list[int]:
        """The tensors that only some of the ranks share."""
        return [index for index, tensor in enumerate(self.tensors) if tensor.submesh is not None]

    def claims(self) -> list[Claim | None]:
        """What this rank holds of each of those, if anything."""
        tensors = [self.tensors[index] for index in self.on_submeshes()]
        return [
            (tensor.submesh or 0, fingerprint) if tensor.blocks else None
            for tensor, fingerprint in zip(tensors, fingerprints(tensors), strict=True)
        ]


def disagreement(first: Description, other: Description, rank: int) -> ValueError:
    """The refusal for when `rank` describes its state otherwise than rank 0."""
    lines = []
    for name in sorted({*first, *other}):
        here, there = (" and ".join(side.get(name, ["absent"])[::2]) for side in (first, other))
        if here != there:
            lines.append(f"{name[:200]!r} is {here} on rank 0, but {there} on rank {rank}")
        elif first[name] != other[name]:
            lines.append(f"{name[:200]!r} has other values on rank {rank} than on rank 0")
    if len(lines) > _DIFFERENCES_SHOWN:
        lines[_DIFFERENCES_SHOWN:] = [f"and {len(lines) - _DIFFERENCES_SHOWN} more"]
    return ValueError(
        "The ranks hold different state, so nothing was saved. Wrap what each rank keeps for "
        "itself in tensorkeep.PerRank, or name in from_rank0= the values that rank 0 speaks for:"
        + "".join(f"\n  {line}" for line in lines)
    )


def rewrite(
    node: Node,
    renumber: Callable[[int], int],
    per_rank: Callable[[str, Node], Node] | None = None,
    path: str = "\0",
) -> Node:
    """A copy of a tree with other numbers for its tensors, and other contents in each `PerRank`."""
    if type(node) is int:
        return renumber(node)
    if type(node) is not list:
        return node
    if node[0] == "codec":
        if per_rank and node[1] == PER_RANK.name:
            return [*node[:2], per_rank(path, node[2])]
        return [*node[:2], rewrite(node[2], renumber, per_rank, path)]
    if node[0] not in MAPPINGS and node[0] not in SEQUENCES:
        return node
    keys = node[1] if node[0] in MAPPINGS else range(len(node[1]))
    rewritten = [
        renumber(child)
        if type(child) is int
        else rewrite(child, renumber, per_rank, f"{path}/{k!r}")
        for k, child in zip(keys, node[-1], strict=True)
    ]
    return [*node[:-1], rewritten]


def _shown(node: Node) -> str:
    try:
        return f"{build(node)!r:.60}"
    except ValueError:  # An integer of thousands of digits.
        return "a number"
