"""Targets for other tools' formats."""

import io
import json
import warnings
import zipfile

import cramjam
import numpy as np

import tensorkeep
from tests.fuzz.oracle import ROOT, attempt, read, stored
from tests.support.formats import npy, numbered, sharded
from tests.support.internals import CRC32C, bundle_index
from tests.support.internals import foreign_staging as staging

_ARRAYS = [
    *(numbered(2, 3), numbered(3, 2, dtype=">i2").T, np.array(["ab", "c"]), np.zeros((0, 2))),
    np.array(5, "M8[s]"),
]
_DESCRIPTIONS = [
    "|O",
    "|V2",
    "<U999999999",
    "|S0",
    "<M8[0s]",
    ">f16",
    ">c32",
    "<m8",
    "<M8[999999999Y]",
    "<M8[as]",
    "|b1",
    [],
    0,
]
_ODD_MEMBERS = [("a.npy", "a.npy"), ("a", "b/"), ("é.npy", "__MACOSX/é.npy")]
_SPELLINGS = [b'"c"'] * 12 + [b'"a"', rb'"\u0061"', rb'"b\u003a0"', b'"__metadata__"']
_SHARDED = sharded({"a": numbered(2, 3), "b": numbered(2)})


def safetensors(choices):
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
        "b:0": {"dtype": "BF16", "shape": [], "data_offsets": [24, 26]},
        "c": {"dtype": "U8", "shape": [0, 2], "data_offsets": [26, 26]},
        "d": {"dtype": "F4", "shape": [1, 4], "data_offsets": [26, 28]},
        "e": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [28, 31]},
    }
    text = json.dumps(choices.edit(header)).encode()
    text = choices.perhaps_scramble(text.replace(b'"c"', choices.one_of(_SPELLINGS)))
    content = choices.perhaps_scramble(len(text).to_bytes(8, "little") + text + bytes(range(31)))
    return read(choices, {"m.safetensors": content}, "m.safetensors")


def huggingface(choices):
    files = dict(_SHARDED)
    text = json.dumps(choices.edit(json.loads(files.pop("model.safetensors.index.json"))))
    index = text.encode(choices.one_of(["utf-8", "utf-8", "utf-8-sig", "utf-16"]))
    name = f"model.safetensors.{choices.one_of(['index', 'index.fp16', 'fp16.index'])}.json"
    files[name] = choices.perhaps_scramble(index)
    return read(choices, files, choices.one_of([name, name, name, ""]))


def export_note(choices):
    """What an unfinished export leaves in the place of the index. Only a sound one is followed."""
    index, stage = "model.safetensors.index.json", f"{staging.PREFIX}0123456789abcdef"
    note = sound = staging.note_on(stage)
    if choices.below(4):
        note = choices.scramble(note)
        if choices.below(4):  # A file of another size is never taken for a note.
            note = choices.one_of([note[: len(sound)], note[-len(sound) :]]).ljust(len(sound))
    files = _SHARDED | {index: note, "config.json": b"old", f"{stage}/config.json": b"new"}
    files[stage + staging.ENTRY_SUFFIX] = _SHARDED[index]
    if is_partial := choices.below(8) == 7:
        del files[choices.one_of([name for name in files if name.startswith(stage)])]
    with stored(files):
        checkpoint = attempt(tensorkeep.open_checkpoint, ROOT)
        assert (checkpoint is not None) == (note == sound and not is_partial)
        if checkpoint is not None:
            with checkpoint:
                assert dict(checkpoint.files) == {"config.json": b"new"}
    return checkpoint is not None


def numpy_file(choices):
    return read(choices, {"m.npy": _npy(choices)}, "m.npy")


def numpy_archive(choices):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(file, "w") as archive:
        for name in choices.one_of([("a.npy", "b.npy")] * 13 + _ODD_MEMBERS):
            entry = zipfile.ZipInfo(name)
            entry.compress_type = choices.one_of([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
            with archive.open(entry, "w", force_zip64=bool(choices.below(2))) as member:
                member.write(_npy(choices) if choices.below(4) == 3 else npy(_ARRAYS[0]))
    content = choices.scramble(file.getvalue()) if choices.below(4) else file.getvalue()
    return read(choices, {"m.npz": content}, "m.npz")


def _npy(choices):
    array = choices.one_of(_ARRAYS)
    fields = np.lib.format.header_data_from_array_1_0(array) | {"shape": list(array.shape)}
    fields = choices.edit(fields, _DESCRIPTIONS)
    if isinstance(fields.get("shape"), list):
        fields["shape"] = tuple(fields["shape"])
    text = choices.perhaps_scramble(repr(fields).encode())
    start = b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little")
    return choices.perhaps_scramble(start + text + array.tobytes("A"))


def bundle(choices):
    """Messages are dicts by field number, and a list is a repeated field."""
    floats, lengths = numbered(2, 3).tobytes(), np.array([1, 2], "<u4").tobytes()
    strings = _masked(lengths).to_bytes(4, "little") + b"abc"

    def entry(dtype, shape, offset, size, covered):
        return {1: dtype, 2: {2: [{1: n} for n in shape]}, 4: offset, 5: size, 6: _masked(covered)}

    slices = [{1: [{1: row, 2: 1}, {}]} for row in (0, 1)]
    entries = {
        b"": {1: 1, 2: 0, 3: {1: 1, 2: 0}},
        b"\0p\0\1\1\2\x80\x81\x80\x7f": entry(1, (1, 3), 0, 12, floats[:12]),
        b"\0p\0\1\1\2\x81\x81\x80\x7f": entry(1, (1, 3), 12, 12, floats[12:]),
        b"a": entry(1, (2, 3), 24, 24, floats) | {3: 0},
        b"p": {1: 1, 2: {2: [{1: 2}, {1: 3}]}, 7: slices},
        b"s": entry(7, (2,), 48, 9, lengths + strings),
    }
    rows = [(0, key, _message(value)) for key, value in choices.edit(entries).items()]
    method = choices.one_of([0, 0, 0, 1])

    def alter(block):
        return choices.perhaps_scramble(snappy(block) if method else block)

    files = {
        "m.index": choices.perhaps_scramble(bundle_table(rows, alter, method)),
        "m.data-00000-of-00001": choices.perhaps_scramble(floats * 2 + b"\1\2" + strings),
        "checkpoint": choices.perhaps_scramble(b'model_checkpoint_path: "C:\\\\run\\\\\\155"\n'),
    }
    return read(choices, files, choices.one_of(["m.index", "m.index", "m.index", ""]))


def bundle_entry(choices):
    """One entry by itself, which the shortcut for usual ones must read as the full parser does."""
    fields = {1: 1, 2: {2: [{1: 2}, {1: 300}]}, 3: 1, 4: 1 << 33, 5: 2400}
    message = _message(choices.edit(fields)) + b"\x35" + choices.take(4).ljust(4)
    message = choices.scramble(message) if choices.below(2) else message
    outcomes = []
    for parse in (bundle_index._entry, bundle_index._any_entry):
        try:
            outcomes.append(parse(message))
        except (LookupError, TypeError):  # Which `decode` reports as damage.
            outcomes.append(None)
    assert outcomes[0] == outcomes[1]
    return outcomes[0] is not None


def bundle_table(rows, alter=bytes, method=0):
    """A LevelDB table of (bytes shared with the last key, the rest of the key, value)."""

    def block(rows):
        pairs = (
            _varints(shared, len(key), len(value)) + key + value for shared, key, value in rows
        )
        content = alter(b"".join(pairs) + bytes(4) + b"\1\0\0\0") + bytes([method])
        return content + _masked(content).to_bytes(4, "little")

    first = block(rows)
    index = block([(0, b"\xff", _varints(0, len(first) - 5))])
    footer = _varints(0, 0, len(first), len(index) - 5).ljust(40, b"\0")
    return first + index + footer + bytes.fromhex("57fb808b247547db")


def snappy(block):
    return bytes(cramjam.snappy.compress_raw(block))


def _message(value):
    if not isinstance(value, dict):
        return str(value).encode()
    encoded = b""
    for number, items in value.items():
        for item in items if isinstance(items, list) else [items]:
            if not isinstance(number, int):
                encoded += number
            elif isinstance(item, int):
                encoded += _varints(number << 3, item % (1 << 64))
            else:
                encoded += _varints(number << 3 | 2, len(inner := _message(item))) + inner
    return encoded


def _varints(*numbers):
    encoded = bytearray()
    for number in numbers:
        while number > 0x7F:
            encoded.append(number & 0x7F | 0x80)
            number >>= 7
        encoded.append(number)
    return bytes(encoded)


def _masked(data):
    crc = CRC32C.of(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
