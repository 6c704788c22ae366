"""Stepped and scattered indices cost about what they pick."""

import random
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import tensorkeep
from tests.support.formats import in_small_requests
from tests.support.internals import Picks, boxes_of_range
from tests.support.trees import assert_same

TABLE = np.arange(8 << 20, dtype=np.int32).reshape(-1, 128)
SPARSE = [np.s_[::20_000], np.s_[[60_000, 0, 60_000, -1]], np.s_[50_000::-25_000, [100, 3]]]
SPARSE += [np.arange(len(TABLE)) % 30_000 == 1]
WRITERS = {
    "folder": tensorkeep.save,
    "theirs.safetensors": lambda path, state: safetensors.numpy.save_file(state, path),
    "arrays.npz": lambda path, state: np.savez(path, **state),
}


@pytest.fixture(scope="module", params=WRITERS)
def stored(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("indexing") / request.param
    WRITERS[request.param](path, {"table": TABLE, "wide": TABLE[:8000].reshape(4, -1)})
    with tensorkeep.open_checkpoint(path) as checkpoint:
        checkpoint["table"][0]  # Where one CRC covers a tensor, the first slice reads it all.
        yield checkpoint


def bytes_read():
    return tensorkeep.metrics()["file"]["bytes_read"]


@pytest.mark.parametrize("index", SPARSE)
def test_rows_far_apart_are_read_alone(stored, index):
    before = bytes_read()
    assert_same(stored["table"][index], TABLE[index])
    is_windowed = "npz" in repr(stored)
    assert bytes_read() - before <= TABLE.nbytes / (1 if is_windowed else 10)


@pytest.mark.parametrize(
    "index", [np.s_[:, ::100_000], np.s_[::2, [9, -1, 5]], np.s_[[3, 0], [7, -7]], np.s_[[], 1:]]
)
def test_columns_far_apart(stored, index):
    assert_same(stored["wide"][index], TABLE[:8000].reshape(4, -1)[index])


def test_rows_close_together_are_not_all_held(memory_root):
    tensorkeep.save(memory_root, TABLE)
    with tensorkeep.open_checkpoint(in_small_requests(memory_root, 1 << 20)) as checkpoint:
        tracemalloc.start()
        try:
            assert_same(checkpoint[""][::100, ::3], TABLE[::100, ::3])
            assert tracemalloc.get_traced_memory()[1] < TABLE.nbytes / 4
        finally:
            tracemalloc.stop()


def test_any_mix_of_items_is_pieced_together_as_numpy_would():
    rng, cube = random.Random(0), np.arange(9 * 8 * 7).reshape(9, 8, 7)

    def item(length):
        ends = [rng.choice([None, rng.randint(-10, 10)]) for _ in range(2)]
        mask = np.isin(range(length), rng.sample(range(length), 3))
        rows = [rng.randrange(-length, length) for _ in range(3)]
        stepped = slice(*ends, rng.choice([1, 2, 5, -1, -3]))
        return rng.choice([stepped, stepped, mask, rows, rows[0], np.array(rows)[:, None]])

    for _ in range(400):
        index = [item(length) for length in cube.shape]
        index.insert(rng.randrange(4), rng.choice([None, ...]))
        picks = Picks(cube.shape, tuple(index))
        packed = np.full(picks.shape, -1)
        for fill in picks.fills(0, packed, rng.choice([1, 3, 20, 1000])):
            for begin in range(0, cube.size, 100):
                for box in boxes_of_range(cube.shape, begin, min(begin + 100, cube.size)):
                    fill.put(box, box.view(cube))
        assert_same(packed[picks.index], cube[tuple(index)])
