"""Which neighbouring ranges of a file are read in one request."""

import pytest

from tests.support.internals import merge_ranges


@pytest.mark.parametrize(
    ("ranges", "limits", "expected"),
    [
        ([], {}, []),
        ([(5, 10, 0), (15, 10, 0), (29, 1, 0)], {"max_gap": 4}, [(5, 25)]),
        ([(5, 10, 0), (20, 10, 0)], {"max_gap": 4}, [(5, 10), (20, 10)]),
        ([(0, 10, 0), (9, 10, 0)], {}, [(0, 10), (9, 10)]),
        (
            [(0, 50, 0), (50, 50, 0), (100, 1, 0), (101, 500, 0)],
            {},
            [(0, 100), (100, 1), (101, 500)],
        ),
        ([(0, 1, 0), (1, 1, 0), (2, 1, 0)], {"max_count": 2}, [(0, 2), (2, 1)]),
        (
            [(9, 6, 6), (19, 50, 0), (70, 9, 9), (79, 1, 1)],
            {"max_scratch": 10},
            [(9, 60), (70, 10)],
        ),
    ],
    ids=["none", "near", "far", "overlapping", "size", "count", "scratch"],
)
def test_neighbours_merge_up_to_each_limit(ranges, limits, expected):
    groups = list(merge_ranges(ranges, 100, **limits))
    assert [(offset, size) for _, offset, size in groups] == expected
    assert [one for which, _, _ in groups for one in ranges[which]] == ranges
