"""Find an episode that has another episode's video.

A video of another length is a fault, so only episodes of one length can be mixed up. A linear fit learns from
the other episodes where the joints are in a picture. A video is wrong if it then shows the joints of another
episode, and not its own.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from egopipe.base.text import some
from egopipe.data.checks.finding import Finding, exclusion
from egopipe.data.checks.views import small_view
from egopipe.data.store import Store, StoredEpisode

_MOMENTS, _FOLDS = 12, 8
_TEACHERS, _AT_ONCE = 100, 2000  # episodes
_RIDGE = 0.1  # a fraction of the mean variance of a pixel
_NEARER = 0.4  # the most that the other episode's joints may leave of the error; more is chance
_UNUSUAL = 1.7  # the least error, in usual ones


def wrong_videos(store: Store) -> dict[str, dict[str, str]]:
    """Return, by camera, the episodes with a wrong video, and for each the episode that it shows."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for camera in store.cameras if store.state_dim else ():
        episodes = [each for each in store.episodes if camera in each.cameras and len(each) >= _MOMENTS]
        episodes = [each for each in episodes if each.sample_starts is None]
        by_length = defaultdict(list)
        for each in episodes:
            by_length[len(each)].append(each)
        suspects = [each for group in by_length.values() if len(group) > 1 for each in group]
        # Episodes of a length of their own only teach the fit, so some are enough.
        teachers = [group[0] for group in by_length.values() if len(group) == 1][:_TEACHERS]
        for start in range(0, len(suspects), _AT_ONCE):
            if len(batch := suspects[start : start + _AT_ONCE] + teachers) >= _FOLDS:
                views, states = map(np.stack, zip(*(_moments(each, camera) for each in batch), strict=True))
                for ours, theirs in mismatches(views, states, [len(each) for each in batch]).items():
                    found[camera][batch[ours].id] = batch[theirs].id
    return found


def _moments(episode: StoredEpisode, camera: str) -> tuple[np.ndarray, np.ndarray]:
    rows, state = np.linspace(0, len(episode) - 1, _MOMENTS).round().astype(int), episode.state
    assert state is not None
    return np.array([small_view(frame).ravel() for frame in episode.frames(camera, rows)]), state[rows]


def mismatches(views: np.ndarray, states: np.ndarray, lengths: Sequence[int]) -> dict[int, int]:
    """Map each episode with a wrong video to the one that it shows. Arrays are (episode, moment, value)."""
    views = views - views.mean(axis=(0, 1)).astype(np.float32)
    states = states - states.mean(axis=(0, 1), dtype=np.float64)
    if not (views.any() and states.any()):
        return {}
    folds, seen = np.arange(len(views)) % _FOLDS, np.zeros_like(states)
    sums = []
    for fold in range(_FOLDS):
        pixels = views[folds == fold].reshape(-1, views.shape[2]).astype(np.float64)
        sums.append(pixels.T @ np.hstack([pixels, states[folds == fold].reshape(len(pixels), -1)]))
    total = np.sum(sums, axis=0)
    ridge = _RIDGE * np.trace(total) / len(total) * np.eye(len(total))
    for fold, own in enumerate(sums):
        squares, products = np.hsplit(total - own, [len(total)])
        seen[folds == fold] = views[folds == fold] @ np.linalg.solve(squares + ridge, products)
    # A joint counts by how well pictures show it, and one that they do not show is left out.
    misses, spreads = np.median(np.square(seen - states).mean(axis=1), axis=0), states.var(axis=(0, 1))
    shown = misses < 0.5 * spreads
    if not shown.any():
        return {}
    scale = np.sqrt(misses[shown] + 1e-4 * spreads[shown])
    seen, states = ((each[..., shown] / scale).reshape(len(each), -1) for each in (seen, states))
    errors = np.sqrt(np.square(seen - states).mean(axis=1))
    found = {}
    for number in np.flatnonzero(errors > _UNUSUAL).tolist():
        alike = np.flatnonzero(np.equal(lengths, lengths[number]))
        others = np.sqrt(np.square(seen[number] - states[alike]).mean(axis=1))
        if near := [int(alike[n]) for n in others.argsort() if others[n] < _NEARER * errors[number]]:
            found[number] = near
    return _consistent(found, views)


def _consistent(found: dict[int, list[int]], views: np.ndarray) -> dict[int, int]:
    """Keep the videos that were exchanged among themselves, or that one other episode has too.

    An unusual scene or lost tracking misleads the fit as well. But then the episode that seems to be shown
    has a fitting video of its own.
    """
    if not found:
        return {}
    owners = defaultdict(list)
    for number, each in enumerate(views):
        owners[hash(each.tobytes())].append(number)
    sharing = {
        ours: theirs for pair in owners.values() if len(pair) == 2 for ours, theirs in (pair, pair[::-1])
    }
    while True:
        kept = {
            ours: partners
            for ours, near in found.items()
            if (partners := [each for each in near if each in found or each == sharing.get(ours)])
        }
        if kept == found:
            return {ours: near[0] for ours, near in kept.items()}
        found = kept


def video_findings(wrong: dict[str, dict[str, str]]) -> Iterator[Finding]:
    """Yield a finding for each camera in what `wrong_videos` returned."""
    for camera, shown in wrong.items():
        yield Finding(
            f"Camera {camera} does not follow the joints, but shows those of another episode: "
            f"{some(f'{ours} shows {theirs}' for ours, theirs in shown.items())}. Give the videos their "
            f"right names, or set {exclusion(shown)}.",
            "wrong video",
            list(shown),
            "wrong_video",
            camera,
        )
