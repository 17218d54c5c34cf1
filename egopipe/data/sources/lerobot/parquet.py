"""Reading parquet files, with their faults put into words."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from egopipe.base.errors import InputError
from egopipe.data.sources import limits

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


@contextmanager
def opened(path: Path) -> Iterator[pq.ParquetFile]:
    limits.check_file(path)
    try:
        with pq.ParquetFile(
            path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError):
            raise
        cause = str(error).strip().partition("\n")[0].partition(". Either")[0].rstrip(".")
        raise InputError(
            f"{path} ({path.stat().st_size:,} bytes) is a truncated or damaged parquet file: {cause}. "
            "Copy or download it again."
        ) from error


def read_rows(path: Path, skip_prefix: str | None = None) -> list[dict[str, Any]]:
    """A small table of metadata, without the columns that start with `skip_prefix`."""
    with opened(path) as file:
        names = [
            name for name in file.schema_arrow.names if not (skip_prefix and name.startswith(skip_prefix))
        ]
        groups = (file.metadata.row_group(number) for number in range(file.num_row_groups))
        chunks = (group.column(number) for group in groups for number in range(group.num_columns))
        unpacked = sum(
            max(chunk.total_uncompressed_size, chunk.num_values)
            for chunk in chunks
            if not (skip_prefix and chunk.path_in_schema.startswith(skip_prefix))
        )
        limits.check_metadata_size(unpacked, path)
        return file.read(names, use_threads=False).to_pylist()


def holds_numbers(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    if isinstance(kind, _LISTS):
        return holds_numbers(kind.value_type)
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def holds_pictures(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return "bytes" in kind.names
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def numbers(column: pa.ChunkedArray, name: str, path: Path) -> np.ndarray:
    """A column of numbers or of nested lists as (rows, width). A missing value becomes NaN."""
    values = column.combine_chunks()
    if pa.types.is_temporal(values.type):
        values = values.cast(pa.int64())
    if not holds_numbers(values.type):
        raise InputError(f"The column {name!r} of {path} holds {values.type}, not numbers. Choose another.")
    values = getattr(values, "storage", values)
    while isinstance(values.type, _LISTS):
        sizes = _to_numpy(values.value_lengths())
        if len(sizes) and not (sizes == sizes[0]).all():
            counts = np.nan_to_num(sizes).astype(int)
            raise InputError(
                f"The rows of the column {name!r} of {path} hold from {counts.min()} to {counts.max()} "
                "values. Correct them, or leave the episode out."
            )
        values = values.flatten()
    flat = _to_numpy(values)
    return flat.reshape(len(column), len(flat) // max(1, len(column)))


def _to_numpy(values: pa.Array) -> np.ndarray:
    # `to_numpy` imports pandas wherever that is installed, which takes longer than reading most datasets.
    if values.null_count or pa.types.is_boolean(values.type):
        return np.array(values.to_pylist(), np.float64)
    return np.from_dlpack(values)
