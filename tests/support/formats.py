"""Checks that every format has to pass, and files as other tools write them."""

import dataclasses
import io
import json
import random
import zipfile

import numpy as np
import safetensors.numpy

import tensorkeep
from tensorkeep import filesystem as fs
from tensorkeep.checkpoint.foreign.detect import open_source
from tensorkeep.checkpoint.load.source import Fill, ReadOptions
from tensorkeep.checkpoint.progress import Meter
from tensorkeep.filesystem.location import locate
from tensorkeep.testing.faults import serve

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 548105171\n" % (
    b"2" * 64
)


def numbered(*shape, dtype="float32"):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npz(arrays, *, compressed=False):
    (np.savez_compressed if compressed else np.savez)(file := io.BytesIO(), **arrays)
    return file.getvalue()


def rezipped(data, compression=zipfile.ZIP_STORED, edit=lambda name, content: content):
    with (
        zipfile.ZipFile(io.BytesIO(data)) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w") as new,
    ):
        for name in reversed(old.namelist()):
            new.writestr(name, edit(name, old.read(name)), compression)
    return file.getvalue()


def with_pickle(data, pickled, compression=zipfile.ZIP_STORED):
    """A torch.save archive with another pickle."""
    return rezipped(data, compression, lambda name, old: pickled if name.endswith(".pkl") else old)


def sharded(arrays):
    """The files of a Hugging Face folder with a shard for each array."""
    homes = {
        name: f"model-{n:05}-of-{len(arrays):05}.safetensors" for n, name in enumerate(arrays, 1)
    }
    files = {homes[name]: safetensors.numpy.save({name: array}) for name, array in arrays.items()}
    index = json.dumps({"metadata": {}, "weight_map": homes}, indent=2, ensure_ascii=False)
    return files | {"model.safetensors.index.json": index.encode()}


def in_small_requests(uri, size=256):
    """The same place, on a store that moves so few bytes at a time that small tensors span many."""
    location = locate(uri)
    ops = location.store.plugin
    capabilities = dataclasses.replace(ops.capabilities, request_size=size)
    return serve(dataclasses.replace(ops, capabilities=capabilities), location)


class Elsewhere:
    """A destination that is no ndarray, like a tensor on a device."""

    def __init__(self, shape, dtype):
        self.shape, self.dtype, self.values = shape, np.dtype(dtype), np.zeros(shape, dtype)

    def __setitem__(self, index, values):
        assert values.dtype == self.dtype
        self.values[index] = values


def assert_reads_boxes(uri, name, expected):
    """Random boxes, with and without casts and checksums, into arrays and other destinations."""
    rng = random.Random(0)
    with open_source(locate(in_small_requests(uri))) as source:
        tensor = source.leaves.nodes[source.leaves.names.index(name)]
        for turn in range(16):
            bounds = [sorted(rng.sample(range(n + 1), 2)) for n in expected.shape]
            start, shape = tuple(a for a, _ in bounds), tuple(b - a for a, b in bounds)
            array, other = np.zeros(shape, expected.dtype.newbyteorder("=")), Elsewhere(shape, "f8")
            reports = []
            meter = Meter(lambda *report, reports=reports: reports.append(report))
            fills = [Fill(tensor, array, start), Fill(tensor, other, start)]
            source.read(fills, ReadOptions(verify=turn % 2 == 0, meter=meter))
            wanted = expected[tuple(slice(*bound) for bound in bounds)]
            assert array.tolist() == wanted.tolist() == other.values.tolist()
            assert reports[-1][0] == reports[-1][1] > 0


def mutations(data, count, seed=0):
    rng = random.Random(seed)
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 5])):
            at = rng.randrange(len(changed) or 1)
            size = rng.choice([1, 2, 4, 8])
            match rng.randrange(6):
                case 0:
                    del changed[at:]
                case 1:
                    del changed[at : at + size]
                case 2:
                    changed[at:at] = rng.randbytes(size)
                case 3:
                    changed[at : at + size] = rng.choice([b"\0", b"\xff", b"9"]) * size
                case _:
                    changed[at : at + 1] = bytes(
                        b ^ 1 << rng.randrange(8) for b in changed[at:][:1]
                    )
        yield bytes(changed)


def outcomes(uri, file, versions):
    """What loading `uri` gives for each version of `file`, where it raises no documented error."""
    refused = 0
    for data in versions:
        fs.write_bytes(file, data)
        try:
            yield tensorkeep.load(uri)
        except (tensorkeep.CorruptCheckpointError, ValueError) as error:
            assert type(error) in (tensorkeep.CorruptCheckpointError, ValueError)
            assert uri.partition("://")[0] + "://" in str(error)
            refused += 1
    assert refused
