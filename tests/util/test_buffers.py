import gc

import pytest

from tests.support.internals import buffers


@pytest.fixture(params=sorted({True, buffers._VIEWS_ARE_UNSAFE}), autouse=True)
def each_way(request, monkeypatch):
    monkeypatch.setattr(buffers, "_VIEWS_ARE_UNSAFE", request.param)


@pytest.mark.parametrize("size", [3, 10])
def test_the_bytes_are_those_filled_even_if_a_cycle_keeps_the_view(size):
    def fill(out):
        cycle = [out]
        cycle.append(cycle)
        out[:3] = b"abc"
        return 3

    data = buffers.filled_bytes(size, fill)
    gc.collect()
    assert (type(data), data) == (bytes, b"abc")
