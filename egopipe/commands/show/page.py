"""Render the page that plays an episode. It holds its frames, so it needs no server and no network."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np

from egopipe.actions.naming import Vector, counterparts
from egopipe.commands.show.moves import POINTS, Moves
from egopipe.commands.show.views import MARK, Shows
from egopipe.data.marks import takeovers
from egopipe.data.store import Store, StoredEpisode
from egopipe.images import resize, stored_size
from egopipe.report.page import jpeg_uri, render
from egopipe.report.traces import polyline, range_text
from egopipe.stages.convert.rows import outcome_text, page_name

_FRAME_BYTES = 80_000_000  # a longer episode shows every second frame, or fewer
_SIDE = 480
_BLOCK = 64  # frames in memory
_DIMENSIONS, _INTERVALS = 64, 300
_VALUES = 2_000_000  # the most numbers that a page holds for display beside the traces


@dataclass(frozen=True)
class Predictions:
    """The chunks that a model predicts in an episode, and the images that it sees there."""

    about: str
    starts: np.ndarray  # (N,) frames
    ahead: np.ndarray  # (horizon,) frames from the start to each step
    chunks: np.ndarray  # (N, horizon, D), in the recordings' units
    valid: np.ndarray  # bool (N, horizon): the step lies within the episode
    views: Mapping[str, np.ndarray]  # uint8 (N, H, W, 3) for each camera that the model reads


@dataclass(frozen=True)
class _Plot:
    name: str
    columns: Mapping[str, np.ndarray]  # the action, the state or both, or else the reward
    predicted: np.ndarray | None  # (N, horizon)
    low: float
    high: float


def episode_page(
    dataset: str,
    store: Store,
    episode: StoredEpisode,
    is_held_out: bool,
    predictions: Predictions | None,
    moves: Moves | None,
    shows: Shows,
    up: str | None,
) -> str:
    """Return the page's HTML. `up` is the relative URL of the results folder, if the page lies in it."""
    plots, last_frame = list(_plots(store, episode, predictions)), max(1, len(episode) - 1)
    drawn = moves if moves and moves.matrix is not None else None
    coordinates = len(drawn.owners) * 2 * POINTS * (3 if predictions else 2) if drawn else 0
    step = _step(episode, sum(len(plot.columns) for plot in plots) + coordinates)
    spans = {name: takeovers(flags) for name, flags in episode.marks.items() if flags.dtype == bool}
    played: dict[str, Any] = {
        "isAttempt": episode.is_attempt,
        "spans": {name: [[run.start, run.stop] for run in runs] for name, runs in spans.items()},
        "length": len(episode),
        "fps": episode.fps,
        "step": step,
        "cameras": [list(_frames(episode, camera, step)) for camera in episode.cameras],
        "tasks": episode.tasks,
        "taskIndex": episode.task_index[::step].tolist(),
        "plots": [
            {
                "low": plot.low,
                "high": plot.high,
                "values": [_short(column[::step]) for column in plot.columns.values()],
                "chunks": None if plot.predicted is None else [_short(chunk) for chunk in plot.predicted],
            }
            for plot in plots
        ],
        "moves": drawn and _drawing(drawn, np.arange(0, len(episode), step), predictions),
        "model": predictions
        and {
            "starts": predictions.starts.tolist(),
            "ahead": predictions.ahead.tolist(),
            "steps": predictions.valid.sum(axis=1).tolist(),
            "views": [[jpeg_uri(frame, 92) for frame in frames] for frames in predictions.views.values()],
        },
    }
    return render(
        "commands/show/page.html",
        title=f"Episode {episode.id} of {dataset}",
        generated=store.manifest.generated,
        up=up,
        mark=MARK,
        shows=shows,
        written=f"{datetime.now():%Y-%m-%d at %H:%M}",
        dataset=dataset,
        neighbours=_neighbours(store, episode),
        episode=episode,
        is_held_out=is_held_out,
        outcome=outcome_text(episode),
        spans=spans,
        predictions=predictions,
        moves=moves,
        is_cut=max(store.state_dim or 0, store.action_dim or 0) > _DIMENSIONS and _DIMENSIONS,
        plots=[
            (
                plot.name,
                range_text(plot.low, plot.high),
                {
                    what: polyline(column, last_frame, plot.low, plot.high, _INTERVALS)
                    for what, column in plot.columns.items()
                },
                plot.predicted is not None,
            )
            for plot in plots
        ],
        played=played,
    )


def _drawing(moves: Moves, frames: np.ndarray, predictions: Predictions | None) -> dict[str, Any]:
    """Return the paths to draw on the picture, each with its classes and its shape in every shown frame."""
    present, notes = moves.present(frames)
    kinds = {"next": moves.recorded(frames)}
    if predictions:
        # Each frame shows the latest chunk, from where its own camera is. Steps past the end are cut off.
        latest = np.searchsorted(predictions.starts, frames, side="right") - 1
        steps = np.minimum(np.arange(len(predictions.ahead)), predictions.valid.sum(axis=1)[:, None] - 1)
        chunks = np.take_along_axis(predictions.chunks, steps[..., None], axis=1)
        is_running = (latest >= 0) & (frames - predictions.starts[latest] <= predictions.ahead[-1])
        drawn = moves.paths(frames, predictions.starts[latest], chunks[latest], predictions.valid[latest])
        kinds["predicted"] = [np.where(is_running, own, "").tolist() for own in drawn]
    paths = {
        f"{kind} arm{number}": shapes
        for kind, arms in (kinds | present).items()
        for number, shapes in enumerate(arms)
    }
    return {"paths": paths, "notes": notes}


def _neighbours(store: Store, episode: StoredEpisode) -> dict[str, tuple[str, str]]:
    """Return the id and the page's name of the previous and the next episode, where there is one."""
    ids = [each.id for each in store.episodes]
    places = {"prev": ids.index(episode.id) - 1, "next": ids.index(episode.id) + 1}
    return {rel: (ids[at], page_name(ids[at])) for rel, at in places.items() if 0 <= at < len(ids)}


def _plots(store: Store, episode: StoredEpisode, predictions: Predictions | None) -> Iterator[_Plot]:
    """Yield a plot of the reward, of each action dimension with its state, and of each other state."""
    state, action = (
        np.zeros((len(episode), 0)) if rows is None else rows.astype(np.float64)
        for rows in (episode.state, episode.action)
    )
    joints = Vector(state.shape[1], store.manifest.state_names)
    commands = Vector(action.shape[1], store.manifest.action_names)
    partners = counterparts(commands, joints)[:_DIMENSIONS]

    def plot(name: str, columns: Mapping[str, np.ndarray], predicted: np.ndarray | None = None) -> _Plot:
        shown = [*columns.values()]
        if predictions and predicted is not None:
            shown.append(predicted[predictions.valid])
        values = np.concatenate(shown)
        return _Plot(name, columns, predicted, float(values.min()), float(values.max()))

    if (reward := episode.marks.get("reward")) is not None and reward.any():
        yield plot("reward", {"reward": reward})
    for dimension, partner in enumerate(partners):
        columns = {"action": action[:, dimension]} | ({} if partner is None else {"state": state[:, partner]})
        predicted = predictions.chunks[..., dimension] if predictions else None
        yield plot(_name("action", commands, dimension), columns, predicted)
    for dimension in range(min(joints.width, _DIMENSIONS)):
        if dimension not in partners:
            yield plot(_name("state", joints, dimension), {"state": state[:, dimension]})


def _name(what: str, vector: Vector, dimension: int) -> str:
    return vector.names[dimension] if vector.names else f"{what}[{dimension}]"


def _short(values: np.ndarray) -> list[float]:
    return [float(f"{value:.5g}") for value in values.tolist()]


def _step(episode: StoredEpisode, columns: int) -> int:
    """Return the stride between shown frames that keeps the page within its size limits."""
    middle = (next(_frames(episode, camera, len(episode), len(episode) // 2)) for camera in episode.cameras)
    load = max(sum(map(len, middle)) / _FRAME_BYTES, columns / _VALUES)
    return int(len(episode) * load) + 1


def _frames(episode: StoredEpisode, camera: str, step: int, first: int = 0) -> Iterator[str]:
    numbers = range(first, len(episode), step)
    for start in range(0, len(numbers), _BLOCK):
        frames = episode.frames(camera, numbers[start : start + _BLOCK])
        size = stored_size(frames.shape[1], frames.shape[2], _SIDE)
        yield from (jpeg_uri(resize(frame, *size), 90) for frame in frames)
