"""Keeping fsspec's event loop usable while the interpreter exits, when the last save is made."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class _LastingExecutor(ThreadPoolExecutor):
    """Makes a call itself once executors have stopped, which they do before `atexit`."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Future[Any]:
        try:
            return super().submit(function, *args, **options)
        except RuntimeError:
            future: Future[Any] = Future()
        try:
            future.set_result(function(*args, **options))
        except Exception as error:
            future.set_exception(error)
        return future


def outlast_exit(client: Any) -> None:
    """aiohttp leaves looking up hosts and reading .netrc to the executor of the client's loop."""
    loop = client.loop if client.async_impl else None
    if loop and not isinstance(getattr(loop, "_default_executor", None), _LastingExecutor):
        loop.set_default_executor(_LastingExecutor(thread_name_prefix="asyncio"))
