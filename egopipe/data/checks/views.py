"""Find a recording whose camera shows the same scene as the others', but turned, mirrored or as BGR."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from PIL import Image

from egopipe.data.checks.finding import Finding, exclusion
from egopipe.data.store import Store, StoredEpisode

_SIDE = 16
_EPISODES, _RECORDINGS = 6, 100  # at most this many are compared
_UNLIKE = 12  # levels, RMS. An object of another colour changes a whole view by less.
_EXPLAINED = 0.35  # the most that an edit may leave of the difference

# Each has its kind, the words for it, the key and value that undo it, and the edit.
_EDITS: Sequence[tuple[str, str, str, int | str, Callable[[np.ndarray], np.ndarray]]] = (
    ("turned_camera", "upside down", "turn_cameras", 180, lambda view: view[::-1, ::-1]),
    ("turned_camera", "on its side", "turn_cameras", 90, lambda view: np.rot90(view, -1)),
    ("turned_camera", "on its side", "turn_cameras", 270, np.rot90),
    ("turned_camera", "mirrored", "flip_cameras", "horizontal", np.fliplr),
    ("turned_camera", "mirrored", "flip_cameras", "vertical", np.flipud),
    ("swapped_colors", "with red and blue swapped", "color_order", "bgr", lambda view: view[..., ::-1]),
)


def other_views(store: Store) -> Iterator[Finding]:
    """Compare each recording's mean view with that of the recording that has the most episodes."""
    for camera in store.cameras:
        recordings = defaultdict(list)
        for episode in store.episodes:
            if "/" in episode.id and camera in episode.cameras:
                recordings[episode.id.partition("/")[0]].append(episode)
        if len(recordings) < 2:
            continue
        usual, *others = sorted(recordings, key=lambda name: -len(recordings[name]))[:_RECORDINGS]
        reference = _mean_view(recordings[usual], camera)
        for name in others:
            view = _mean_view(recordings[name], camera)
            kind, words, key, value, edit = min(_EDITS, key=lambda each: _distance(each[-1](view), reference))
            before = _distance(view, reference)
            if before > _UNLIKE and _distance(edit(view), reference) < _EXPLAINED * before:
                setting = json.dumps({name: {key: value if key == "color_order" else {camera: value}}})
                yield Finding(
                    f"Camera {camera} shows the same scene in {name} as in {usual}, but {words}. If {usual} "
                    f"is as the robot sees it, list both in `source` and set `recordings: {setting}`. Or set "
                    f"{exclusion([name])}.",
                    words,
                    [episode.id for episode in recordings[name]],
                    kind,
                    camera,
                )


def _mean_view(episodes: Sequence[StoredEpisode], camera: str) -> np.ndarray:
    """Return the mean of the first frames of a few episodes, small and square, less its brightness."""
    frames = (each.frames(camera, [0])[0] for each in episodes[:: -(-len(episodes) // _EPISODES)])
    view = np.mean([*map(small_view, frames)], axis=0)
    return view - view.mean()


def small_view(frame: np.ndarray) -> np.ndarray:
    """Average a frame down to a small square."""
    return np.asarray(Image.fromarray(frame).resize((_SIDE, _SIDE), Image.Resampling.BOX))


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.sqrt(np.square(one - other).mean()))
