"""Equal names on two sub-meshes are replicas only if their values are equal too."""

from dataclasses import replace

import numpy as np
import pytest

import tensorkeep
from tensorkeep import filesystem as fs
from tests.support.ranks import Spread, Threads, assert_all_raised
from tests.support.trees import assert_same

WHOLE = np.arange(6.0)


def on_pair(whole, rank):
    """Ranks 0 and 1 share one tensor, and ranks 2 and 3 another."""
    return replace(Spread.split(whole, rank % 2, 2), submesh=rank - rank % 2)


SAVES = {
    "save": tensorkeep.save,
    "async": lambda uri, state: tensorkeep.CheckpointManager(uri).save_async(1, state).result(),
    "manager": lambda uri, state: tensorkeep.CheckpointManager(uri).save(1, state),
}


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_one_differing_value_is_refused_on_every_rank(memory_root, save):
    def state(rank):
        expert = np.where(WHOLE == 5, rank // 2, WHOLE)
        return {"shared": on_pair(WHOLE, rank), "expert": on_pair(expert, rank)}

    job = Threads(4)
    outcomes = job.outcomes(lambda rank: save(memory_root, state(rank)))
    assert_all_raised(outcomes, ValueError, "'expert'", "nothing was saved")
    assert "'shared'" not in str(outcomes[0])
    assert not fs.exists(memory_root)
    assert not job.keys


def test_equal_shards_in_other_places_are_no_replicas(memory_root):
    wholes = [WHOLE, np.roll(WHOLE, 3)]
    outcomes = Threads(4).outcomes(
        lambda rank: tensorkeep.save(memory_root, {"w": on_pair(wholes[rank // 2], rank)})
    )
    assert_all_raised(outcomes, ValueError, "'w'")


def test_true_replicas_are_saved(memory_root):
    Threads(4).run(lambda rank: tensorkeep.save(memory_root, on_pair(WHOLE, rank)))
    assert_same(tensorkeep.load(memory_root), WHOLE)


def test_replicas_that_a_sub_mesh_declares_may_drift(memory_root):
    def replicated(rank):
        return replace(Spread.split(WHOLE + rank % 2 * 1e-9, 0, 1), submesh=rank - rank % 2)

    Threads(4).run(lambda rank: tensorkeep.save(memory_root, replicated(rank)))
    np.testing.assert_allclose(tensorkeep.load(memory_root), WHOLE, atol=1e-8)


def test_ranks_outside_every_sub_mesh_hold_nothing(memory_root):
    def tensor(rank):
        return on_pair(WHOLE, rank) if rank < 4 else replace(on_pair(WHOLE, 0), blocks=[])

    Threads(5).run(lambda rank: tensorkeep.save(memory_root, tensor(rank)))
    assert_same(tensorkeep.load(memory_root), WHOLE)


def test_rank_0s_sub_mesh_speaks_for_what_is_named(memory_root):
    def state(rank):
        return {name: on_pair(WHOLE + rank // 2, rank) for name in ("mean", "variance")}

    Threads(4).run(lambda rank: tensorkeep.save(memory_root, state(rank), from_rank0="*"))
    assert_same(tensorkeep.load(memory_root), {"mean": WHOLE, "variance": WHOLE})
