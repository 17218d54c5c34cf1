"""Find the part of a fixed camera's frames in which anything changes, which is the crop to propose.

Every frame is compared with one reference frame, across episodes. So an object that lies still, but is placed
anew in each episode, counts as a change. Every doubt gives a larger crop, or none.
"""

import math
import re
import threading
from collections.abc import Iterable, Sequence

import numpy as np

from egopipe.config.cameras import camera_roles
from egopipe.config.datasets import DatasetConfig, Edges
from egopipe.data.checks.alignment import aligned
from egopipe.images import crop_box

SIDE = 160  # the longest side at which frames are compared
_FRAMES, _LEAST_FRAMES_EACH = 400, 3  # of a camera, and of each of its episodes
_LEAST_CHANGE, _MOST_NOISE = 14, 30  # of 255
_NOISE_TIMES = 7  # a change is this many times a frame's median difference
_MOST_GAIN = 1.5  # by which exposure may differ between frames
_MARGIN = 0.04  # of the frame, for placements beyond the recorded ones
_MOST_KEPT = 0.8  # of the area; a larger crop is not worth having
_WORN = re.compile(r"(?i)(?<!over)(?<!over_)head|(?<![a-z])ego|aria|pov")
_GOLDEN = 0.618  # staggers the moments from one episode to the next


def fixed_cameras(cameras: Iterable[str], settings: DatasetConfig) -> list[str]:
    """Return the cameras that are not known to move with a wrist or a head."""
    if settings.actions.convention == "egocentric":
        return []
    names = list(cameras)
    stated = {name: role for name, role in settings.stated_roles(names).items() if name in names}
    roles = camera_roles("", names, stated)
    return [name for name in names if roles[name] == "scene" and not _WORN.search(name)]


def rows_to_see(episodes: Iterable[tuple[int, np.ndarray | None]]) -> list[list[int]]:
    """Choose the rows of each episode that most quickly show where things move, given its length and state.

    They are its ends, some moments between, and those at which a joint reaches further than anywhere else.
    """
    lengths = []
    furthest: dict[int, tuple[float, int, int]] = {}  # by joint and direction: the value, episode and row
    for number, (length, state) in enumerate(episodes):
        lengths.append(length)
        for column, values in enumerate(() if state is None else np.hstack([state, -state]).T):
            if column not in furthest or values.max() > furthest[column][0]:
                furthest[column] = values.max(), number, int(values.argmax())
    between = max(_LEAST_FRAMES_EACH, _FRAMES // max(1, len(lengths))) - 2
    rows = [
        {0, length - 1, *(int(length * (n + (0.5 + _GOLDEN * number) % 1) / between) for n in range(between))}
        for number, length in enumerate(lengths)
    ]
    for _, number, row in furthest.values():
        rows[number].add(row)
    return [sorted(each) for each in rows]


class ChangedPixels:
    """Collects the pixels of one camera that ever differ from `reference`. Threads may share it."""

    def __init__(self, reference: np.ndarray) -> None:
        self._reference = reference.astype(np.float32)
        self._ends = _neighbourhood(self._reference)
        self.changed = np.zeros(reference.shape[:2], bool)
        self._lock = threading.Lock()

    def see(self, frame: np.ndarray) -> None:
        """Add a uint8 RGB frame."""
        changed = self._changes_in(frame)
        with self._lock:
            self.changed |= changed

    def see_all(self, frames: Iterable[np.ndarray]) -> None:
        """Add a whole video. Most frames are quickly seen to be like an earlier one wherever it matters."""
        last, unchanged = None, self._outside()
        for frame in frames:
            if last is not None and _are_alike(frame, last, unchanged):
                continue
            self.see(frame)
            if self.fills_the_frame:
                return
            last, unchanged = frame, self._outside()

    def _outside(self) -> np.ndarray:
        """Return an image that is 255 outside the box around all changes so far, and 0 inside."""
        mask = np.full(self._reference.shape, 255, np.uint8)
        rows, columns = (np.flatnonzero(self.changed.any(axis=axis)) for axis in (1, 0))
        if len(rows) and len(columns):
            mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] = 0
        return mask

    def _changes_in(self, frame: np.ndarray, slack: float = 0) -> np.ndarray:
        reference, (darkest, brightest) = self._reference, self._ends
        if frame.shape != reference.shape:  # it comes from another camera
            return np.ones_like(self.changed)
        some, own = reference[::4, ::4].reshape(-1, 3), frame[::4, ::4].reshape(-1, 3).astype(np.float32)
        gain = np.median((some + 1) / (own + 1), axis=0).clip(1 / _MOST_GAIN, _MOST_GAIN)
        noise = _NOISE_TIMES * np.median(np.abs(own * gain - some))
        # A pixel that is white in either frame says nothing of how much brighter it would be.
        white = 255 * np.minimum(gain, 1)
        exposed = np.minimum(frame * gain, white)
        low, high = _neighbourhood(exposed)
        capped = np.minimum(reference, white)
        # Each pixel may match any neighbour of the other frame, since a fixed camera still trembles.
        gaps = (np.minimum(darkest, white) - exposed, exposed - brightest, low - capped, capped - high)
        return (np.maximum.reduce(gaps) > np.clip(noise, _LEAST_CHANGE, _MOST_NOISE) + slack).any(axis=2)

    @property
    def fills_the_frame(self) -> bool:
        """Whether so much has changed that no further frame could lead to a crop."""
        return bool(self.changed.any()) and self.crop() is None

    def crop(self) -> Edges | None:
        """Return the edges around all changes, with a margin, or None if they keep nearly all or nothing."""
        return crop_around([edges]) if (edges := self.edges()) else None

    def edges(self) -> Edges | None:
        """Return the edges around all changes, with a margin, or None if nothing has changed."""
        if not self.changed.any():
            return None
        (left, right), (top, bottom) = (_extent(self.changed.max(axis=axis)) for axis in (0, 1))
        return left, top, right, bottom


class ChangesOutside(ChangedPixels):
    """Collects only the changes that a crop cuts away.

    Its reference is not the proposal's. Two frames that both passed for that one may differ by twice as much
    from each other, so a change must be larger here.
    """

    def __init__(self, reference: np.ndarray, crop: Edges) -> None:
        super().__init__(reference)
        left, top, right, bottom = crop_box(crop, *reference.shape[:2])
        self._cut = np.full_like(reference, 255)
        self._cut[top:bottom, left:right] = 0
        self._last, self._seen, self._most = reference, 0, 0
        self.clearest = 0  # the number of the frame in which the most has changed

    def see(self, frame: np.ndarray) -> None:
        if not _are_alike(frame, self._last, self._cut):
            changed = self._changes_in(frame)
            self.changed |= changed
            if changed.sum() > self._most:
                self.clearest, self._most = self._seen, int(changed.sum())
            self._last = frame
        self._seen += 1

    def _changes_in(self, frame: np.ndarray, slack: float = _LEAST_CHANGE) -> np.ndarray:
        return super()._changes_in(frame, slack) & (self._cut[..., 0] > 0)


def placed_outside(reference: np.ndarray, frame: np.ndarray, crop: Edges) -> Edges | None:
    """Return the edges around what lies elsewhere in `frame`, outside the crop.

    The frames may be days apart. The light may have changed, and the camera moved within the crop's margin.
    """
    plain = ChangesOutside(reference, crop)
    plain.see(frame)
    if not plain.edges() or frame.shape != reference.shape:
        return plain.edges()
    rest = ChangesOutside(aligned(reference, frame, _MARGIN), crop)
    rest.see(frame)
    return min(plain, rest, key=lambda each: each.changed.sum()).edges()


def crop_around(boxes: Iterable[Sequence[float]]) -> Edges | None:
    """Return the crop that holds all these edges, or None if it would keep nearly the whole frame."""
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    left, top, right, bottom = min(lefts), min(tops), max(rights), max(bottoms)
    return (left, top, right, bottom) if (right - left) * (bottom - top) <= _MOST_KEPT else None


def _are_alike(one: np.ndarray, other: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether two frames hardly differ where `mask` is 255. It is far quicker than the whole rule."""
    if not one.shape == other.shape == mask.shape:
        return False
    change = np.maximum(one, other) - np.minimum(one, other)
    return bool((change & mask).max() <= _LEAST_CHANGE // 2)


def _neighbourhood(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the least and the greatest value among each pixel and its eight neighbours."""
    padded, ends = np.pad(image, ((1, 1), (1, 1), (0, 0)), mode="edge"), []
    for extreme in np.minimum, np.maximum:
        rows = extreme(extreme(padded[:-2], padded[1:-1]), padded[2:])
        ends.append(extreme(extreme(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:]))
    return ends[0], ends[1]


def _extent(changed: np.ndarray) -> tuple[float, float]:
    """Return where the changes begin and end along one side, as fractions that are rounded outwards."""
    places = np.flatnonzero(changed)
    # A change of one pixel passes for trembling, so the true extent may be one larger.
    start, end = (places[0] - 1) / len(changed) - _MARGIN, (places[-1] + 2) / len(changed) + _MARGIN
    return max(0, math.floor(100 * start) / 100), min(1, math.ceil(100 * end) / 100)
