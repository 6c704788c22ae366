"""What all ranks must have in common, and saying where they differ.

A framework declares replicas only inside one mesh. Two sub-meshes may hold true replicas, as with
tensor parallelism inside data parallelism, or other layers or experts that are numbered alike.
Only their values can tell.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...filesystem import run_parallel
from ...process.cores import usable_cores
from ...runtime.scope.selection import Selection
from ...runtime.table import HostTensor, Spec, whole
from ...runtime.tree import Node, build, tensors_in
from ...runtime.tree.names import Leaves
from ..format.pieces import digest
from .assemble import renumber
from .payloads import Contents, payload

_MAX_THREADS = 4  # Several ranks usually share a machine.
_NAMES_SHOWN = 10
_OWN = "a PerRank"
"""Stands for the contents of a `PerRank` in the tree that the ranks compare."""


class Claim(Struct, frozen=True, array_like=True):
    """What a rank holds of a tensor that only some ranks share."""

    submesh: int
    fingerprint: bytes


class Trait(Struct, array_like=True, gc=False):
    """What a rank has under one name."""

    form: str
    """In words, for a message."""
    digest: bytes | None = None
    """Of its value, if that has to be equal on all ranks."""


Description: TypeAlias = dict[str, list[Trait]]


def fingerprints(tensors: Sequence[HostTensor]) -> list[bytes]:
    """For each tensor, a digest of the boxes that this rank holds, with their values."""
    return run_parallel(_fingerprint, tensors, workers=min(usable_cores(), _MAX_THREADS))


def require_replicas(claims: Iterable[tuple[str, Iterable[Claim]]]) -> None:
    """Raise unless, for each name, every sub-mesh holds the same boxes with the same values.

    Ranks inside one sub-mesh are not compared, so its declared replicas may drift apart.
    """
    if not (names := [name for name, held in claims if not _are_replicas(set(held))]):
        return
    shown = ", ".join(repr(name[:200]) for name in names[:_NAMES_SHOWN])
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    raise ValueError(
        f"Groups of ranks hold different tensors under one name, so nothing was saved: {shown}"
        f"{more}. Pipeline stages and experts need names of their own, and so does their "
        "optimizers' state, as torch.distributed.checkpoint.state_dict.get_state_dict gives it; "
        "save those through tensorkeep.integrations.StorageWriter"
    )


def _are_replicas(claims: set[Claim]) -> bool:
    """Whether every sub-mesh has every fingerprint that any has."""
    submeshes = {claim.submesh for claim in claims}
    return len(claims) == len(submeshes) * len({claim.fingerprint for claim in claims})


def _fingerprint(tensor: HostTensor) -> bytes:
    blocks = tensor.blocks if tensor.data is None else whole(tensor.data)  # type: ignore[arg-type]
    described: list[Any] = [tensor.spec.dtype, tensor.spec.shape]
    for block in blocks:
        spec = Spec(tensor.spec.dtype, tuple(block.data.shape))
        described.append((block.start, spec.shape, payload(0, "", spec, block.data).digests()))
    return digest(msgspec.msgpack.encode(described))


class RankState:
    """A rank's contents, divided into what all ranks have in common and what is in a `PerRank`.

    In `tree`, the common `tensors` are numbered in the order of their names, so that the ranks'
    dicts may be in any order. The numbers of `own_tensors` follow theirs.
    """

    def __init__(self, contents: Contents) -> None:
        own: list[Node] = []

        def set_aside(node: Node) -> Node:
            own.append(node)
            return _OWN

        self._common = renumber(contents.tree, int, set_aside)
        leaves = Leaves(self._common)
        names: dict[int, str] = {}
        for name, index in sorted(zip(leaves.names, leaves.nodes, strict=True)):
            names.setdefault(index, name)
        self._numbers = {old: new for new, old in enumerate(names)}
        self.names = list(names.values())
        self.tensors = [contents.tensors[index] for index in names]

        indices = list(dict.fromkeys(index for node in own for index in tensors_in(node)))
        own_number = {old: new for new, old in enumerate(indices, len(names))}.__getitem__
        self.tree = renumber(
            contents.tree, self._numbers.__getitem__, lambda node: renumber(node, own_number)
        )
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
        leaves = Leaves(self._common)
        for name, index in zip(
            leaves.names, map(self._numbers.__getitem__, leaves.nodes), strict=True
        ):
            tensor, first_name = self.tensors[index], self.names[index]
            form = f"a {'sharded' if tensor.data is None else 'plain'} {tensor.spec.dtype} tensor"
            form += "" if tensor.submesh is None else " on a sub-mesh"
            form += f" of shape {tensor.spec.shape}"
            form += "" if name == first_name else f" tied to {first_name!r}"
            description[name] = [Trait(form, digest_of.get(index))]
        leaves = Leaves(self._common, tensors=False)
        for name, node in zip(leaves.names, leaves.nodes, strict=True):
            if node is _OWN:
                description.setdefault(name, []).append(Trait(_OWN))
            elif not self.is_from_rank0(name):
                trait = Trait(_shown(node), digest(repr(node).encode()))
                description.setdefault(name, []).append(trait)
        return dict(sorted(description.items()))

    def on_submeshes(self) -> list[int]:
        """The tensors that only some of the ranks share."""
        return [index for index, tensor in enumerate(self.tensors) if tensor.submesh is not None]

    def claims(self) -> list[Claim | None]:
        """What this rank holds of each tensor that is `on_submeshes`, if anything."""
        tensors = [self.tensors[index] for index in self.on_submeshes()]
        return [
            Claim(tensor.submesh or 0, fingerprint) if tensor.blocks else None
            for tensor, fingerprint in zip(tensors, fingerprints(tensors), strict=True)
        ]


def disagreement(first: Description, other: Description, rank: int) -> ValueError:
    """The refusal for when `rank` describes its state otherwise than rank 0."""
    lines = []
    for name in sorted({*first, *other}):
        here, there = (
            " and ".join(trait.form for trait in side.get(name, ())) or "absent"
            for side in (first, other)
        )
        if here != there:
            lines.append(f"{name[:200]!r} is {here} on rank 0, but {there} on rank {rank}")
        elif first[name] != other[name]:
            lines.append(f"{name[:200]!r} has other values on rank {rank} than on rank 0")
    if len(lines) > _NAMES_SHOWN:
        lines[_NAMES_SHOWN:] = [f"and {len(lines) - _NAMES_SHOWN} more"]
    return ValueError(
        "The ranks hold different state, so nothing was saved. Wrap what each rank keeps for "
        "itself in tensorkeep.PerRank, or name in from_rank0= the values that rank 0 speaks for:"
        + "".join(f"\n  {line}" for line in lines)
    )


def _shown(node: Node) -> str:
    try:
        return f"{build(node)!r:.60}"
    except ValueError:  # An integer of thousands of digits.
        return "a number"
