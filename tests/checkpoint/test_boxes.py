import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.internals import Box, boxes_of_range, ranges_of_box, tiles

seeded = settings(derandomize=True, max_examples=150, deadline=None)
SHAPES = st.lists(st.integers(1, 4), max_size=4).map(tuple)


def draw_box(data, shape):
    start = tuple(data.draw(st.integers(0, n - 1)) for n in shape)
    sides = (data.draw(st.integers(1, n - at)) for at, n in zip(start, shape, strict=True))
    return Box(start, tuple(sides))


def numbered(shape):
    return np.arange(int(np.prod(shape))).reshape(shape)


@seeded
@given(SHAPES, st.data())
def test_the_boxes_of_a_range_hold_it_in_order(shape, data):
    array = numbered(shape)
    begin = data.draw(st.integers(0, array.size - 1))
    end = data.draw(st.integers(begin + 1, array.size))
    held = [n for box in boxes_of_range(shape, begin, end) for n in box.view(array).flat]
    assert held == list(range(begin, end))


@seeded
@given(SHAPES, st.integers(1, 9), st.data())
def test_the_ranges_of_a_box_cover_it_and_only_small_holes(shape, min_gap, data):
    box = draw_box(data, shape)
    wanted = box.view(numbered(shape)).ravel()
    covered = 0
    for begin, end in ranges_of_box(shape, box, min_gap):
        inside = wanted[(wanted >= begin) & (wanted < end)]
        assert (inside[0], inside[-1]) == (begin, end - 1)
        assert np.diff(inside).max(initial=0) <= min_gap
        covered += len(inside)
    assert covered == len(wanted)


@seeded
@given(SHAPES.filter(len), st.data())
def test_tiles_agrees_with_counting(shape, data):
    cut = data.draw(st.integers(1, int(np.prod(shape))))
    boxes = [*boxes_of_range(shape, 0, cut), *boxes_of_range(shape, cut, int(np.prod(shape)))]
    if data.draw(st.booleans()):
        boxes[data.draw(st.integers(0, len(boxes) - 1))] = draw_box(data, shape)
    counts = np.zeros(shape, int)
    for box in boxes:
        counts[box.slices] += 1
    starts, shapes = (np.array(column) for column in zip(*boxes, strict=True))
    assert tiles(shape, starts, shapes) == (counts == 1).all()
