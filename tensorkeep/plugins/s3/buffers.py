"""The caller's buffers as the body of a request."""

import base64
import hashlib
import io

from fastcrc import crc32

from tensorkeep import filesystem as fs

_SEND_BYTES = 2 << 20
_GATHER_BYTES = 128 << 10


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


class Body:
    """A rope as the file that boto sends. Large buffers go to the socket as they are."""

    def __init__(self, data: fs.Rope) -> None:
        self.tried = False
        self._data = data
        self._position = 0

    def read(self, size: int = -1) -> bytes | memoryview:
        """The next bytes: however many suit, since the sender takes whatever it gets."""
        at = self._position
        near = self._data.cut(at, at + _GATHER_BYTES).buffers
        # For small buffers, a copy costs less than a system call for each.
        data = self._data.cut(at, at + _SEND_BYTES).buffers[0] if len(near) == 1 else b"".join(near)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def tell(self) -> int:
        return self._position
