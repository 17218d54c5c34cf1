"""Size-limited decompressors for zarr. Its own would decompress a chunk of any size."""

import asyncio
import lzma
import math
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from numcodecs.abc import Codec
from zarr.abc.codec import BytesBytesCodec

from egopipe.data.sources import limits
from egopipe.data.sources.io.arrays import ArrayInfo

# Blosc and LZ4 are not here, since their formats end at 2 GiB a chunk. Arrow's gzip reads zlib too.
_STREAMS = {"zstd": "zstd", "gzip": "gzip", "zlib": "gzip", "bz2": "bz2", "lzma": "lzma"}
_PIECE = 4 * 2**20


class _BoundedV2(Codec):
    codec_id = "bounded"

    def __init__(self, method: str, limit: int, where: str) -> None:
        self.method, self.limit, self.where = method, limit, where

    def decode(self, buf: Any, out: None = None) -> bytes:
        packed, pieces, size = pa.BufferReader(buf), [], 0
        with (
            lzma.open(packed)
            if self.method == "lzma"
            else pa.CompressedInputStream(packed, self.method) as file
        ):
            while piece := file.read(_PIECE):
                limits.check_unpacked(size := size + len(piece), self.where, self.limit)
                pieces.append(piece)
        return b"".join(pieces)

    def encode(self, buf: Any) -> bytes:
        raise NotImplementedError


@dataclass(frozen=True)
class _BoundedV3(BytesBytesCodec):
    method: str
    limit: int
    where: str
    is_fixed_size = False

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        decode = _BoundedV2(self.method, self.limit, self.where).decode
        return chunk_spec.prototype.buffer.from_bytes(await asyncio.to_thread(decode, chunk_data.to_bytes()))

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError


def with_bounded_codecs(metadata: dict[str, Any], array: ArrayInfo) -> dict[str, Any]:
    """Returns a copy of an array's metadata, of either zarr format, with the decompressors replaced."""
    where, limit = f"A chunk of {array}", limits.MAX_READ_BYTES
    if array.is_numeric:  # a filter may store each number in 8 bytes
        limit = min(limit, max(8 * math.prod(array.chunks), 16 * _PIECE))

    def bounded(codec: Any) -> Any:
        settings = codec.get("configuration") or codec
        if codec.get("name") == "sharding_indexed":
            return {**codec, "configuration": with_bounded_codecs(settings, array)}
        method = _STREAMS.get(str(codec.get("id", codec.get("name"))).removeprefix("numcodecs."))
        if method is None or settings.get("format") == lzma.FORMAT_RAW:
            return codec
        return (_BoundedV2 if "id" in codec else _BoundedV3)(method, limit, where)

    changed = {key: list(map(bounded, metadata[key])) for key in ("filters", "codecs") if metadata.get(key)}
    if metadata.get("compressor"):
        changed["compressor"] = bounded(metadata["compressor"])
    return {**metadata, **changed}
