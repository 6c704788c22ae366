"""Any division of a tensor among ranks loads as any other."""

import random

import numpy as np
import pytest
from safetensors.numpy import load as load_safetensors

import tensorkeep
from tensorkeep import filesystem as fs
from tests.support.internals import _storage, pieces
from tests.support.ranks import Spread, Threads, assert_all_raised
from tests.support.trees import assert_same, flip_bit, shards_in


def random_tiling(rng, start, shape, depth=4):
    """Boxes from cuts at random places, which need not form a grid, and may be empty."""
    if not shape or not depth or rng.random() < 0.15:
        return [(start, shape)]
    axis = rng.randrange(len(shape))
    cut = rng.randint(0, shape[axis])

    def changed(numbers, value):
        return (*numbers[:axis], value, *numbers[axis + 1 :])

    return random_tiling(rng, start, changed(shape, cut), depth - 1) + random_tiling(
        rng, changed(start, start[axis] + cut), changed(shape, shape[axis] - cut), depth - 1
    )


def random_holdings(rng, whole, size):
    """Each rank's `Spread`. A box has one holder or several, and a rank any number of boxes."""
    held = [[] for _ in range(size)]
    for box in random_tiling(rng, (0,) * whole.ndim, whole.shape):
        for rank in rng.sample(range(size), rng.randint(1, size)):
            held[rank].append(box)
    return [Spread.of(whole, boxes) for boxes in held]


@pytest.fixture
def tiny_chunks(monkeypatch):
    """So that small tensors have chunks for boxes to cut through."""
    monkeypatch.setattr(pieces, "MIN_CHUNK_SIZE", 32)
    _storage.cache_clear()
    yield
    _storage.cache_clear()


@pytest.mark.parametrize("seed", range(40))
def test_random_tilings(memory_root, tiny_chunks, seed):
    rng, wholes = random.Random(seed), {}
    for number in range(6):
        shape = [rng.choice([0, 1, 2, 5, 9, 9, 17, 17]) for _ in range(rng.randint(0, 4))]
        dtype = rng.choice(["int16", "float32", "int64"])
        wholes[f"t{number}"] = np.array(np.random.default_rng(seed).integers(1, 999, shape), dtype)
    job = Threads(rng.randint(1, 5))
    held = {name: random_holdings(rng, whole, job.size) for name, whole in wholes.items()}
    job.run(lambda rank: tensorkeep.save(memory_root, {n: h[rank] for n, h in held.items()}))

    assert_same(tensorkeep.load(memory_root), wholes)
    stored = [
        t for uri in shards_in(memory_root) for t in load_safetensors(fs.read_bytes(uri)).values()
    ]
    assert sum(t.nbytes for t in stored) == sum(t.nbytes for t in wholes.values())
    targets = {n: random_holdings(rng, np.zeros_like(whole), 3) for n, whole in wholes.items()}
    for rank in range(3):
        loaded = tensorkeep.load(memory_root, into={n: t[rank] for n, t in targets.items()})
        for name, whole in wholes.items():
            loaded[name].assert_is_part_of(whole)


def save_in_rows(uri, whole, size=4):
    Threads(size).run(lambda rank: tensorkeep.save(uri, {"w": Spread.split(whole, rank, size)}))


def test_each_rank_reads_about_what_it_needs(local_root):
    whole = np.random.default_rng(0).random((1001, 768), np.float32)
    save_in_rows(local_root, whole)
    for rank in range(3):
        target = Spread.split(np.zeros_like(whole), rank, 3)
        before = tensorkeep.metrics()["file"]["bytes_read"]
        tensorkeep.load(local_root, into={"w": target})
        read = tensorkeep.metrics()["file"]["bytes_read"] - before
        target.assert_is_part_of(whole)
        assert 1 <= read / target.blocks[0].data.nbytes <= 1.2


def test_rows_load_as_columns_and_as_lazy_slices(root):
    whole = np.arange(70.0).reshape(10, 7)
    save_in_rows(root, whole)
    for rank in range(3):
        target = Spread.split(np.zeros_like(whole), rank, 3, axis=1)
        tensorkeep.load(root, into={"w": target})["w"].assert_is_part_of(whole)
    with tensorkeep.open_checkpoint(root) as checkpoint:
        assert_same(checkpoint["w"][1:9:2, 3:], whole[1:9:2, 3:])


def test_damage_to_one_piece_is_found(memory_root):
    whole = np.arange(64.0).reshape(8, 8)
    save_in_rows(memory_root, whole)
    flip_bit(shards_in(memory_root)[2], -1)
    for into in (None, {"w": Spread.split(whole, 1, 2, axis=1)}):
        with pytest.raises(tensorkeep.CorruptCheckpointError, match="'w'"):
            tensorkeep.load(memory_root, into=into)


@pytest.mark.parametrize("second", [((3,), (5,)), ((5,), (3,))])
def test_shards_that_overlap_or_leave_a_gap_are_refused(memory_root, second):
    boxes = [((0,), (4,)), second]
    outcomes = Threads(2).outcomes(
        lambda rank: tensorkeep.save(memory_root, {"w": Spread.of(np.ones(8), [boxes[rank]])})
    )
    assert_all_raised(outcomes, ValueError, "'w' overlap or leave a gap")
    assert not fs.exists(memory_root)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_replicas_are_written_once_and_evenly(memory_root, is_sharded):
    wholes = {f"w{n}": np.full((100, 100), n, np.float32) for n in range(8)}
    written = [0] * 4

    def save(rank):
        state = (
            {n: Spread.split(w, rank % 2, 2) for n, w in wholes.items()} if is_sharded else wholes
        )
        report = lambda done, total: written.__setitem__(rank, done)  # noqa: E731
        tensorkeep.save(memory_root, state, collective=True, progress=report)

    Threads(4).run(save)
    assert written == [80_000] * 4
    assert_same(tensorkeep.load(memory_root), wholes)
