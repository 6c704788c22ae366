"""Telling replicas from different tensors that merely have the same name and boxes.

A framework declares replicas only inside one mesh. Two sub-meshes may hold true replicas, as with
tensor parallelism inside data parallelism, or other layers or experts that are numbered alike.
Only their values can tell.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import msgspec

from ...filesystem import run_parallel
from ...filesystem.cores import usable_cores
from ...runtime.table import HostTensor, Spec, whole
from ..payloads import payload
from ..pieces import digest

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
