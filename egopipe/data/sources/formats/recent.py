"""What was read last, for formats in which an episode's table and cameras come out of one reading."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_KEPT_BYTES = 128 * 2**20
_KEPT_AT_LEAST = 2  # however large they are, since the threads that write one episode all ask for it

_Value = TypeVar("_Value")


class Recent(Generic[_Value]):
    """Keeps values up to a total size. Threads that ask for the same key at once share one reading."""

    def __init__(self, size_of: Callable[[_Value], int]) -> None:
        self._size_of = size_of
        self._kept: OrderedDict[Hashable, _Value] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()
        self._readings: dict[Hashable, threading.Lock] = {}

    def get(self, key: Hashable, read: Callable[[], _Value]) -> _Value:
        with self._readings.setdefault(key, threading.Lock()):
            with self._lock:
                if key in self._kept:
                    self._kept.move_to_end(key)
                    return self._kept[key]
            value = read()
            with self._lock:
                self._kept[key] = value
                self._bytes += self._size_of(value)
                while self._bytes > _KEPT_BYTES and len(self._kept) > _KEPT_AT_LEAST:
                    self._bytes -= self._size_of(self._kept.popitem(last=False)[1])
            return value
