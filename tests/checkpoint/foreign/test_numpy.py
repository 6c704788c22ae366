import struct
import tracemalloc
import zipfile
import zlib

import ml_dtypes
import numpy as np
import pytest

import tensorkeep
from tensorkeep import CorruptCheckpointError
from tensorkeep import filesystem as fs
from tests.support.formats import (
    assert_reads_boxes,
    in_small_requests,
    mutations,
    npy,
    npz,
    numbered,
    outcomes,
    rezipped,
)
from tests.support.internals import CRC32, CRC32C, Faults, Fill, ReadOptions, locate, open_source
from tests.support.trees import assert_same, flip_bit

ARRAYS = {
    "plain": numbered(9, 7, 5),
    "fortran": np.asfortranarray(numbered(9, 7, 5, dtype="int16")),
    "big": numbered(30, 11, dtype=">f8"),
    "both": np.asfortranarray(numbered(12, 13, dtype=">u4")),
    "complex": numbered(40, dtype=">c8"),
    "a/scalar": np.array(2.5, "f2"),
    "empty": np.zeros((0, 3)),
    "mask": numbered(10, dtype="bool"),
    "wörter": np.array(["a", "größer"] * 30, ">U7"),
    "bytes": np.array([b"abc", b""]),
    "dates": np.array(["2020-01-02"], "M8[D]"),
}
compressed_or_not = pytest.mark.parametrize("compressed", [False, True])


@pytest.mark.parametrize("name", ARRAYS)
def test_an_npy_file_is_one_array(memory_root, name):
    fs.write_bytes(memory_root, npy(ARRAYS[name]))
    assert_same(tensorkeep.load(memory_root), ARRAYS[name])
    assert_same(tensorkeep.load(in_small_requests(memory_root)), ARRAYS[name])


@pytest.mark.parametrize("version", [(2, 0), (3, 0)])
def test_later_npy_versions(tmp_path, version):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, ARRAYS["plain"], version)
    assert_same(tensorkeep.load(tmp_path / "a.npy"), ARRAYS["plain"])


@compressed_or_not
def test_an_npz_file_is_a_dict(root, compressed):
    fs.write_bytes(uri := f"{root}/arrays.npz", npz(ARRAYS, compressed=compressed))
    assert_same(tensorkeep.load(uri), ARRAYS)
    assert_same(tensorkeep.load(in_small_requests(uri)), ARRAYS)
    assert_same(tensorkeep.load(uri, select="big", dtype="f4"), {"big": numbered(30, 11)})


def test_an_npz_file_may_be_empty(memory_root):
    fs.write_bytes(memory_root, npz({}))
    assert tensorkeep.load(memory_root) == {}


@pytest.mark.parametrize("name", ["plain", "fortran", "big", "both"])
def test_boxes(memory_root, name):
    fs.write_bytes(memory_root, npy(ARRAYS[name]))
    assert_reads_boxes(memory_root, "", ARRAYS[name])
    for compressed in (False, True):
        fs.write_bytes(memory_root, npz(ARRAYS, compressed=compressed))
        assert_reads_boxes(memory_root, name, ARRAYS[name])


def test_a_slice_reads_little_once_its_tensor_has_been_verified(memory_root):
    fs.write_bytes(memory_root, npz({"w": numbered(1000, 64)}))
    faults, sizes = Faults(), []
    with tensorkeep.open_checkpoint(faults.mount(in_small_requests(memory_root, 4096))) as ckpt:
        ckpt["w"][0]
        faults.after(lambda call: sizes.append(call.result), slot=("read", "read_many"))
        assert_same(ckpt["w"][500], numbered(1000, 64)[500])
        assert 0 < sum(sizes) <= 8192
        faults.after(faults.flip_bit, slot=("read", "read_many"))
        with pytest.raises(CorruptCheckpointError, match="checksum"):
            ckpt["w"][900]


class Alarm:
    def __reduce__(self):
        return pytest.fail, ("It was unpickled",)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([Alarm()]), "pickled"),
        (np.zeros(2, [("x", "f4")]), "records"),
        (np.zeros(2, ml_dtypes.bfloat16), "bfloat16"),
    ],
)
def test_what_cannot_be_loaded_is_named_and_spares_the_rest(memory_root, array, cause):
    fs.write_bytes(memory_root, npy(array))
    with pytest.raises(ValueError, match=cause):
        tensorkeep.load(memory_root)
    fs.write_bytes(memory_root, npz({"odd": array, "w": numbered(3)}))
    with pytest.raises(ValueError, match=f"'odd'.*{cause}.*select="):
        tensorkeep.load(memory_root)
    assert_same(tensorkeep.load(memory_root, select="w"), {"w": numbered(3)})


@compressed_or_not
def test_damage_names_the_array_and_the_rest_is_read(memory_root, compressed):
    noise = np.random.default_rng(0).integers(256, size=50_000, dtype="u1")
    fs.write_bytes(memory_root, npz({"a": noise, "b": numbered(5)}, compressed=compressed))
    flip_bit(memory_root, 30_000)
    findings, outs = [], [np.zeros_like(noise), np.zeros(5, "f4")]
    with open_source(locate(memory_root)) as source:
        source.read([Fill(0, outs[0]), Fill(1, outs[1])], ReadOptions(on_damage=findings.append))
    assert [finding.tensors for finding in findings] == [("a",)]
    assert_same(outs[1], numbered(5))
    assert (tensorkeep.load(memory_root, verify=False)["a"] != noise).sum() == 1


@compressed_or_not
def test_a_read_that_is_garbled_once_is_repeated(memory_root, compressed):
    fs.write_bytes(memory_root, npz(ARRAYS, compressed=compressed))
    faults = Faults()
    with tensorkeep.open_checkpoint(faults.mount(memory_root)) as ckpt:
        faults.after(faults.flip_bit, slot="read", nth=1)
        assert_same(ckpt["plain"].read(), ARRAYS["plain"])


def test_sizes_that_no_bytes_back_are_refused_before_allocating(memory_root):
    header = npy(np.zeros(4, "u1")).replace(b"(4,), }" + b" " * 9, b"(4000000000,), }")
    honest = npz({"w": np.zeros(4, "u1")})
    bomb = bytearray(rezipped(honest, zipfile.ZIP_DEFLATED, lambda *_: header))
    struct.pack_into("<I", bomb, bomb.index(b"PK\1\2") + 24, 4_000_000_128)
    twice = bytearray(rezipped(npz({"a": np.zeros(4), "b": np.zeros(4)})))
    struct.pack_into("<I", twice, twice.rindex(b"PK\1\2") + 42, 0)
    cases = [
        (header, "lacks its last 3,999,999,996 bytes"),
        (rezipped(honest, edit=lambda *_: header), "'w.npy', it lacks"),
        (bomb, "cannot hold 4,000,000,128 bytes"),
        (twice, "overlap"),
    ]
    tracemalloc.start()
    try:
        for data, cause in cases:
            fs.write_bytes(memory_root, data)
            with pytest.raises(CorruptCheckpointError, match=cause):
                tensorkeep.load(memory_root)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@compressed_or_not
def test_no_change_to_an_npz_file_gives_wrong_values(memory_root, compressed):
    arrays = {"a": numbered(3, 2), "b": ARRAYS["bytes"], "c": numbered(2, 2, dtype=">i2").T}
    versions = mutations(npz(arrays, compressed=compressed), 1000)
    for loaded in outcomes(memory_root, memory_root, versions):
        assert_same(loaded, arrays)


def test_any_npy_file_loads_or_raises_a_documented_error(memory_root):
    for loaded in outcomes(memory_root, memory_root, mutations(npy(numbered(3, 2)), 1000)):
        assert loaded.nbytes <= 64


@pytest.mark.parametrize("cut", [0, 1, 2, 255, 4096, 9999, 10_000])
def test_crcs_of_parts_join(cut):
    data = np.random.default_rng(0).bytes(10_000)
    for crc in (CRC32, CRC32C):
        assert crc.join(crc.of(data[:cut]), crc.of(data[cut:]), len(data) - cut) == crc.of(data)
    assert (CRC32.of(data), CRC32C.of(b"123456789")) == (zlib.crc32(data), 0xE3069283)


def test_a_small_array_that_was_garbled_on_its_way_is_read_again(memory_root):
    arrays = {"a": numbered(100), "b": numbered(50)}
    fs.write_bytes(memory_root, npz(arrays))
    faults = Faults()
    with open_source(locate(faults.mount(memory_root, cache={"block_size": 0}))) as source:
        outs = [np.zeros_like(array) for array in arrays.values()]
        faults.after(lambda call: outs[0].fill(-1), slot=("read", "read_many"), nth=1)
        source.read(list(map(Fill, range(2), outs)), ReadOptions())
    assert_same(outs, list(arrays.values()))
