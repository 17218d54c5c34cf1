"""Recordings in any format, opened as episodes. A format is a module with `detect` and `read`."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np

from egopipe.base.errors import InputError
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources import limits
from egopipe.data.sources.episode import Episode, Source, Table
from egopipe.data.sources.selection import select
from egopipe.layout import Layout

__all__ = ["checked_table", "open_source"]

# Plain video comes last, since it takes any folder with videos in it.
_FORMATS = ("lerobot", "egoverse", "replay", "robomimic", "aloha", "video")


def open_source(source: str, settings: ReadSettings, layout: Layout, *, tables_only: bool = False) -> Source:
    """The chosen episodes of a path, `sample:NAME` or `hf://` address. `tables_only` needs no video."""
    reading = settings.model_copy(update={"cameras": ()}) if tables_only else settings
    if source.startswith("sample:"):
        from egopipe.data.sources.sample import ensure_sample

        folder = ensure_sample(source.removeprefix("sample:"), layout.sources)
        opened = replace(_read(folder, reading), generated=True)
    elif source.startswith("hf://"):
        from egopipe.data.sources.hub import fetch

        folder, revision = fetch(source, settings, layout.sources, tables_only)
        opened = replace(_read(folder, reading), revision=revision)
    else:
        opened = _read(Path(source).expanduser(), reading)
    return replace(opened, episodes=select(opened.episodes, settings, source))


def _read(path: Path, settings: ReadSettings) -> Source:
    try:
        if not path.exists():
            raise InputError(f"The source {path} does not exist. Check the path.")
        for name in _FORMATS:
            reader = import_module(f"{__name__}.{name}")
            if reader.detect(path):
                return reader.read(path, settings)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or path}: {error.strerror or error}. "
            "Check the path and its permissions."
        ) from error
    raise InputError(
        f"{path} is in no format that egopipe reads. Give the folder of a LeRobot dataset (it holds "
        "meta/info.json), ALOHA or robomimic HDF5 files, EgoVerse episodes, a zarr replay buffer, or videos."
    )


def checked_table(episode: Episode) -> Table:
    """The episode's table, which has rows, keeps to the limits and holds only finite numbers."""
    table = episode.table()
    if table.length == 0:
        raise InputError(f"{episode.file} has no rows for episode {episode.id}. Leave the episode out.")
    for what, values, names in (
        ("state", table.state, table.state_names),
        ("action", table.action, table.action_names),
    ):
        if values is not None:
            limits.check_dimensions(values.shape[1], what, episode.file)
            _check_finite(values, what, names, episode)
    return table


def _check_finite(values: np.ndarray, what: str, names: tuple[str, ...] | None, episode: Episode) -> None:
    if np.isfinite(values).all():
        return
    places = np.argwhere(~np.isfinite(values))
    frame, dimension = places[0]
    first = "NaN" if np.isnan(values[frame, dimension]) else "infinity"
    name = f" ({names[dimension]})" if names else ""
    raise InputError(
        f"{episode.file}: the {what} of episode {episode.id} has {first} at frame {frame}, dimension "
        f"{dimension}{name}; {len(places)} of its {values.size} values are not finite. "
        "Correct them, or leave the episode out."
    )
