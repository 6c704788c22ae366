"""One rank's share of a save, and how the leader puts all shares together."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from ...runtime.table import Spec
from ...runtime.tree import Node
from ...runtime.tree.names import distinct
from ..format import limits, manifest
from ..format.boxes import Box
from ..format.header import METADATA_KEY
from ..format.manifest import Layout
from ..format.pieces import Piece, digest
from ..ranks.team import Team
from .agreement import Parted, are_replicas, disagreement, not_replicas, rewrite
from .payloads import Contents, Payload, payload, payloads_of
from .plan import holding_of, plan


class Share:
    """What this rank writes: everything, unless a subclass knows better."""

    payloads: list[Payload]
    begun: Any
    """What `begin` returned on the leader."""

    def __init__(self, contents: Contents, begin: Callable[[], Any]) -> None:
        self._contents = contents
        self.payloads = payloads_of(contents)
        self.begun = begin()

    def part(self, pieces: Sequence[Piece]) -> bytes:
        """This rank's part of the manifest, given the pieces that hold its payloads."""
        return manifest.encode_part(pieces)

    def manifest(self, attempt: str, parts: Sequence[bytes]) -> list[memoryview]:
        """For the leader only."""
        contents = self._contents
        layouts = manifest.whole_layouts([tensor.spec for tensor in contents.tensors])
        return manifest.encode(attempt, contents.tree, contents.metadata, layouts, parts)


def share_of(contents: Contents, team: Team, begin: Callable[[], Any]) -> Share:
    """Divide the work. The leader calls `begin` once it is known that the save can go ahead."""
    if team.size == 1 and not any(tensor.data is None for tensor in contents.tensors):
        return Share(contents, begin)
    return _RankShare(contents, team, begin)


class _RankShare(Share):
    def __init__(self, contents: Contents, team: Team, begin: Callable[[], Any]) -> None:
        self._contents, self._begin = contents, begin
        self._parted = parted = Parted(contents)
        description = team.guard(lambda: parted.describe(hashed=team.size > 1))
        own_specs = [msgspec.structs.astuple(tensor.spec) for tensor in parted.own_tensors]
        fingerprint = digest(msgspec.msgpack.encode(description))
        claims = team.guard(parted.claims) if parted.on_submeshes() else []
        report = [fingerprint, holding_of(parted.tensors), claims, parted.own_trees, own_specs]
        dissenter, orders = team.deal(report, self._divide)
        if dissenter:

            def refuse(descriptions: list[Any]) -> None:
                raise disagreement(descriptions[0], descriptions[dissenter], dissenter)

            team.decide(description if team.rank in (0, dissenter) else None, refuse)
        self.begun, blocks, wholes, first_own = orders
        self._take(np.frombuffer(blocks, "<i8").tolist(), wholes, first_own)

    def part(self, pieces: Sequence[Piece]) -> bytes:
        replace, numbers = msgspec.structs.replace, self._tensor_numbers
        ordered = sorted(pieces, key=attrgetter("tensor"))
        return super().part([replace(piece, tensor=numbers[piece.tensor]) for piece in ordered])

    def manifest(self, attempt: str, parts: Sequence[bytes]) -> list[memoryview]:
        return manifest.encode(attempt, self._tree, self._contents.metadata, self._layouts, parts)

    def _divide(self, reports: list[Any]) -> list[Any]:
        """For each rank: the first rank that differs from the leader, or else 0 and its orders."""
        fingerprints, holdings, claims, own_trees, own_specs = zip(*reports, strict=True)
        if dissenters := [r for r, other in enumerate(fingerprints) if other != fingerprints[0]]:
            return [(dissenters[0], None)] * len(reports)
        tensors, names = self._parted.tensors, self._parted.names
        if mixed := [
            names[index]
            for index, *held in zip(self._parted.on_submeshes(), *claims, strict=True)
            if not are_replicas(set(map(tuple, filter(None, held))))
        ]:
            raise not_replicas(mixed)
        pinned = {
            index
            for index, tensor in enumerate(tensors)
            if tensor.data is not None and self._parted.is_from_rank0(names[index])
        }
        self._layouts, blocks, wholes = plan(tensors, names, holdings, pinned)
        firsts = []
        for rank, specs in enumerate(own_specs):
            firsts.append(len(self._layouts))
            for dtype, shape, kind in specs:
                whole = Box.whole(tuple(shape))
                self._layouts.append(Layout.of(Spec(dtype, whole.shape, kind), [(rank, whole)]))
        limits.check_tensor_count(len(self._layouts))

        def of_all_ranks(_: str, path: Node) -> Node:
            pairs = zip(own_trees, firsts, strict=True)
            return ["list", [rewrite(trees[path], first.__add__) for trees, first in pairs]]

        self._tree = rewrite(self._parted.tree, int, of_all_ranks)
        begun = self._begin()
        orders = zip(blocks, wholes, firsts, strict=True)
        return [(0, (begun, b.astype("<i8").tobytes(), w, first)) for b, w, first in orders]

    def _take(self, blocks: list[int], wholes: list[int], first_own: int) -> None:
        """Make the payloads. They are numbered by position, since a tensor may have several."""
        parted = self._parted
        held = [(i, block) for i, tensor in enumerate(parted.tensors) for block in tensor.blocks]
        items: list[tuple[int, str, Spec, Any]] = []
        for index, block in map(held.__getitem__, blocks):
            spec, box = parted.tensors[index].spec, Box(block.start, tuple(block.data.shape))
            ranges = ",".join(f"{part.start}:{part.stop}" for part in box.slices)
            name = f"{parted.names[index]}[{ranges}]"
            items.append((index, name, Spec(spec.dtype, box.shape, spec.kind), block.data))
        for index in wholes:
            tensor = parted.tensors[index]
            items.append((index, parted.names[index], tensor.spec, tensor.data))
        for at, (name, tensor) in enumerate(zip(parted.own_names, parted.own_tensors, strict=True)):
            items.append((first_own + at, name, tensor.spec, tensor.data))
        names = distinct([item[1] for item in items], reserved=[METADATA_KEY])
        self._tensor_numbers = [item[0] for item in items]
        self.payloads = [payload(at, names[at], *item[2:]) for at, item in enumerate(items)]
