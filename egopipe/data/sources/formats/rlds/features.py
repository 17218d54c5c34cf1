"""Parses `features.json`, and decodes a record's lists by it."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from egopipe.base.errors import InputError
from egopipe.data.sources import limits
from egopipe.data.sources.formats.rlds.records import AGAIN, Record
from egopipe.data.sources.io.images import image_size

_NUMBER_TYPES = {
    "bool",
    *(f"float{bits}" for bits in (16, 32, 64)),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}


@dataclass(frozen=True)
class StepFeature:
    """One entry of a step."""

    key: str  # such as observation/state
    kind: str  # tensor, image, text or other
    shape: tuple[int, ...] = ()  # with -1 for a length that varies
    dtype: str = ""
    encoding: str = "none"

    @property
    def is_numbers(self) -> bool:
        return self.kind == "tensor" and self.dtype in _NUMBER_TYPES and all(size > 0 for size in self.shape)

    @property
    def is_color(self) -> bool:
        if self.kind == "image":
            return self.dtype == "uint8" and self.shape[2:] in ((3,), (4,))
        return self.is_numbers and self.dtype == "uint8" and image_size(self.shape) is not None

    @property
    def is_coded_text(self) -> bool:
        """Returns whether it could be UTF-8 as integers that are padded with zeros, as in language_table."""
        return self.is_numbers and self.dtype in ("int32", "int64", "uint8") and len(self.shape) == 1

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def describe(self) -> str:
        if self.is_color or self.kind == "image":
            return "camera" if self.is_color and "depth" not in self.key.lower() else "depth"
        return f"{'x'.join(map(str, self.shape)) or 1} a frame" if self.is_numbers else "not numbers"

    def steps(self, record: Record, where: str) -> int:
        """Returns the number of steps that the record holds of this feature."""
        values = self._list(record, where)
        if not self._is_flat:
            return len(values)
        if len(values) % self.width:
            raise self._contradiction(where)
        return len(values) // self.width

    def pieces(self, record: Record, where: str) -> Sequence[bytes]:
        """Returns each step's encoded image, text or packed tensor."""
        values = self._list(record, where)
        if values and not isinstance(values[0], bytes):
            raise self._contradiction(where)
        return values

    def texts(self, record: Record, where: str) -> Sequence[bytes]:
        if self.kind == "text":
            return self.pieces(record, where)
        codes = self.numbers(record, where)
        if not ((codes >= 0) & (codes <= 255)).all():  # a tokenizer's numbers
            return [b""] * len(codes)
        return [row.tobytes().rstrip(b"\0") for row in codes.astype(np.uint8)]

    def numbers(self, record: Record, where: str) -> np.ndarray:
        steps, values = self.steps(record, where), self._list(record, where)
        limits.check_numbers(steps * self.width, where)
        if not self._is_flat:
            return np.array(list(self.rows(record, where)), self.dtype).reshape(steps, *self.shape)
        if values and isinstance(values[0], bytes):
            raise self._contradiction(where)
        return np.fromiter(values, np.float64, len(values)).reshape(steps, *self.shape)

    def rows(self, record: Record, where: str) -> Iterator[np.ndarray]:
        if self._is_flat:
            yield from (row.astype(self.dtype) for row in self.numbers(record, where))
            return
        size = self.width * np.dtype(self.dtype).itemsize
        limits.check_unpacked(size, f"{self.key} of {where}")
        for piece in self.pieces(record, where):
            with limits.reading(f"{self.key} of {where}", zlib.error):
                data = zlib.decompressobj().decompress(piece, size + 1) if self.encoding == "zlib" else piece
            if len(data) != size:
                raise self._contradiction(where)
            yield np.frombuffer(data, self.dtype).reshape(self.shape)

    @property
    def _is_flat(self) -> bool:
        """Returns whether the numbers of all steps are in one list."""
        return self.kind == "tensor" and self.encoding == "none"

    def _list(self, record: Record, where: str) -> Sequence[Any]:
        if (values := record.lists.get(f"steps/{self.key}")) is None:
            raise InputError(f"{where} lacks {self.key}, which features.json lists. {AGAIN}")
        return values

    def _contradiction(self, where: str) -> InputError:
        return InputError(
            f"{self.key} of {where} is not the {self.dtype} {self.kind} of shape {self.shape} that "
            "features.json describes. Check that both files are of the same version of the dataset."
        )


def step_features(description: dict[str, Any], file: Path) -> dict[str, StepFeature]:
    """Returns the features of a step by key, with nested dictionaries flattened."""
    try:
        entries = description["featuresDict"]["features"]
        if "steps" not in entries:
            raise InputError(
                f"{file} describes {', '.join(entries)} and no `steps`, so this is a TensorFlow dataset but "
                "not RLDS. Give a dataset of episodes."
            )
        found = _leaves(entries["steps"]["sequence"]["feature"], "")
        return {each.key: each for each in sorted(found, key=lambda each: each.key)}
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{file} does not describe the steps as TensorFlow Datasets does today ({error!r}). {AGAIN}"
        ) from error


def _leaves(node: dict[str, Any], key: str) -> Iterator[StepFeature]:
    if "featuresDict" in node:
        for name, child in node["featuresDict"].get("features", {}).items():
            yield from _leaves(child, f"{key}/{name}".lstrip("/"))
    elif kind := next((kind for kind in ("tensor", "image") if kind in node), None):
        facts = node[kind]
        shape = tuple(int(size) for size in facts.get("shape", {}).get("dimensions", ()))
        dtype, encoding = str(facts.get("dtype", "uint8")), facts.get("encoding") or "none"
        is_text = dtype == "string" and not shape
        yield StepFeature(key, "text" if is_text else kind, shape, dtype, encoding.lower())
    else:
        yield StepFeature(key, "text" if "text" in node else "other")
