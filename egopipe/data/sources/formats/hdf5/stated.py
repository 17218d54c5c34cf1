"""Finds the rate and the task that an HDF5 file states. They come before what its format assumes."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import h5py
import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.text import decode
from egopipe.data.sources.formats.array_episode import Arrays
from egopipe.data.sources.formats.choosing import positive_number
from egopipe.data.sources.formats.hdf5 import datasets as hdf5
from egopipe.data.sources.formats.hdf5.chunks import check_chunks
from egopipe.data.sources.io import timeline
from egopipe.data.sources.io.arrays import read_numbers

_RATES = (
    *("fps", "frame_rate", "framerate", "control_freq", "control_frequency", "frequency", "hz"),
    *("control_hz", "control_rate", "rate_hz", "frequency_hz", "record_fps", "freq"),
)
_TASKS = ("task", "language_instruction", "instruction", "prompt", "task_description")
# Other groups are left alone, since the frequency of a sensor is not that of the rows.
_METADATA_GROUP = re.compile(r"(?i)(.*_)?(meta|metadata|info|config|settings)")
_TIMES = re.compile(r"(?i)(obs/|observations?/)?(time|time_?stamps?)(_[mun]?s)?")
_EPISODES_TIMED, _ROWS_TIMED = 5, 1000
_SLOWEST, _FASTEST = 1.5, 1000  # Hz; the span is too narrow for two units of time to fit


def rate_in(groups: Sequence[h5py.Group]) -> float | None:
    """Returns the rate in an episode's group or in those above it, which follow it in `groups`."""
    for value in _scalars(groups, _RATES):
        with suppress(ValueError):
            if rate := positive_number(float(value) if isinstance(value, str | bytes) else value):
                return rate
    return None


def task_in(groups: Sequence[h5py.Group]) -> str | None:
    texts = (_text(each) for each in _scalars(groups, _TASKS) if isinstance(each, str | bytes))
    return next(filter(str.strip, texts), None)


def attribute_text(group: h5py.Group, name: str) -> str:
    """Returns a scalar attribute as text, or "" if there is none."""
    values = np.asarray(group.attrs.get(name, "")).ravel().tolist()
    value = values[0] if len(values) == 1 else ""
    return (_text(value) if isinstance(value, str | bytes) else str(value)).strip()


def timed_rate(episodes: Sequence[Arrays], assumed: float) -> float | None:
    """Returns the rate that the first episodes' timestamps show, or `assumed` if that is close to it."""
    rates: list[float] = []
    for arrays in episodes[:_EPISODES_TIMED]:
        column = next((each for key, each in arrays.items() if _TIMES.fullmatch(key)), None)
        if column and column.info.is_numeric and column.info.width == 1:
            with suppress(InputError):  # the episode's other arrays show the damage
                times = read_numbers(column, range(min(column.info.shape[0], _ROWS_TIMED))).ravel()
                if len(times) and timeline.first_step_back(times.astype(np.float64)) is None:
                    rates += _plausible_rates((times - times[0]).astype(np.float64))
    if not rates:
        return None
    rate = float(np.median(rates))
    if timeline.same_rate(rate, assumed):
        return assumed
    return float(round(rate)) if abs(round(rate) / rate - 1) < 0.03 else float(f"{rate:.3g}")


def _plausible_rates(times: np.ndarray) -> Iterator[float]:
    for unit in (1, 1e-3, 1e-6, 1e-9):
        if (rate := timeline.measured_rate(times * unit)) and _SLOWEST < rate < _FASTEST:
            yield rate


def _text(value: str | bytes) -> str:
    """Decodes a stored string. h5py gives bytes that are not UTF-8 as surrogates."""
    return decode(value.encode(errors="surrogateescape") if isinstance(value, str) else value)


def _scalars(groups: Sequence[h5py.Group], names: Sequence[str]) -> Iterator[object]:
    """Yields the scalar attributes and datasets with these names, from `groups` and then their metadata."""
    inner = (
        hdf5.member(group, name) for group in groups for name in group if _METADATA_GROUP.fullmatch(name)
    )
    for group in (*groups, *(each for each in inner if isinstance(each, h5py.Group))):
        spellings = {key.lower(): key for key in group.attrs}
        values = [group.attrs[spellings[name]] for name in names if name in spellings]
        for dataset in (hdf5.member(group, name) for name in names):
            if (
                isinstance(dataset, h5py.Dataset)
                and dataset.size == 1
                and dataset.chunks in (None, dataset.shape)
            ):
                check_chunks(dataset)
                values.append(dataset[()])
        yield from (np.asarray(each).item() for each in values if np.size(each) == 1)
