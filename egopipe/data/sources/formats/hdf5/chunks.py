"""Refuses HDF5 chunks that unpack beyond the limit. HDF5 itself unpacks whatever a chunk holds."""

import h5py
import pyarrow as pa

from egopipe.base.errors import InputError
from egopipe.data.sources import limits
from egopipe.data.sources.io import unpacking

_GZIP, _LZF, _SZIP = h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_LZF, h5py.h5z.FILTER_SZIP
# The most that each compressor can expand its input. Only a chunk that could exceed the limit is examined.
_EXPANSIONS = {_GZIP: 1032, _LZF: 88, _SZIP: 2**32}


def check_chunks(dataset: h5py.Dataset) -> None:
    """Refuses a dataset with an uninstalled filter, or with a chunk that unpacks beyond the limit."""
    where, properties = f"{dataset.name!r} in {dataset.file.filename}", dataset.id.get_create_plist()
    codes = [properties.get_filter(number)[0] for number in range(properties.get_nfilters())]
    for code in codes:
        if not h5py.h5z.filter_avail(code):
            raise limits.NotInstalled(
                f"{where} is compressed by the HDF5 filter {code}, which is not installed. "
                "Set HDF5_PLUGIN_PATH to a folder that has it, or save the file with gzip or lzf."
            )
    first = next((place for place, code in enumerate(codes) if code in _EXPANSIONS), None)
    if first is None:
        return
    if codes[first + 1 :] not in ([], [h5py.h5z.FILTER_FLETCHER32]):
        raise InputError(f"{where} is filtered again after its compression. Save it with gzip or lzf alone.")
    code = codes[first]
    chunks: list[h5py.h5d.StoreInfo] = []
    if dataset.id.get_storage_size() * _EXPANSIONS[code] > limits.MAX_READ_BYTES:
        dataset.id.chunk_iter(chunks.append)
    for chunk in chunks:
        if chunk.size * _EXPANSIONS[code] > limits.MAX_READ_BYTES and not chunk.filter_mask >> first & 1:
            limits.check_unpacked(chunk.size, f"A chunk of {where}")
            data = dataset.id.read_direct_chunk(chunk.chunk_offset)[1]
            _check_size(data[:-4] if codes[first + 1 :] else data, code, f"A chunk of {where}")


def _check_size(data: bytes, code: int, where: str) -> None:
    if code == _GZIP:
        for _ in unpacking.pieces(pa.BufferReader(data), "gzip", where, limits.MAX_READ_BYTES):
            pass
    else:
        limits.check_unpacked(_lzf_size(data) if code == _LZF else int.from_bytes(data[:4], "little"), where)


def _lzf_size(data: bytes) -> int:
    """Adds up the lengths of LZF's literal runs and back references."""
    place = size = 0
    while place + 1 < len(data) and size <= limits.MAX_READ_BYTES:
        control = data[place]
        if control < 32:
            size, place = size + control + 1, place + control + 2
        elif control < 224:
            size, place = size + (control >> 5) + 2, place + 2
        else:
            size, place = size + data[place + 1] + 9, place + 3
    return size
