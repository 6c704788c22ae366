import pytest

from tests.support.internals import batch_by_size


@pytest.mark.parametrize(
    ("sizes", "batches"),
    [
        ([], []),
        ([4, 6, 1], [[4, 6], [1]]),
        ([1, 11, 0, 1], [[1], [11], [0, 1]]),
        ([10, 0, 0, 1], [[10, 0, 0], [1]]),
        ([0] * 5, [[0] * 3, [0] * 2]),
    ],
)
def test_batches_are_as_full_as_their_limits_allow(sizes, batches):
    assert list(batch_by_size(sizes, sizes, 10, max_items=3)) == batches
