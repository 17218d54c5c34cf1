"""Chooses and names a source's cameras and columns. Shared by all formats."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from egopipe.base.errors import InputError, suggest
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources import limits
from egopipe.data.sources.episode import Table

_PREFIXES = (
    "observation.images.",
    "observations.images.",
    "observation.image.",
    "observation.",
    "images.",
    "video.",
    "observations/images/",
    "observations/",
    "obs/",
)
_FILLER_WORDS = re.compile(
    r"obs|observations?|sensor_data|images?(_raw|_color|_rect\w*)?|rgb|color|compressed|"
)

Naming = Callable[[Iterable[str]], Mapping[str, str]]


def choose(
    requested: Sequence[str] | None,
    available: Iterable[str],
    what: str,
    file: Path,
    default: Sequence[str] | None = None,
) -> tuple[str, ...]:
    """Checks and returns the requested names. Without a request it returns `default`, or else all."""
    names = tuple(available)
    if requested is None:
        return names if default is None else tuple(default)
    for position, name in enumerate(requested):
        if name not in names:
            raise InputError(f"{file} has no {what} {name!r}. {suggest(name, names)}")
        if name in requested[:position]:
            raise InputError(f"The {what} {name!r} of {file} is chosen twice. List it once.")
    return tuple(requested)


def short_camera_names(keys: Iterable[str]) -> dict[str, str]:
    """Returns each key under its name without prefixes. Keys that would share a name stay whole."""
    return _where_distinct({key: _without_prefix(key) for key in keys})


def plain_camera_names(keys: Iterable[str]) -> dict[str, str]:
    """Returns each path by its distinctive parts, so that `/wrist/color/image_raw` becomes `wrist`."""

    def plain(key: str) -> str:
        parts = key.split("/")
        return "_".join(part for part in parts if not _FILLER_WORDS.fullmatch(part)) or parts[-1]

    return _where_distinct({key: plain(key) for key in keys})


def last_words(keys: Iterable[str]) -> dict[str, str]:
    """Returns each path by its last part. Paths that would share a name stay whole."""
    return _where_distinct({key: key.rpartition("/")[2] for key in keys})


def _where_distinct(short: Mapping[str, str]) -> dict[str, str]:
    uses = Counter(short.values())
    return {name if uses[name] == 1 else key: key for key, name in short.items()}


def _without_prefix(key: str) -> str:
    prefix = next((prefix for prefix in _PREFIXES if key.startswith(prefix)), "")
    return key.removeprefix(prefix) or key


def choose_keys(
    requested: Sequence[str] | None,
    keys: Iterable[str],
    what: str,
    file: Path,
    naming: Naming = short_camera_names,
) -> dict[str, str]:
    """Returns the chosen keys by their short names. A request may give a key or a short name."""
    key_of = naming(keys)
    if requested is not None:
        name_of = {key: name for name, key in key_of.items()}
        requested = [name if name in key_of else name_of.get(name, name) for name in requested]
    return {name: key_of[name] for name in choose(requested, key_of, what, file)}


def choose_cameras(requested: Sequence[str] | None, keys: Iterable[str], file: Path) -> dict[str, str]:
    return choose_keys(requested, keys, "camera", file)


def join_columns(columns: Mapping[str, np.ndarray], file: Path) -> np.ndarray | None:
    """Returns the columns side by side as float32 (rows, D), or None if there are none."""
    if not columns:
        return None
    for name, values in columns.items():
        if values.ndim == 0 or values.dtype.kind not in "biuf":
            raise InputError(
                f"The column {name!r} of {file} does not hold numbers for each frame. Choose another."
            )
    check_same_length({name: len(values) for name, values in columns.items()}, file)
    limits.check_numbers(sum(values.size for values in columns.values()), file)
    flat = [values.reshape(len(values), _width(values)) for values in columns.values()]
    with np.errstate(over="ignore"):  # a value beyond float32 becomes infinite, and is reported as that
        return np.concatenate(flat, axis=1, dtype=np.float32, casting="unsafe")


def dimension_names(
    columns: Mapping[str, np.ndarray], known: Mapping[str, Sequence[str]] | None = None
) -> tuple[str, ...] | None:
    """Names each dimension of `join_columns`: as in `known` where that fits, else like `position.2`."""
    names: list[str] = []
    for name, values in columns.items():
        width = _width(values)
        if known and len(known.get(name, ())) == width:
            names += known.get(name, ())
        else:
            names += [name] if width == 1 else [f"{name}.{index}" for index in range(width)]
    return tuple(names) or None


def _width(values: np.ndarray) -> int:
    return math.prod(values.shape[1:])


def check_same_length(lengths: Mapping[str, int], file: Path) -> None:
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise InputError(
            f"The columns of {file} differ in their number of rows: {counts}. "
            "Record or copy the episode again."
        )


def refuse_color_order(settings: ReadSettings, format_name: str, path: Path) -> None:
    """Refuses `color_order` for a format whose channel order is always known."""
    if settings.color_order is not None:
        raise InputError(
            f"color_order does not apply to {path}, since it is {format_name}, whose channel order is "
            "known. Remove the setting."
        )


def choose_fps(settings: ReadSettings, recorded: float | None, assumed: float, file: Path) -> float:
    """Returns the recorded rate, else the setting, else `assumed`. The first two must agree."""
    if recorded is None:
        return settings.fps or assumed
    if settings.fps is not None and not np.isclose(settings.fps, recorded):
        raise InputError(
            f"fps is set to {settings.fps:g}, but {file} records {recorded:g}. Remove the setting. If the "
            "file is wrong, set `true_fps` in its place; for a lower rate, set `resample`."
        )
    return recorded


def positive_number(value: object) -> float | None:
    """Returns a value from a file's metadata as a float if it is a plausible positive number, else None."""
    return float(value) if isinstance(value, int | float) and 0 < value < 1e9 else None


def with_frame_tasks(table: Table, texts: Sequence[str]) -> Table:
    """Returns `table` with these tasks, one for each frame."""
    numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
    return replace(table, tasks=tuple(numbers), task_index=np.array([numbers[text] for text in texts]))
