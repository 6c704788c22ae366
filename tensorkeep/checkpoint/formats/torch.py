"""torch.save files. Their pickle goes to torch's weights-only loader, and nowhere else.

That loader is shown an archive without its data, and makes tensors on the meta device. They say
where their bytes are, so opening reads none, and reading is parallel and verified on any store.
"""

import io
import re
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import IO, Any

import numpy as np

from ...filesystem import Stat
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ...runtime.dtypes import Array, byte_size, dtype_named, item_size
from ...runtime.flatten import Flattener, flatten_metadata
from ...runtime.registry import runtime_named
from ...runtime.table import HostTensor, RuntimeOps, Shape, Spec
from ...runtime.tree import Node
from .. import limits
from ..boxes import Box
from ..impostors import CUT_SHORT
from ..source import Fill, ReadOptions, Source
from .archive import Archive
from .extent_source import ExtentSource
from .extents import Extent, Stored, dense_axes, elements
from .one_file import OneFileSource
from .opening import MalformedError, UnsupportedError, as_file

_MAX_VALUES = 2 * limits.MAX_TENSORS  # A pickle can name one list many times over, in few bytes.
_MAX_BROADCAST_BYTES = 1 << 30
_REFUSED_GLOBAL = re.compile(r"GLOBAL (\S+)")


def open_archive(archive: Archive, caching: Caching) -> Source:
    torch = _import_torch(archive.location)
    skeleton, extents, big_endian = _strip(archive)
    try:
        state = _load(torch, skeleton, "meta")
    except MalformedError:  # Some kinds of tensor cannot be made without their data.
        return _open_verified(archive, caching)
    walk = _Walk(torch, state, lambda storage: getattr(storage, "_checkpoint_offset", None))
    # An older torch does not say where a storage is, and only torch can apply these two flags.
    if any(at not in extents or t.is_conj() or t.is_neg() for t, at in walk.found):
        return _open_verified(archive, caching)
    source = _TorchArchive(archive.location, archive.stat)
    source.tree, source.specs = walk.tree, walk.specs
    source.stored = [
        (_place(spec, tensor.storage_offset(), tensor.stride(), extents[at], big_endian),)
        for spec, (tensor, at) in zip(walk.specs, walk.found, strict=True)
    ]
    source.checksummed = all(extent.crc is not None for extent in extents.values())
    return source


def _open_verified(archive: Archive, caching: Caching) -> Source:
    """Let torch load it all. Since torch ignores the CRCs, they take a pass of their own."""
    members = archive.members(with_starts=False)
    for member in members:
        archive.read(member, member.extent.size)
    source = open_whole(archive.location, archive.stat, caching)
    source.checksummed = all(member.extent.crc is not None for member in members)
    return source


def open_whole(location: Location, stat: Stat, caching: Caching) -> Source:
    """For the format before PyTorch 1.6, which has no table of contents."""
    torch = _import_torch(location)
    with as_file(location, stat, caching) as file:
        state = _load(torch, file, "cpu")
    walk = _Walk(torch, state, lambda storage: storage.data_ptr())
    arrays = []
    for spec, (tensor, _) in zip(walk.specs, walk.found, strict=True):
        tensor = tensor.detach().resolve_conj().resolve_neg()
        if tensor.is_meta:
            raise UnsupportedError("it holds tensors of the meta device, which have no values")
        if not tensor.is_complex():  # torch gives NumPy no bfloat16.
            tensor = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
        arrays.append(tensor.numpy().view(dtype_named(spec.dtype)))
    return _Loaded(location, walk, arrays)


class _TorchArchive(OneFileSource, ExtentSource):
    format = "torch"


class _Loaded(Source):
    format = "torch"
    checksummed = False

    def __init__(self, location: Location, walk: "_Walk", arrays: list[Array]) -> None:
        self.location, self.tree, self.specs = location, walk.tree, walk.specs
        self.metadata = flatten_metadata(None)
        self._arrays = arrays

    def read(self, fills: Sequence[Fill], options: ReadOptions) -> None:
        sizes = [byte_size(self.specs[fill.tensor].dtype, fill.box.shape) for fill in fills]
        if options.meter:
            options.meter.expect(sum(sizes))
        for fill, size in zip(fills, sizes, strict=True):
            array = self._arrays[fill.tensor]
            fill.put(Box.whole(array.shape), array)
            if options.meter:
                options.meter.advance(size)


class _Walk(Flattener):
    """The tree of what torch has loaded. Equal views of one storage are one tensor."""

    def __init__(self, torch: Any, state: object, identify: Callable[[Any], Any]) -> None:
        super().__init__()
        self._torch, self._identify = torch, identify
        self._describer = replace(runtime_named("numpy"), to_host=self._to_host)
        self._count = 0
        try:
            self.tree = self.run(state, "the file")
        except (TypeError, ValueError) as error:
            raise UnsupportedError(str(error)) from None
        self.specs = [tensor.spec for tensor in self.tensors]
        values: list[Any] = [tensor.data for tensor in self.tensors]
        self.found = [(value, identify(value.untyped_storage())) for value in values]
        """Each tensor, and what identifies its storage."""

    def node(self, value: Any, depth: int) -> Node:
        self._count += 1
        if self._count > _MAX_VALUES:
            raise ValueError(f"it has more than {_MAX_VALUES:,} values, which is the limit")
        return super().node(value, depth)

    def tensor(self, runtime: RuntimeOps, value: object) -> Node:
        return super().tensor(self._describer, value)

    def _to_host(self, value: Any) -> HostTensor:
        torch = self._torch
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            raise TypeError(f"it is a {type(value).__name__}, and not a plain tensor")
        if value.layout != torch.strided or value.is_nested or value.is_quantized:
            raise TypeError("it is sparse, nested or quantized; save it as a dense tensor")
        spec, size = _describe(value.dtype, value.shape)
        storage = value.untyped_storage()
        if size > max(storage.nbytes(), _MAX_BROADCAST_BYTES):
            raise ValueError(f"it stretches {storage.nbytes():,} bytes to the shape {spec.shape}")
        view = (value.storage_offset(), value.stride(), spec, value.is_conj(), value.is_neg())
        return HostTensor(spec, value, (self._identify(storage), view) if value.numel() else None)


@lru_cache(maxsize=1024)
def _describe(dtype: object, shape: Shape) -> tuple[Spec, int]:
    spec = Spec(str(dtype).removeprefix("torch."), tuple(shape))
    limits.check_spec(spec)
    return spec, byte_size(spec.dtype, spec.shape)


def _import_torch(location: Location) -> Any:
    try:
        import torch
    except ImportError as error:
        raise ImportError(
            f"{location} was written by torch.save, and reading that takes PyTorch ({error}); "
            "install tensorkeep[torch]"
        ) from error
    if torch.__version__ < "2.6":  # It compares as a version.
        raise ImportError(
            f"Reading {location} takes PyTorch 2.6 or later, since a file can make an earlier "
            "weights-only loader run code; upgrade torch"
        )
    return torch


def _strip(archive: Archive) -> tuple[IO[bytes], dict[int, Extent], bool]:
    """A copy with empty storages, the real extent for the offset of each, and the byte order."""
    file, extents, big_endian = io.BytesIO(), {}, False
    with zipfile.ZipFile(file, "w") as skeleton:
        for member in archive.members(with_starts=False):
            name = member.name.partition("/")[2]
            if name == "constants.pkl":
                raise UnsupportedError("it is a TorchScript program; save the module's state_dict")
            if name == "byteorder":
                big_endian = archive.read(member, 16) == b"big"
            elif name == "data.pkl":
                skeleton.writestr("a/version", b"3\n")
                skeleton.writestr("a/data.pkl", archive.read(member, limits.MAX_SECTION_BYTES))
            elif name.startswith("data/"):
                skeleton.writestr(zipfile.ZipInfo(f"a/{name}"), b"")
                extents[file.tell()] = member.extent
    file.seek(0)
    return file, extents, big_endian


def _load(torch: Any, file: IO[bytes], device: str) -> object:
    try:
        return torch.load(file, map_location=device, weights_only=True, mmap=False)
    except (MemoryError, Warning):  # A warning is raised only where the user has asked for that.
        raise
    except Exception as error:  # A garbled pickle can raise anything.
        if refused := _REFUSED_GLOBAL.search(str(error)):
            raise UnsupportedError(
                f"it holds a {refused[1]!r:.100}, and unpickling that could run any code; save a "
                "state_dict, or if you trust the file, see torch.serialization.add_safe_globals"
            ) from None
        if "Unsupported operand 149" in str(error):
            raise UnsupportedError(
                "torch's weights-only loader cannot read pickle protocol 4 or later; save it with "
                "the default protocol"
            ) from None
        if isinstance(error, EOFError) or "unexpected EOF" in str(error):
            raise MalformedError(f"it ends too soon, {CUT_SHORT}") from None
        reason = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise MalformedError(f"torch's weights-only loader rejects it ({reason!r:.200})") from None


def _place(spec: Spec, first: int, strides: Shape, extent: Extent, big_endian: bool) -> Stored:
    if 0 in spec.shape:
        return Stored(Extent(extent.shard, extent.offset, 0), 0, 0)
    width, size, axes = _layout(spec, strides)
    stored = Stored(extent, first * width, size, big_endian=big_endian)
    if first < 0 or stored.begin + size > extent.size:
        raise MalformedError(f"a tensor of shape {spec.shape} is larger than its stored bytes")
    if axes is None:
        if byte_size(spec.dtype, spec.shape) > max(size, _MAX_BROADCAST_BYTES):
            raise UnsupportedError(f"it stretches {size:,} bytes to the shape {spec.shape}")
        stored.decode = partial(_strided, spec, strides, big_endian)
    elif axes != tuple(range(len(axes))):
        stored.axes = axes
    return stored


@lru_cache(maxsize=1024)
def _layout(spec: Spec, strides: Shape) -> tuple[int, int, Shape | None]:
    """The size of an element, the bytes from the first to the last, and the `dense_axes`."""
    if min(strides, default=0) < 0:
        raise MalformedError(f"a tensor of shape {spec.shape} has a negative stride")
    width = item_size(spec.dtype)
    reach = sum((n - 1) * stride for n, stride in zip(spec.shape, strides, strict=True)) + 1
    return width, reach * width, dense_axes(spec.shape, strides)


def _strided(spec: Spec, strides: Shape, big_endian: bool, data: memoryview, verify: bool) -> Array:
    values = elements(data, spec.dtype, big_endian)
    steps = [s * values.itemsize if n > 1 else 0 for n, s in zip(spec.shape, strides, strict=True)]
    return np.ndarray(spec.shape, values.dtype, values.view(np.uint8), 0, steps)
