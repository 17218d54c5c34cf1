"""Opening a source: finding its files and its format, and choosing its episodes."""

from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.text import storable
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources import limits, registry
from egopipe.data.sources.episode import Episode, Snapshot, Source, Table
from egopipe.data.sources.listing import FileTree
from egopipe.data.sources.selection import edited, select
from egopipe.data.sources.slices import open_sliced
from egopipe.layout import Layout


def open_source(source: str, settings: ReadSettings, layout: Layout, *, tables_only: bool = False) -> Source:
    """Returns the chosen episodes of a path, a sample or a hub dataset. `tables_only` chooses no camera."""
    if tables_only:
        settings = settings.model_copy(update={"cameras": ()})
    opened, cuts = open_sliced(lambda whole: _open_whole(source, whole, layout), settings)
    return replace(opened, episodes=edited(opened.episodes, settings, cuts))


def _open_whole(source: str, settings: ReadSettings, layout: Layout) -> Source:
    if source.startswith("sample:"):
        from egopipe.data.sources.sample import ensure_sample

        folder = ensure_sample(source.removeprefix("sample:"), layout.sources)
        opened = replace(_read(FileTree.on_disk(folder), settings), generated=True)
    elif source.startswith("hf://"):
        from egopipe.data.sources.hub import fetch

        tree, revision = fetch(source, settings, layout.sources)
        opened = replace(_read(tree, settings), revision=revision)
    else:
        path = Path(source).expanduser()
        with limits.reading(path):
            if not path.exists():
                raise InputError(f"The source {path} does not exist. Check the path.")
            tree = FileTree.on_disk(path, layout)
        opened = _read(tree, settings)
    return replace(opened, episodes=select(opened.episodes, settings, source))


def _read(tree: FileTree, settings: ReadSettings) -> Source:
    with limits.reading(tree.path):
        for each, names in registry.candidates(tree, settings):
            if each.recognize is None or resolve_name(each.recognize)(tree):
                snapshot = Snapshot(map(tree.file, names))
                return replace(resolve_name(each.read)(tree, settings), snapshot=snapshot)
    *others, last = (each.description for each in registry.formats())
    raise InputError(f"{tree.path} is in no format that egopipe reads. Give {', '.join(others)} or {last}.")


def checked_table(episode: Episode) -> Table:
    """Returns the episode's table if it has rows, keeps to the limits and holds only finite numbers."""
    with limits.reading(episode.file):
        table = episode.table()
    limits.check_rows(table.length, episode.file)
    if table.length == 0:
        raise InputError(f"{episode.file} has no rows for episode {episode.id}. Leave the episode out.")
    for what, values, names in (
        ("state", table.state, table.state_names),
        ("action", table.action, table.action_names),
    ):
        if values is not None:
            limits.check_dimensions(values.shape[1], what, episode.file)
            _check_finite(values, what, names, episode)
    texts = {name: storable(getattr(table, name)) for name in ("tasks", "state_names", "action_names")}
    return replace(table, **texts)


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
