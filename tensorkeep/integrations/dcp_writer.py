"""torch.distributed.checkpoint's saves, stored as ordinary checkpoints."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from ..checkpoint.format import manifest
from ..checkpoint.format.boxes import Box, tiles
from ..checkpoint.format.header import METADATA_KEY
from ..checkpoint.format.manifest import Layout
from ..checkpoint.format.pieces import Piece
from ..checkpoint.run.guarding import spare_runs
from ..checkpoint.save.agreement import Claim, are_replicas, fingerprints, not_replicas, rewrite
from ..checkpoint.save.commit import Attempt
from ..checkpoint.save.payloads import WriteOptions, payload
from ..checkpoint.save.shards import ShardWriter, delete_quietly
from ..filesystem.location import locate
from ..filesystem.uri import URI
from ..runtime.adapters.torch import to_host
from ..runtime.adapters.torch.composite import is_composite, wrapped_values
from ..runtime.adapters.torch.distributed import is_dtensor, submesh_of
from ..runtime.flatten import flatten, flatten_metadata
from ..runtime.table import Spec
from ..runtime.tree import Node
from ..runtime.tree.names import distinct


class _Written(NamedTuple):
    """One piece of what DCP calls `key`: a tensor, or a value that may have tensors inside."""

    key: str
    position: int
    spec: Spec
    box: Box
    piece: Piece


class StorageWriter(dcp.StorageWriter):  # type: ignore[misc]
    """Pass it to `dcp.save` or `dcp.async_save` as `storage_writer=`.

    DCP plans the save and carries the ranks' messages. The options are those of `tensorkeep.save`.
    """

    def __init__(
        self, uri: URI, *, metadata: Mapping[str, Any] | None = None, overwrite: bool = True
    ) -> None:
        self._uri, self._options = uri, WriteOptions(overwrite=overwrite, guard=spare_runs)
        self._metadata = flatten_metadata(metadata)
        self._attempt: Attempt | None = None

    def reset(self, checkpoint_id: URI | None = None) -> None:
        self._uri, self._attempt = checkpoint_id or self._uri, None

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: URI) -> bool:
        return True

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError("One manifest commits all ranks' shards, which needs use_collectives")
        self._attempt = None

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        self._attempt = self._begin()
        return plans

    def write_data(self, plan: Any, planner: Any) -> Any:
        # Not the coordinator's name, passed in the plan: a cached plan would bring an old one.
        attempt = self._attempt or self._begin()
        trees: dict[str, Node] = {}
        places: list[tuple[str, int, Spec, Box]] = []
        sources: list[Any] = []
        for item in plan.items:
            key = item.index.fqn
            try:
                trees[key], tensors = flatten(_value_of(item, planner))
            except (TypeError, ValueError) as error:
                raise type(error)(f"Cannot save {key!r} to {attempt.directory}: {error}") from None
            for position, tensor in enumerate(tensors):
                if tensor.data is None:
                    raise ValueError(f"DCP does not look for DTensors inside {key!r}; use a list")
                spec, box = tensor.spec, Box.whole(tensor.spec.shape)
                if _is_shard(item):
                    spec = replace(spec, shape=tuple(item.tensor_data.size))
                    box = Box(tuple(item.tensor_data.chunk.offsets), box.shape)
                places.append((key, position, spec, box))
                sources.append(tensor)
        claims = _claims(planner)
        names = distinct([key for key, *_ in places], reserved=[METADATA_KEY])
        payloads = [payload(n, names[n], t.spec, t.data) for n, t in enumerate(sources)]
        pieces = ShardWriter(attempt.directory, attempt.id).write(payloads, self._options)
        written = [_Written(*places[piece.tensor], piece) for piece in pieces]
        size = sum(piece.size for piece in pieces)
        return completed([WriteResult(MetadataIndex(""), size, (trees, written, claims))])

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        attempt, self._attempt = self._attempt, None
        assert attempt
        trees, written, claims = zip(*(result.storage_data for [result] in results), strict=True)

        def discard() -> None:
            names = {entry.piece.shard.name for entries in written for entry in entries}
            delete_quietly(attempt.directory, sorted(names))

        try:
            _require_replicas(claims)
            tree, layouts, parts = _assemble(metadata, trees, written)
            encoded = manifest.encode(attempt.id, tree, self._metadata, layouts, parts)
        except BaseException:
            discard()
            raise
        attempt.commit(encoded, on_loss=discard)

    def _begin(self) -> Attempt:
        return Attempt(locate(self._uri), self._options)


def completed(result: object) -> Any:
    future = torch.futures.Future()
    future.set_result(result)
    return future


def _is_shard(item: Any) -> bool:
    data = item.tensor_data
    return bool(data) and (item.type is WriteItemType.SHARD or data.chunk.sizes != data.size)


def _value_of(item: Any, planner: Any) -> Any:
    """The value itself, where DCP would offer a pickle of it."""
    if item.tensor_data:
        tensor = planner.resolve_data(item)
        return wrapped_values(tensor) if _is_shard(item) and is_composite(tensor) else tensor
    if hasattr(planner, "lookup_object"):
        return planner.lookup_object(item.index)
    pickled = planner.resolve_data(item)
    pickled.seek(0)
    return torch.load(pickled, weights_only=True)


def _claims(planner: Any) -> dict[str, Claim]:
    """What this rank holds of the tensors that DCP may wrongly take for replicas, and drop.

    Those are DTensors on a sub-mesh, and an optimizer's plain moments, which under FSDP1 or in a
    pipeline are each rank's own. Only a planner of the default kind shows its state.
    """
    if not (torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1):
        return {}
    paths = getattr(planner, "mappings", {})
    optimizers = {p[: p.index("param_groups")] for p in paths.values() if "param_groups" in p}
    moments = [(*optimizer, "state") for optimizer in optimizers]
    held: dict[str, tuple[int, Any]] = {}
    for key, value in getattr(planner, "state_dict", {}).items():
        if is_dtensor(value):
            submesh = submesh_of(value)
            if submesh is not None and value.device_mesh.get_coordinate() is not None:
                held[key] = submesh, to_host(value)
        elif type(value) is torch.Tensor and any(paths[key][: len(m)] == m for m in moments):
            held[key] = torch.distributed.get_rank(), to_host(value)
    digests = fingerprints([tensor for _, tensor in held.values()])
    return {key: (held[key][0], digest) for key, digest in zip(held, digests, strict=True)}


def _require_replicas(claims: Sequence[dict[str, Claim]]) -> None:
    by_key: defaultdict[str, set[Claim]] = defaultdict(set)
    for own in claims:
        for key, claim in own.items():
            by_key[key].add(claim)
    if mixed := [key for key, held in by_key.items() if not are_replicas(held)]:
        raise not_replicas(mixed)


def _assemble(
    metadata: Any, trees: Sequence[dict[str, Node]], written: Sequence[list[_Written]]
) -> tuple[Node, list[Layout], list[bytes]]:
    """The sections of the manifest, given what each rank wrote."""
    numbers: dict[tuple[str, int], int] = {}
    boxes: list[tuple[Spec, list[tuple[int, Box]]]] = []
    parts = []
    for rank, entries in enumerate(written):
        pieces = []
        for key, position, spec, box, piece in entries:
            number = numbers.setdefault((key, position), len(numbers))
            if number == len(boxes):
                boxes.append((spec, []))
            if box.volume or box.shape == spec.shape:
                boxes[number][1].append((rank, box))
                pieces.append(replace(piece, tensor=number))
        parts.append(manifest.encode_part(pieces))
    layouts = [Layout.of(*entry) for entry in boxes]
    for layout, (key, _) in dict(zip(layouts, numbers, strict=True)).items():
        rows = np.frombuffer(layout.boxes, "<i8").reshape(-1, 1 + 2 * len(layout.shape))
        if not tiles(layout.shape, *np.hsplit(rows[:, 1:], [len(layout.shape)])):
            raise ValueError(f"In DCP's plan, the shards of {key!r} overlap or leave a gap")

    nodes = {key: node for own in trees for key, node in own.items()}
    paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
    leaves = [
        (tuple(paths.get(key, [key])), rewrite(nodes[key], lambda at, key=key: numbers[key, at]))  # type: ignore[misc]
        for key in dict.fromkeys([*paths, *metadata.state_dict_metadata])
        if key in nodes
    ]
    return _nest(leaves), layouts, parts


def _nest(leaves: list[tuple[tuple[str | int, ...], Node]]) -> Node:
    """The tree that DCP flattened. In its paths, a number is a position in a list."""
    if leaves and not leaves[0][0]:
        return leaves[0][1]
    groups: dict[Any, list[tuple[tuple[str | int, ...], Node]]] = {}
    for path, node in leaves:
        groups.setdefault(path[0], []).append((path[1:], node))
    if groups and all(type(key) is int for key in groups):
        return ["list", [_nest(groups.get(at, [])) for at in range(max(groups) + 1)]]
    return ["dict", list(map(str, groups)), list(map(_nest, groups.values()))]
