"""A cache of recently read episodes, for formats whose table and cameras come from one read."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_KEPT_BYTES = 128 * 2**20
_KEPT_AT_LEAST = 2  # whatever their size, since all threads that write an episode need it

_Value = TypeVar("_Value")


class RecentCache(Generic[_Value]):
    """A least-recently-used cache with a size limit. Threads that ask for the same key share one read."""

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
