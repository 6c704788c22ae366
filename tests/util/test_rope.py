import itertools

import pytest

from tensorkeep import filesystem as fs


def test_every_cut_is_the_slice_of_the_joined_buffers():
    pieces = [b"", b"abc", b"d", b"", b"efgh", b""]
    rope, whole = fs.Rope(map(memoryview, pieces)), b"".join(pieces)
    for start, end in itertools.product(range(10), [*range(10), None]):
        cut = rope.cut(start, end)
        assert (b"".join(cut.buffers), len(cut)) == (whole[start:end], len(whole[start:end]))
        assert all(cut.buffers)


@pytest.mark.parametrize("ends", [(-1, None), (0, -1)])
def test_a_negative_position_is_refused(ends):
    with pytest.raises(ValueError, match="from its start"):
        fs.Rope([memoryview(b"abc")]).cut(*ends)
