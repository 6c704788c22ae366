"""Real ranks on loopback, for the benchmarks and the interop tests."""

import multiprocessing
import os
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

_HOST = "127.0.0.1"
_LIMIT_SECONDS = 900


def on_torch(size: int, function: Callable[..., object], *arguments: object) -> list[int | None]:
    """Run `function` on each rank of a gloo job, and return their exit statuses."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed.fsdp", "torch._dynamo"])
    return _launch(context, size, _torch_rank, partial(function, *arguments))


def on_jax(size: int, function: Callable[..., object], *arguments: object) -> list[int | None]:
    """The same for jax.distributed, with two CPU devices in each process."""
    context = multiprocessing.get_context("spawn")
    return _launch(context, size, _jax_rank, partial(function, *arguments))


def _launch(context: Any, size: int, main: Any, work: Callable[[], object]) -> list[int | None]:
    port, environment = _free_port(), dict(os.environ)
    ranks = [
        context.Process(target=main, args=(rank, size, port, environment, work))
        for rank in range(size)
    ]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(_LIMIT_SECONDS)
        return [rank.exitcode for rank in ranks]
    finally:
        for rank in ranks:
            if rank.is_alive():
                rank.kill()
                rank.join()


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as free:
        return int(free.getsockname()[1])


def _listening(port: int) -> int:
    """A socket for PyTorch's store, which left to itself would listen on every interface."""
    return socket.create_server((_HOST, port)).detach()


def _torch_rank(
    rank: int, size: int, port: int, environment: dict[str, str], work: Callable[[], object]
) -> None:
    import torch
    from torch import distributed

    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    listener = None if rank else _listening(port)
    store = distributed.TCPStore(_HOST, port, size, rank == 0, master_listen_fd=listener)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
    work()


def _jax_rank(
    rank: int, size: int, port: int, environment: dict[str, str], work: Callable[[], object]
) -> None:
    import jax
    from jax._src.lib import _jax

    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname=_HOST)
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"{_HOST}:{port}"
    jax.distributed.initialize(
        address, size, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    work()
    jax.distributed.shutdown()


def _torchrun() -> None:
    """`python -m benchmarks.launch ARGUMENTS` is torchrun, kept to loopback."""
    from torch.distributed import TCPStore, run
    from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

    port = _free_port()
    static_tcp_rendezvous.TCPStore = partial(TCPStore, master_listen_fd=_listening(port))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    run.main(
        [f"--master-addr={_HOST}", f"--master-port={port}", f"--local-addr={_HOST}", *sys.argv[1:]]
    )


if __name__ == "__main__":
    _torchrun()
