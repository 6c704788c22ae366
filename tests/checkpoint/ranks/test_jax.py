"""Arrays that span processes, on real jax.distributed."""

import numpy as np
import pytest

import tensorkeep
from benchmarks.launch import on_jax
from tests.support.ranks import Spread
from tests.support.trees import assert_same

pytestmark = pytest.mark.interop


def test_two_processes_to_three_to_one(local_root, gcs_root):
    from tests.checkpoint.ranks import jax_ranks

    assert on_jax(2, jax_ranks.save, local_root, gcs_root) == [0] * 2
    assert on_jax(3, jax_ranks.load, local_root, gcs_root) == [0] * 3
    loaded = tensorkeep.load(gcs_root, framework="numpy")
    assert_same(loaded["arrays"], dict.fromkeys(jax_ranks.SPECS, jax_ranks.WHOLE))
    assert_same(loaded["own"], [np.full(2, rank, np.int32) for rank in range(2)])

    target = Spread.split(np.zeros_like(jax_ranks.WHOLE), 3, 5)
    tensorkeep.load(local_root, into={"arrays": {"grid": target}}, select="arrays/grid")
    target.assert_is_part_of(jax_ranks.WHOLE)
