"""CRC32C, by which the service and we check each other's bytes."""

import base64

from fastcrc import crc32

from tensorkeep import filesystem as fs


def crc32c(data: fs.Rope, so_far: int = 0) -> int:
    for buffer in data.buffers:
        so_far = crc32.iscsi(buffer, so_far)
    return so_far


def encode_crc(crc: int) -> str:
    return base64.b64encode(crc.to_bytes(4)).decode()
