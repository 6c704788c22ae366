"""torch.distributed.checkpoint's loads, from any checkpoint that tensorkeep reads."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties

from ...checkpoint.load.native import NativeSource
from ...checkpoint.load.source import Fill, ReadOptions, Source
from ...checkpoint.load.targets import Placement
from ...checkpoint.load.versions import changed
from ...checkpoint.run.aliases import open_current
from ...filesystem.location import locate
from ...filesystem.uri import URI
from ...runtime.adapters.torch.memory import DTYPES, identity_of, memory_of
from ...runtime.dtypes import byte_size
from ...runtime.table import Spec
from ...runtime.tree import MAPPINGS, Node, build, entries_of, tensors_in
from ...util.batching import batch_by_size
from .writer import completed

_BATCH_BYTES = 256 << 20
_Path = tuple[str | int, ...]


class StorageReader(dcp.StorageReader):  # type: ignore[misc]
    """Pass it to `dcp.load` as `storage_reader=`. Whatever it reads is verified."""

    _source: Source
    _nodes: dict[str, Node]

    def __init__(self, uri: URI) -> None:
        self._uri = uri

    def reset(self, checkpoint_id: URI | None = None) -> None:
        self._uri = checkpoint_id or self._uri

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: URI) -> bool:
        return True

    def read_metadata(self) -> Any:
        self._source = source = open_current(locate(self._uri))
        source.close()  # DCP may never call `read_data`, which reopens the files that it needs.
        leaves: dict[str, tuple[_Path, Node]] = {}
        for leaf in _leaves(source.tree, ()):
            if (first := leaves.setdefault(".".join(map(str, leaf[0])), leaf)) is not leaf:
                raise ValueError(
                    f"DCP cannot tell {first[0]} from {leaf[0]} in {source.location}; load it "
                    "with tensorkeep.load"
                )
        self._nodes = {key: node for key, (_, node) in leaves.items()}
        described = {
            key: _described(source.specs[node] if type(node) is int else None)
            for key, node in self._nodes.items()
        }
        return dcp.Metadata(described, {key: path for key, (path, _) in leaves.items()})

    def set_up_storage_reader(
        self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        source = self._source
        plan.storage_data = source.file.head.attempt if isinstance(source, NativeSource) else None
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise changed(self._source.location)
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        source = self._source
        tensors: list[tuple[Any, Node]] = []
        values: list[tuple[Any, Node]] = []
        for item in plan.items:
            node = self._nodes[item.storage_index.fqn]
            is_tensor = type(node) is int and source.specs[node].dtype in DTYPES
            (tensors if is_tensor else values).append((item, node))
        inner = list({tensor for _, node in values for tensor in tensors_in(node)})
        with source:
            fills, finish = Placement().allocate(source, inner)
            # A planner with a `commit_tensor` of its own may lend one tensor at a time, as
            # Megatron's does for float8, since DCP's reader commits each before it asks for more.
            if type(planner).commit_tensor is dcp.DefaultLoadPlanner.commit_tensor:
                self._read_in_place(tensors, planner, fills)
            else:
                source.read(fills, ReadOptions())
                self._read_in_turn(tensors, planner)
        loaded = dict(zip(inner, finish(), strict=True))
        for item, node in values:
            # A planner takes values only as pickles. This one is made here, and never stored.
            pickled = io.BytesIO()
            torch.save(build(node, loaded), pickled)
            pickled.seek(0)
            planner.load_bytes(item, pickled)
        return completed(None)

    def _read_in_place(self, items: list[tuple[Any, int]], planner: Any, more: list[Fill]) -> None:
        targets = [planner.resolve_tensor(item) for item, _ in items]
        rooms = list(map(_room_for, targets))
        self._source.read([*more, *_fills(items, rooms)], ReadOptions())
        for target, room in zip(targets, rooms, strict=True):
            if room is target:
                torch.autograd.graph.increment_version(target)
            else:
                target.detach().copy_(room)

    def _read_in_turn(self, items: list[tuple[Any, int]], planner: Any) -> None:
        specs = self._source.specs
        sizes = [byte_size(specs[node].dtype, tuple(item.lengths)) for item, node in items]
        for batch in batch_by_size(items, sizes, _BATCH_BYTES):
            rooms = [
                torch.empty(item.lengths, dtype=DTYPES[specs[node].dtype], device="cpu")
                for item, node in batch
            ]
            self._source.read(_fills(batch, rooms), ReadOptions())
            for (item, _), room in zip(batch, rooms, strict=True):
                (target := planner.resolve_tensor(item)).detach().copy_(room)
                planner.commit_tensor(item, target)


def _fills(items: Sequence[tuple[Any, int]], rooms: list[Any]) -> list[Fill]:
    """Tied weights are two items that share memory, which two threads must not both fill."""
    unique = {
        (node, identity_of(room), item.storage_offsets): (node, room, tuple(item.storage_offsets))
        for (item, node), room in zip(items, rooms, strict=True)
        if room.numel()
    }
    return [Fill(node, memory_of(room), start) for node, room, start in unique.values()]


def _room_for(target: Any) -> Any:
    """The target, or a stand-in if it is a subclass or expanded, which is left to `copy_`."""
    is_dense = type(target).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if is_dense and (target.is_contiguous() or 0 not in target.stride()):
        return target
    return torch.empty(target.shape, dtype=target.dtype, device="cpu")


def _described(spec: Spec | None) -> Any:
    """A tensor is shown to DCP as one chunk, so that the resharding is ours."""
    if spec is None or spec.dtype not in DTYPES:
        return dcp.BytesStorageMetadata()
    size = torch.Size(spec.shape)
    whole = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return dcp.TensorStorageMetadata(TensorProperties(DTYPES[spec.dtype]), size, [whole])


def _leaves(node: Node, path: _Path) -> Iterator[tuple[_Path, Node]]:
    """Take a tree apart as DCP takes apart a state dict."""
    if not _is_opened(node):
        yield path, node
        return
    for key, child in entries_of(node):
        yield from _leaves(child, (*path, str(key) if node[0] in MAPPINGS else key))


def _is_opened(node: Node) -> bool:
    if type(node) is not list:
        return False
    if node[0] == "list":
        return any(type(child) is int or _is_opened(child) for child in node[1])
    return node[0] in MAPPINGS
