"""The zarr v3 byte layout and metadata of an episode.

zarr-python builds a shard in memory and spends milliseconds on each indexed read, so the store streams these
few structures itself. The tests check that zarr-python reads them.
"""

import hashlib
import struct
from collections.abc import Sequence
from typing import Any

import google_crc32c
import numpy as np

from egopipe.data.store.manifest import Codec

METADATA = "zarr.json"
CRC_SIZE = 4
INDEX_ENTRY_SIZE = 16  # a chunk's offset and size, as two little-endian uint64
VLEN_HEADER = struct.Struct("<II")  # the number of items, always 1, and the size of that item

_CHECKED_BYTES = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]


def crc_of(data: bytes | np.ndarray) -> bytes:
    """Return the CRC-32C that zarr's `crc32c` codec appends."""
    return int(google_crc32c.value(data)).to_bytes(CRC_SIZE, "little")


def tail_size(frames: int) -> int:
    """Return the size of a shard's tail: its last frame's checksum, the index and the index's checksum."""
    return CRC_SIZE + frames * INDEX_ENTRY_SIZE + CRC_SIZE


def seal_of(tail: bytes) -> str:
    """Return the short hash of a shard's tail that the manifest keeps."""
    return hashlib.sha256(tail).hexdigest()[:16]


def shard_key(codec: Codec) -> str:
    """Return the file name of a camera array's single shard."""
    return "c.0" if codec == "jpeg" else "c.0.0.0.0"


def group_metadata(attributes: dict[str, Any]) -> dict[str, Any]:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def column_metadata(shape: Sequence[int], data_type: str) -> dict[str, Any]:
    return _one_file_array(shape, data_type, False if data_type == "bool" else 0, _CHECKED_BYTES, {})


def camera_metadata(frames: int, height: int, width: int, codec: Codec) -> dict[str, Any]:
    """Return a camera's array metadata.

    Raw frames are uint8 (T, H, W, 3), and JPEG frames are T byte strings.
    """
    is_raw = codec == "raw"
    frame_shape = [height, width, 3] if is_raw else []
    sharding = {
        "name": "sharding_indexed",
        "configuration": {
            "chunk_shape": [1, *frame_shape],
            "codecs": _CHECKED_BYTES
            if is_raw
            else [{"name": "vlen-bytes", "configuration": {}}, {"name": "crc32c"}],
            "index_codecs": _CHECKED_BYTES,
            "index_location": "end",
        },
    }
    data_type, fill_value = ("uint8", 0) if is_raw else ("variable_length_bytes", "")
    attributes = {"codec": codec, "height": height, "width": width}
    return _one_file_array([frames, *frame_shape], data_type, fill_value, [sharding], attributes)


def _one_file_array(
    shape: Sequence[int],
    data_type: str,
    fill_value: object,
    codecs: Sequence[object],
    attributes: dict[str, Any],
) -> dict[str, Any]:
    """Return the metadata of an array that is stored as a single chunk."""
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": data_type,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(shape)}},
        # Dots, not slashes, save a chain of folders for every array.
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": fill_value,
        "codecs": codecs,
        "attributes": attributes,
    }
