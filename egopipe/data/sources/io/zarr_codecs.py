"""Size-limited decompressors for zarr. Its own would decompress a chunk of any size."""

import asyncio
import lzma
import math
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numcodecs
from numcodecs.abc import Codec
from zarr.abc.codec import BytesBytesCodec

from egopipe.data.sources import limits
from egopipe.data.sources.io.arrays import ArrayInfo
from egopipe.data.sources.io.unpacking import unpacked

_STREAMS = {"zstd": "zstd", "gzip": "gzip", "zlib": "gzip", "bz2": "bz2", "lzma": "lzma"}
# These unpack as many bytes as their header says, at this offset.
_BLOCKS = {"blosc": (numcodecs.Blosc, 4), "lz4": (numcodecs.LZ4, 0)}
_IMAGE_PREFIX = "imagecodecs_"
_LEAST_LIMIT = 64 * 2**20


class _BoundedV2(Codec):
    codec_id = "bounded"

    def __init__(self, method: str, limit: int, where: str, options: Mapping[str, Any]) -> None:
        self.method, self.limit, self.where, self.options = method, limit, where, options

    def decode(self, buf: Any, out: None = None) -> Any:
        if self.method in _STREAMS:
            return unpacked(buf, _STREAMS[self.method], self.where, self.limit, **self.options)
        if self.method in _BLOCKS:
            codec, offset = _BLOCKS[self.method]
            header = bytes(memoryview(buf)[:16])
            limits.check_unpacked(
                int.from_bytes(header[offset : offset + 4], "little"), self.where, self.limit
            )
            if self.method == "blosc" and int.from_bytes(header[12:], "little") != len(buf):
                raise ValueError("a chunk is not as long as its header says")
            return codec().decode(buf)
        return self._image(bytes(buf))

    def _image(self, data: bytes) -> Any:
        """Decodes an image into room for exactly one chunk, so that a larger one is an error."""
        import imagecodecs

        if self.method == "jpeg2k":  # its decoder compares the sizes only afterwards
            right, bottom, left, top, channels = _jpeg2000_extent(data)
            limits.check_unpacked((right - left) * (bottom - top) * channels, self.where, self.limit)
            return imagecodecs.jpeg2k_decode(data)
        return getattr(imagecodecs, f"{self.method}_decode")(data, out=bytearray(self.options["size"]))

    def encode(self, buf: Any) -> bytes:
        raise NotImplementedError


def _jpeg2000_extent(data: bytes) -> tuple[int, ...]:
    """Returns the right, bottom, left and top edges and the channels, of the largest codestream."""
    starts = (match.end() for match in re.finditer(b"\xff\x4f\xff\x51", data[:-38]))
    extents = [struct.unpack_from(">4xIIII16xH", data, start) for start in starts]
    return max(extents, key=lambda each: (each[0] - each[2]) * (each[1] - each[3]) * each[4])


@dataclass(frozen=True)
class _BoundedV3(BytesBytesCodec):
    method: str
    limit: int
    where: str
    options: Mapping[str, Any]
    is_fixed_size = False

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        decode = _BoundedV2(self.method, self.limit, self.where, self.options).decode
        return chunk_spec.prototype.buffer.from_bytes(await asyncio.to_thread(decode, chunk_data.to_bytes()))

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError


def with_bounded_codecs(metadata: dict[str, Any], array: ArrayInfo) -> dict[str, Any]:
    """Returns a copy of an array's metadata, of either zarr format, with the decompressors replaced."""
    where, limit = f"A chunk of {array}", limits.MAX_READ_BYTES
    if array.is_numeric:  # a filter may store each number in 8 bytes
        limit = min(limit, max(8 * math.prod(array.chunks), _LEAST_LIMIT))

    def bounded(codec: Any) -> Any:
        settings = codec.get("configuration") or codec
        if codec.get("name") == "sharding_indexed":
            return {**codec, "configuration": with_bounded_codecs(settings, array)}
        name = str(codec.get("id", codec.get("name"))).removeprefix("numcodecs.")
        options = {}
        if name.startswith(_IMAGE_PREFIX):
            # Decoding needs none of the stored settings, some of which newer codecs would refuse.
            options = {"size": min(limit, math.prod(array.chunks) * array.dtype.itemsize)}
        elif name == "lzma" and settings.get("format") == lzma.FORMAT_RAW:
            options = {"format": lzma.FORMAT_RAW, "filters": settings.get("filters")}
        elif name not in _STREAMS and name not in _BLOCKS:
            return codec
        return (_BoundedV2 if "id" in codec else _BoundedV3)(
            name.removeprefix(_IMAGE_PREFIX), limit, where, options
        )

    changed = {key: list(map(bounded, metadata[key])) for key in ("filters", "codecs") if metadata.get(key)}
    if metadata.get("compressor"):
        changed["compressor"] = bounded(metadata["compressor"])
    return {**metadata, **changed}
