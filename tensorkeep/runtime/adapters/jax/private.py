"""All that the adapter uses of the private parts of JAX and Flax, and why nothing public serves."""

from typing import Any


def distributed_state() -> tuple[Any, int, int]:
    """The coordinator's client, this process's rank, and the number of ranks.

    JAX has no public way to its key-value store. The import is here so that, if a release moves
    it, only distributed jobs are affected.
    """
    from jax._src.distributed import global_state as state

    return state.client, state.process_id, state.num_processes


class CoordinatorStore:
    """A `KeyValueStore` over that client, whose methods and messages are undocumented too."""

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


def is_bookkeeping(attribute: object) -> bool:
    """Flax keeps its own records among a module's attributes, and has no public list of them."""
    return str(attribute).startswith(("_pytree__", "_object__"))
