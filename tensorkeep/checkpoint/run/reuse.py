"""Finding the payloads whose bytes an earlier step has already stored."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from msgspec.structs import replace

from ...filesystem import FileChangedError, run_parallel
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ...util.batching import batch_by_size
from ..format.errors import CorruptCheckpointError
from ..format.pieces import Piece, Shard
from ..load.manifest_file import ManifestFile
from ..ranks.team import Team
from ..save.payloads import Payload, SendOptions, digests_of_all

_HASHED_PER_JOB = 8 << 20


def stored_pieces(base: Location, borrowed: Collection[str], team: Team) -> list[Piece]:
    """This rank's share of the base step's pieces, so that no two ranks reuse the same one."""
    try:
        if (file := ManifestFile.find(base, Caching.REFRESH)) is None:
            return []
        parts = file.parts(range(team.rank, len(file.head.parts), team.size)).values()
    except (CorruptCheckpointError, FileChangedError):
        return []
    pieces = (piece for part in parts for piece in part.pieces(np.arange(len(part.tensor))))
    return [piece for piece in pieces if piece.shard.pooled and piece.shard.name in borrowed]


def reusable(
    pool: Location, payloads: Sequence[Payload], stored: Sequence[Piece], options: SendOptions
) -> list[Piece]:
    """The pieces that need no writing, each numbered as its payload is."""
    sizes = {(piece.size, piece.chunk_size) for piece in stored}
    candidates = [payload for payload in payloads if (payload.size, payload.chunk_size) in sizes]
    workers = options.workers(pool.capabilities)
    jobs = list(batch_by_size(candidates, [p.size for p in candidates], _HASHED_PER_JOB))
    hashed = run_parallel(lambda job: digests_of_all(job, options.hash), jobs, workers=workers)
    pieces = match(candidates, [digests for job in hashed for digests in job], stored)
    shards = list({piece.shard for piece in pieces})
    stats = run_parallel(lambda s: (pool / s.name).find(Caching.REFRESH), shards, workers=workers)
    whole = {s for s, stat in zip(shards, stats, strict=True) if stat and stat.size == s.size}
    return [piece for piece in pieces if piece.shard in whole]


def match(
    payloads: Sequence[Payload], digests: Sequence[bytes], stored: Sequence[Piece]
) -> list[Piece]:
    """Pair each payload with a stored piece of equal bytes, using no piece twice.

    A shard of which less than half would be reused is left out, so that it can be deleted.
    """
    unused: dict[tuple[int, int, bytes], list[Piece]] = {}
    for piece in reversed(stored):
        unused.setdefault((piece.size, piece.chunk_size, piece.digests), []).append(piece)
    pieces = []
    live: Counter[Shard] = Counter()
    for payload, hashed in zip(payloads, digests, strict=True):
        if equal := unused.get((payload.size, payload.chunk_size, hashed)):
            pieces.append(replace(equal.pop(), tensor=payload.tensor))
            live[pieces[-1].shard] += payload.size
    return [p for p in pieces if 2 * live[p.shard] >= p.shard.size - p.shard.header_size]
