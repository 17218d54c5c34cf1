"""Pack and unpack openpi's messages: msgpack, with each NumPy array as a map of bytes, type and shape."""

import math
import re
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from egopipe.base.errors import InputError

# Numbers, booleans and text. An object array would turn a client's bytes into pointers.
_PLAIN_TYPE = re.compile(r"[<>|=]?([biuf][1248]|[SU][0-9]{1,6})")
_LONGEST_TEXT = 1 << 16
# One byte on the wire can become a Python object of sixty. This admits a 480x640 image as nested lists.
_MOST_ITEMS = 2_000_000
_REMEDY = "Pack the observation with openpi_client.msgpack_numpy."


def pack(message: Mapping[str, Any]) -> bytes:
    return msgpack.packb(message, default=_array_as_map)


def unpack(message: bytes | str) -> Any:
    """Decode a client's message, or raise `InputError`. Its arrays are read-only."""
    if isinstance(message, str):
        raise InputError(f"The message is text, and should be binary. {_REMEDY}")
    containers = _Containers()
    try:
        return msgpack.unpackb(
            message,
            object_hook=containers.map,
            list_hook=containers.list,
            max_str_len=_LONGEST_TEXT,
            max_array_len=_LONGEST_TEXT,
            max_map_len=_LONGEST_TEXT,
            max_ext_len=0,
        )
    except InputError:
        raise
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        cause = str(error) or type(error).__name__
        raise InputError(f"The message is not valid msgpack ({cause}). {_REMEDY}") from None


def _array_as_map(array: np.ndarray) -> dict[bytes, Any]:
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


class _Containers:
    """Hooks for msgpack that decode arrays, and check and count the items of each list and map."""

    def __init__(self) -> None:
        self._items = 0

    def map(self, entries: dict[Any, Any]) -> Any:
        self._count(len(entries))
        if b"__ndarray__" in entries:
            return _array(entries)
        # A NumPy scalar's data is already a plain number or text.
        return entries.get(b"data") if b"__npgeneric__" in entries else entries

    def list(self, items: list[Any]) -> list[Any]:
        self._count(len(items))
        if all(isinstance(item, dict) for item in items):  # the observations in `past`
            return items
        # NumPy would pad every item of such a list to the size of the longest.
        if not all(isinstance(item, int | float | list) or _is_numeric(item) for item in items):
            raise InputError("The message has a list of something other than numbers.")
        return items

    def _count(self, items: int) -> None:
        self._items += items + 1
        if self._items > _MOST_ITEMS:
            raise InputError(f"The message has over {_MOST_ITEMS:,} values in lists. Send NumPy arrays.")


def _is_numeric(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind not in "SU"


def _array(entries: Mapping[bytes, Any]) -> np.ndarray:
    data, name, shape = (entries.get(key) for key in (b"data", b"dtype", b"shape"))
    if not (isinstance(name, str) and _PLAIN_TYPE.fullmatch(name)):
        raise InputError(f"An array in the message has the type {name!r:.40}. Send numbers or text.")
    has_shape = isinstance(shape, list) and all(type(side) is int and side >= 0 for side in shape)
    if not (isinstance(data, bytes) and isinstance(shape, list) and has_shape and len(shape) <= 32):
        raise InputError(f"An array in the message lacks its data or a valid shape. {_REMEDY}")
    dtype = np.dtype(name)
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise InputError(
            f"An array in the message has {len(data)} bytes, which is not {dtype} of the shape "
            f"{tuple(shape)}. {_REMEDY}"
        )
    return np.frombuffer(data, dtype).reshape(shape)
