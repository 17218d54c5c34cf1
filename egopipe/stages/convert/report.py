"""Writes `data/D/report.html`, which shows a stored dataset so that it can be checked before training.

Its charts are SVG from the template, since a plotting library would add a second to every conversion.
"""

import json
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from egopipe.base.files import size_text
from egopipe.config.datasets import DatasetConfig
from egopipe.data.checks.duplicates import DUPLICATE
from egopipe.data.checks.finding import Finding, as_setting
from egopipe.data.checks.outliers import spread
from egopipe.data.episode_ids import as_ranges
from egopipe.data.store import Store, StoredEpisode
from egopipe.data.store.summary import camera_summaries, size_on_disk
from egopipe.layout import listed_sources
from egopipe.report.page import jpeg_uri, write_page
from egopipe.report.traces import polyline, range_text
from egopipe.stages.convert.cropped_out import proposal_line
from egopipe.stages.convert.crops import shown_crops
from egopipe.stages.convert.rows import ReportRow, episode_rows

_SHEET_EPISODES, _SHEET_FRAMES, _SHEET_SIDE = 3, 6, 320
_TRACE_EPISODES, _TRACE_OUTLIERS, _TRACE_DIMENSIONS, _TRACE_POINTS = 8, 3, 64, 120
_LENGTH_BINS = 24


@dataclass(frozen=True)
class _DimensionPlot:
    name: str
    extent: str
    lines: list[str]  # the points of each traced episode


def write_dataset_report(
    path: Path,
    name: str,
    store: Store,
    settings: DatasetConfig,
    findings: Sequence[Finding],
    threads: int,
    held_out: Collection[str] = (),
) -> None:
    """Writes the page with the store's summary, warnings, sample frames, plots and episodes."""
    episodes, manifest = store.episodes, store.manifest
    table = episode_rows(store, held_out, findings, threads)
    traced, traced_rows = "action" if store.action_dim else "state", _traced(table.rows)
    crops = shown_crops(store, settings, threads)
    proposed = {each.camera: each.edges for each in crops if not each.is_stored}
    write_page(
        path,
        "stages/convert/report.html",
        title=f"Dataset {name}",
        name=name,
        generated=manifest.generated,
        about=manifest.about,
        sources=listed_sources(manifest.about["source"]),
        findings=[each for each in findings if each.text],
        whole_list=partial(_whole_list, settings.episodes.exclude),
        episodes=episodes,
        table=table,
        selection=settings.episodes.model_dump(mode="json", exclude_defaults=True),
        frames=sum(map(len, episodes)),
        minutes=sum(len(episode) / episode.fps for episode in episodes) / 60,
        size=size_text(size_on_disk(manifest.episodes)),
        widths={"state": store.state_dim, "action": store.action_dim},
        cameras=camera_summaries(manifest),
        tasks=Counter(task for episode in episodes for task in episode.tasks).most_common(),
        held_out=held_out,
        held_out_frames=sum(len(episode) for episode in episodes if episode.id in held_out),
        sheet=[
            (episodes[position].id, camera, _strip(episodes[position], camera))
            for position in _positions(len(episodes), _SHEET_EPISODES)
            for camera in episodes[position].cameras
        ],
        crops=crops,
        proposal=proposal_line(settings.images, store.cameras, proposed) if proposed else None,
        traced=traced,
        traced_rows=traced_rows,
        traces=_traces(store, traced, [row.episode for row in traced_rows]),
        histogram=_length_histogram([len(episode) for episode in episodes]),
    )


def _whole_list(excluded: Sequence[str], finding: Finding) -> str | None:
    """Return all of a finding's episodes as a list to paste, if its text gives only the first ones."""
    given = as_setting(finding.episodes)
    if not given.endswith(", ...]") or given[1:] not in finding.text:
        return None
    return json.dumps([*excluded, *as_ranges(finding.episodes)], ensure_ascii=False)


def _positions(count: int, at_most: int) -> list[int]:
    return spread(count, min(count, at_most)).tolist()


def _strip(episode: StoredEpisode, camera: str) -> list[tuple[int, str]]:
    """Returns evenly spaced frames of one camera, each as its number and a data URI."""
    numbers = _positions(len(episode), _SHEET_FRAMES)
    frames = episode.frames(camera, numbers)
    step = -(-max(frames.shape[1:3]) // _SHEET_SIDE)
    return [(number, jpeg_uri(frame[::step, ::step])) for number, frame in zip(numbers, frames, strict=True)]


def _traced(rows: Sequence[ReportRow]) -> list[ReportRow]:
    """Returns the episodes to plot: the strongest outliers, and others spread evenly over the dataset."""
    rows = [row for row in rows if DUPLICATE not in row.flags]  # its line would hide the original's
    odd = sorted(range(len(rows)), key=lambda number: -(rows[number].score or 0))[:_TRACE_OUTLIERS]
    rest = [number for number in range(len(rows)) if number not in odd]
    others = [rest[position] for position in _positions(len(rest), _TRACE_EPISODES - len(odd))]
    return [rows[number] for number in sorted([*odd, *others])]


def _traces(store: Store, what: str, episodes: Sequence[StoredEpisode]) -> list[_DimensionPlot]:
    """Returns a plot for each dimension of the state or the action."""
    if not getattr(store, f"{what}_dim"):
        return []
    tables = [getattr(episode, what)[:, :_TRACE_DIMENSIONS].astype(np.float64) for episode in episodes]
    names = getattr(store.manifest, f"{what}_names")
    last_frame = max(1, max(map(len, episodes)) - 1)
    traces = []
    for dimension in range(tables[0].shape[1]):
        columns = [table[:, dimension] for table in tables]
        low, high = min(map(np.min, columns)), max(map(np.max, columns))
        lines = [polyline(column, last_frame, low, high, _TRACE_POINTS) for column in columns]
        name = f"{dimension} {names[dimension]}" if names else str(dimension)
        traces.append(_DimensionPlot(name, range_text(low, high), lines))
    return traces


def _length_histogram(lengths: Sequence[int]) -> list[tuple[int, int, int]]:
    """Returns the shortest and longest length of each bin, and its number of episodes."""
    shortest, longest = min(lengths), max(lengths)
    width = (longest - shortest) // _LENGTH_BINS + 1
    counts = np.bincount((np.array(lengths) - shortest) // width).tolist()
    starts = range(shortest, longest + 1, width)
    return [
        (start, min(start + width - 1, longest), count) for start, count in zip(starts, counts, strict=True)
    ]
