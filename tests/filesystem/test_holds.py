from tests.support.internals import locate


def test_only_the_stored_bytes_show_that_a_write_landed(tmp_path):
    file, ours = locate(tmp_path / "file"), [memoryview(b"ab"), memoryview(b"c")]
    assert not file.holds(ours)
    for stored, whole, begins in [(b"abc", 1, 1), (b"abcd", 0, 1), (b"abd", 0, 0), (b"ab", 0, 0)]:
        (tmp_path / "file").write_bytes(stored)
        assert (file.holds(ours), file.holds(ours, whole=False)) == (whole, begins)
    assert not (file / "below").holds(ours)
    assert not file.parent.holds(ours, whole=False)
