"""`data/D/report.html`: what was stored, to be looked at before training on it.

Its charts are SVG from the template, since a plotting library would add a second to every conversion.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import simplejpeg

from egopipe.base.files import size_text
from egopipe.config.datasets import DatasetConfig
from egopipe.data.checks.finding import Finding
from egopipe.data.split import held_out_of
from egopipe.data.store import Store, StoredEpisode
from egopipe.data.store.summary import camera_summaries, size_on_disk
from egopipe.report.page import data_uri, write_page

_SHEET_EPISODES, _SHEET_FRAMES, _SHEET_SIDE = 6, 6, 320
_TRACE_EPISODES, _TRACE_DIMENSIONS, _TRACE_POINTS = 8, 64, 120
_LENGTH_BINS = 24
_ROWS_LISTED = 500


@dataclass(frozen=True)
class _DimensionPlot:
    name: str
    low: float
    high: float
    lines: list[tuple[str, bool]]  # points in a box of 100 by 100, and whether the episode is held out


def write_dataset_report(
    path: Path, name: str, store: Store, settings: DatasetConfig, findings: Sequence[Finding]
) -> None:
    episodes, manifest = store.episodes, store.manifest
    held_out = held_out_of([episode.id for episode in episodes], settings)
    traced = "action" if store.action_dim else "state"
    write_page(
        path,
        "stages/convert/report.html",
        title=f"Dataset {name}",
        generated=manifest.generated,
        about=manifest.about,
        episodes=episodes,
        rows_listed=_ROWS_LISTED,
        frames=sum(map(len, episodes)),
        minutes=sum(len(episode) / episode.fps for episode in episodes) / 60,
        size=size_text(size_on_disk(manifest.episodes)),
        widths={"state": store.state_dim, "action": store.action_dim},
        cameras=camera_summaries(manifest),
        tasks=Counter(task for episode in episodes for task in episode.tasks).most_common(),
        held_out=held_out,
        held_out_frames=sum(len(episode) for episode in episodes if episode.id in held_out),
        sheet=[
            (episode.id, camera, _strip(episode, camera))
            for episode in _spread(episodes, _SHEET_EPISODES)
            for camera in episode.cameras
        ],
        traced=traced,
        traced_episodes=min(len(episodes), _TRACE_EPISODES),
        traces=_traces(store, traced, held_out),
        histogram=_length_histogram([len(episode) for episode in episodes]),
    )


def _positions(count: int, at_most: int) -> list[int]:
    """Returns evenly spread positions, with the first and the last among them."""
    return np.linspace(0, count - 1, min(count, at_most)).round().astype(int).tolist()


def _spread(episodes: Sequence[StoredEpisode], at_most: int) -> list[StoredEpisode]:
    return [episodes[position] for position in _positions(len(episodes), at_most)]


def _strip(episode: StoredEpisode, camera: str) -> list[tuple[int, str]]:
    numbers = _positions(len(episode), _SHEET_FRAMES)
    frames = episode.frames(camera, numbers)
    step = -(-max(frames.shape[1:3]) // _SHEET_SIDE)
    small = np.ascontiguousarray(frames[:, ::step, ::step])
    return [
        (number, data_uri(simplejpeg.encode_jpeg(frame, 85), "image/jpeg"))
        for number, frame in zip(numbers, small, strict=True)
    ]


def _traces(store: Store, what: str, held_out: set[str]) -> list[_DimensionPlot]:
    if not getattr(store, f"{what}_dim"):
        return []
    episodes = _spread(store.episodes, _TRACE_EPISODES)
    tables = [getattr(episode, what)[:, :_TRACE_DIMENSIONS].astype(np.float64) for episode in episodes]
    names = getattr(store.manifest, f"{what}_names")
    last_frame = max(1, max(map(len, episodes)) - 1)
    traces = []
    for dimension in range(tables[0].shape[1]):
        columns = [table[:, dimension] for table in tables]
        low, high = min(map(np.min, columns)), max(map(np.max, columns))
        lines = [
            (_points(column, last_frame, low, high), episode.id in held_out)
            for episode, column in zip(episodes, columns, strict=True)
        ]
        traces.append(
            _DimensionPlot(f"{dimension} {names[dimension]}" if names else str(dimension), low, high, lines)
        )
    return traces


def _points(values: np.ndarray, last_frame: int, low: float, high: float) -> str:
    """Each stretch gives its lowest and highest value, so that thinning hides no spike."""
    step = -(-len(values) // _TRACE_POINTS)
    stretches = np.pad(values, (0, -len(values) % step), "edge").reshape(-1, step)
    starts = np.arange(0, len(values), step)
    frames = np.union1d(starts + stretches.argmin(axis=1), starts + stretches.argmax(axis=1))
    heights = (values[frames] - low) / (high - low) if high > low else np.full(len(frames), 0.5)
    across, down = (100 * frames / last_frame).tolist(), (100 - 100 * heights).tolist()
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(across, down, strict=True))


def _length_histogram(lengths: Sequence[int]) -> list[tuple[int, int, int]]:
    """Returns the shortest and longest length of each bin, and its number of episodes."""
    shortest, longest = min(lengths), max(lengths)
    width = (longest - shortest) // _LENGTH_BINS + 1
    counts = np.bincount((np.array(lengths) - shortest) // width).tolist()
    starts = range(shortest, longest + 1, width)
    return [
        (start, min(start + width - 1, longest), count) for start, count in zip(starts, counts, strict=True)
    ]
