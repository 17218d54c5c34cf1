"""Decompresses data, and stops at a limit whatever size the data claims to have."""

import lzma
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from egopipe.data.sources import limits

_PIECE = 4 * 2**20


def pieces(packed: Any, method: str, where: object, limit: int, **options: Any) -> Iterator[bytes]:
    """Yields a file's content in pieces.

    `method` is zstd, lz4 (with frames), gzip (which reads zlib too), bz2 or lzma. Only lzma has `options`.
    """
    size = 0
    with (
        lzma.open(packed, **options) if method == "lzma" else pa.CompressedInputStream(packed, method) as file
    ):
        while piece := file.read(_PIECE):
            limits.check_unpacked(size := size + len(piece), where, limit)
            yield piece


def unpacked(data: Any, method: str, where: object, limit: int | None = None, **options: Any) -> bytes:
    """Returns decompressed bytes. The default limit is that of anything that is read in one piece."""
    limit = limits.MAX_READ_BYTES if limit is None else limit
    return b"".join(pieces(pa.BufferReader(data), method, where, limit, **options))
