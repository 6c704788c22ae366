"""The checksums by which the server verifies what we send."""

import base64
import hashlib
from collections.abc import Mapping

from fastcrc import crc32

from tensorkeep import filesystem as fs


def checksum_of(data: fs.Rope, algorithm: str) -> dict[str, str]:
    """The request parameter that has the server verify these bytes."""
    if algorithm == "md5":
        md5 = hashlib.md5(usedforsecurity=False)
        for buffer in data.buffers:
            md5.update(buffer)
        return {"ContentMD5": base64.b64encode(md5.digest()).decode()}
    crc = 0
    for buffer in data.buffers:
        crc = crc32.iso_hdlc(buffer, crc)
    return {"ChecksumCRC32": base64.b64encode(crc.to_bytes(4)).decode()}


def confirm_unchanged(data: fs.Rope, parameters: Mapping[str, object]) -> None:
    """Raise unless `data` still has the checksum in `parameters`, since no retry could succeed."""
    algorithm = "md5" if "ContentMD5" in parameters else "crc32"
    if not checksum_of(data, algorithm).items() <= parameters.items():
        raise RuntimeError(
            "The data changed while it was being uploaded, so it was not published; "
            "pause whatever changes it, or write a copy"
        ) from None
