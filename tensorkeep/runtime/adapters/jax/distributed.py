"""Arrays that span processes as boxes, and jax.distributed's key-value store."""

from functools import lru_cache
from typing import Any

import jax
from jax.sharding import Sharding

from ...table import Block, Job
from .cells import Cell
from .memory import memory_of


def spans_ranks(value: Any) -> bool:
    value = value.array if isinstance(value, Cell) else value
    sharding = getattr(value, "sharding", value)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = jax.sharding.get_mesh()
        return not mesh.empty and bool(mesh.is_multi_process)
    return isinstance(sharding, Sharding) and not sharding.is_fully_addressable


def blocks_of(array: Any) -> list[Block]:
    """The boxes on this process's devices, each once."""
    shards = {
        tuple(part.start or 0 for part in shard.index): shard for shard in array.addressable_shards
    }
    return [Block(start, memory_of(shard.data)) for start, shard in shards.items()]


def submesh_of(array: Any) -> int | None:
    """The lowest process that has a device of the array's, or None if every process has one."""
    return _submesh(array.sharding)


@lru_cache(maxsize=256)
def _submesh(sharding: Any) -> int | None:
    processes = {device.process_index for device in sharding.device_set}
    return min(processes) if len(processes) < jax.process_count() else None


def job() -> Job | None:
    if not jax.distributed.is_initialized():
        return None
    # JAX has no public way to its store. Only a distributed job depends on this one.
    from jax._src.distributed import global_state as state

    return _job(state.client, state.process_id, state.num_processes)


@lru_cache(maxsize=1)
def _job(client: Any, rank: int, size: int) -> Job:
    return Job(rank, size, _Store(client))


class _Store:
    def __init__(self, client: Any) -> None:
        self._client = client

    def get(self, key: str) -> bytes | None:
        value: bytes | None = self._call(self._client.key_value_try_get_bytes, key)
        return value

    def set(self, key: str, value: bytes) -> None:
        self._call(self._client.key_value_set_bytes, key, value, allow_overwrite=True)

    def delete(self, key: str) -> None:
        self._call(self._client.key_value_delete, key)

    @staticmethod
    def _call(method: Any, *arguments: object, **options: object) -> Any:
        try:
            return method(*arguments, **options)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            if reason.startswith("NOT_FOUND"):
                return None
            raise ConnectionError(
                "jax.distributed's coordinator is out of reach, so rank 0, which hosts it, has "
                f"probably died ({reason})"
            ) from error
