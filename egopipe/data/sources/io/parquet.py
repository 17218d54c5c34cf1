"""Reads parquet files within size limits, and explains their errors."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from egopipe.base.errors import InputError
from egopipe.data.sources import limits

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_WIDE = ("INT64", "INT96", "DOUBLE")
_LONG_LIST = 1000
_MAX_METADATA_TABLE = 256 * 2**20


@contextmanager
def opened(path: Path) -> Iterator[pq.ParquetFile]:
    """Opens a parquet file, and turns Arrow's errors into an InputError."""
    limits.check_file(path)
    with limits.reading(path):
        try:
            with (
                pa.OSFile(os.fsencode(path)) as source,  # as bytes, since the name need not be UTF-8
                pq.ParquetFile(
                    source, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
                ) as file,
            ):
                yield file
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            limits.raise_if_machine_fault(error, path)
            cause = str(error).strip().partition("\n")[0].partition(". Either")[0].rstrip(".")
            raise InputError(
                f"{path} ({path.stat().st_size:,} bytes) is a truncated or damaged parquet file: {cause}. "
                "Copy or download it again."
            ) from error


def read(
    file: pq.ParquetFile,
    names: Sequence[str],
    path: Path,
    group: int | None = None,
    limit: int = limits.MAX_READ_BYTES,
) -> pa.Table:
    """Returns these columns of all row groups or of one, unless they would take more than `limit` bytes."""
    uses = Counter(file.schema_arrow.names)
    if repeated := [name for name in names if uses[name] > 1]:
        raise InputError(f"{path} has several columns named {repeated[0]!r}. Rename all but one.")
    numbers = list(range(file.num_row_groups)) if group is None else [group]
    groups = [file.metadata.row_group(number) for number in numbers]
    rows = sum(each.num_rows for each in groups)
    limits.check_rows(rows, path, "rows")
    prefixes, schema = tuple(f"{name}." for name in names), file.schema
    leaves = [n for n in range(len(schema)) if f"{schema.column(n).path}.".startswith(prefixes)]
    chunks = [each.column(leaf) for each in groups for leaf in leaves]
    sizes = (
        max(chunk.total_uncompressed_size, chunk.num_values * (8 if chunk.physical_type in _WIDE else 4))
        for chunk in chunks
    )
    limits.check_unpacked(sum(sizes), path, limit)
    # A repeated string is stored once, so the metadata understates its size. Measure such columns while
    # reading.
    texts = [chunk for chunk in chunks if "BYTE_ARRAY" in chunk.physical_type]
    longest = max((chunk.total_uncompressed_size for chunk in texts), default=0)
    # A row is read whole, and may be a list of many copies.
    copies = max(1, sum(chunk.num_values for chunk in texts) // max(1, rows))
    if copies > _LONG_LIST:
        limits.check_unpacked(longest := longest * copies, path, limit)
    if longest * rows <= limit:
        return file.read_row_groups(numbers, list(names), use_threads=False)
    batches, size = [], 0
    for batch in file.iter_batches(max(1, limit // 2 // longest), numbers, list(names), use_threads=False):
        limits.check_unpacked(size := size + batch.nbytes, path, limit)
        batches.append(batch)
    return pa.Table.from_batches(batches) if batches else file.schema_arrow.empty_table().select(names)


def read_rows(path: Path, skip_prefix: str | None = None) -> list[dict[str, Any]]:
    """Returns a small table of metadata, without the columns that start with `skip_prefix`."""
    with opened(path) as file:
        limits.check_episodes(file.metadata.num_rows, path)
        names = [
            name for name in file.schema_arrow.names if not (skip_prefix and name.startswith(skip_prefix))
        ]
        return read(file, names, path, limit=_MAX_METADATA_TABLE).to_pylist()


def holds_numbers(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    if isinstance(kind, _LISTS):
        return holds_numbers(kind.value_type)
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind) and "bytes" in kind.names:
        kind = kind.field("bytes").type
        if pa.types.is_null(kind):  # every cell names a file
            return True
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def numbers(column: pa.ChunkedArray, name: str, path: Path) -> np.ndarray:
    """Returns a column of numbers or of nested lists as (rows, width). A missing value becomes NaN."""
    values = column.combine_chunks()
    if pa.types.is_temporal(values.type) and values.type.bit_width == 64:
        values = values.cast(pa.int64())
    if not holds_numbers(values.type):
        raise InputError(f"The column {name!r} of {path} holds {values.type}, not numbers. Choose another.")
    values = getattr(values, "storage", values)
    if isinstance(values, pa.FixedSizeListArray) and not values.null_count:
        size = values.type.list_size  # `flatten` would import all of Arrow's kernels
        values = values.values.slice(values.offset * size, len(values) * size)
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
        values = values.cast(pa.float64(), safe=False)
        if values.null_count:
            is_null = np.from_dlpack(values.is_null().cast(pa.uint8()))
            stored = np.frombuffer(values.buffers()[1], np.float64)[values.offset :][: len(values)]
            return np.where(is_null, np.nan, stored)
    return np.from_dlpack(values)
