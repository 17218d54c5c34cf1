"""Detects signs of a bad recording: black or frozen cameras, and episodes that differ from the others."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from egopipe.base.text import some
from egopipe.config.findings import UNUSABLE, kind_and_text, stopping
from egopipe.data.checks.finding import Finding, exclusion
from egopipe.data.sources.episode import Source
from egopipe.layout import SIM_SOURCE
from egopipe.stages.convert.encoding import Encoded
from egopipe.stages.convert.survey import Surveyed, ValueRange

_BLACK_BELOW = 20  # levels, of the brightest pixel
_BLACK_FRACTION = 0.1
# Sensor noise changes a still scene by half a level a frame. A codec changes a frozen one by far less.
_REPEAT_MEAN, _REPEAT_PEAK = 0.1, 6
_FROZEN_FRACTION, _FROZEN_FRAMES = 0.4, 8
_HELD_FRAMES = 8  # a camera that is merely slower than the rows repeats a frame less often
_AT_REST = 0.1  # a fraction of the speed that an episode reaches
_SAME_RATE = 0.005  # as the loaders have it
_BATCH = 128  # frames; checking them in batches is faster, since decoding evicts the CPU's caches
_NAMED = 8


class CameraWatch:
    """Counts the black and repeated frames of one camera in one episode, and averages its encoding error."""

    def __init__(self) -> None:
        self._frames = self._black = self._repeats = self._run = self._longest = 0
        self._previous: np.ndarray | None = None
        self._errors: list[float] = []
        self._pending: list[np.ndarray] = []

    def see(self, frame: Encoded) -> None:
        if frame.squared_error is not None:
            self._errors.append(frame.squared_error)
        self._pending.append(frame.thumbnail.copy())
        if len(self._pending) == _BATCH:
            self._check_pending()

    def _check_pending(self) -> None:
        for image in self._pending:
            is_black = image.max() < _BLACK_BELOW
            self._black += int(is_black)
            is_repeat = not is_black and self._is_repeat(image)
            self._repeats += int(is_repeat)
            self._run = self._run + 1 if is_repeat else 0
            self._longest = max(self._longest, self._run)
            self._previous = image
        self._frames += len(self._pending)
        self._pending.clear()

    def _is_repeat(self, image: np.ndarray) -> bool:
        if self._previous is None or self._previous.shape != image.shape:
            return False
        change = np.abs(np.subtract(image, self._previous, dtype=np.int16))
        return bool(change.max() <= _REPEAT_PEAK and change.mean() < _REPEAT_MEAN)

    def findings(self) -> dict[str, Any]:
        self._check_pending()
        return {
            "frames": self._frames,
            "black": self._black,
            "repeats": self._repeats,
            "longest_repeat": self._longest,
            "squared_error": round(math.fsum(self._errors) / len(self._errors), 4) if self._errors else None,
        }


def camera_faults(found: Mapping[str, Any]) -> dict[str, str]:
    """Returns the text and the extent of each fault, if a camera is black or frozen in one episode."""
    frames, black, repeats = found["frames"], found["black"], found["repeats"]
    faults = {}
    if black >= _BLACK_FRACTION * frames:
        faults["is black"] = f"{black} of {frames} frames"
    if repeats >= _too_many_repeats(frames):
        faults["looks frozen"] = f"{repeats} of {frames} frames repeat"
    return faults


def _too_many_repeats(frames: int) -> float:
    return max(_FROZEN_FRACTION * frames, min(_FROZEN_FRAMES, frames // 2), 1)


def camera_findings(
    counts: Mapping[str, Mapping[str, Mapping[str, Any]]],
    motion_of: Callable[[str], np.ndarray | None],
    source: object,
) -> list[Finding]:
    """Returns the findings on black and frozen cameras, given `CameraWatch`'s counts by episode and camera.

    `motion_of` returns an episode's state, or else its action.
    """
    may_freeze = not str(source).startswith(SIM_SOURCE)  # a simulator draws each frame anew
    cases: dict[tuple[str, str, str | None], dict[str, str]] = defaultdict(dict)
    for episode, cameras in counts.items():
        for camera, found in cameras.items():
            for fault, detail in camera_faults(found).items():
                kind: str | None = "black_camera"
                if fault != "is black":
                    kind = "frozen_camera" if may_freeze and _is_stuck(found, motion_of(episode)) else None
                cases[camera, fault, kind][episode] = f"{episode} ({detail})"
    findings = []
    for (camera, fault, kind), episodes in cases.items():
        others = dict.fromkeys(name for cameras in counts.values() for name in cameras if name != camera)
        remedy = f"`cameras: [{', '.join(others)}]` leaves the camera out."
        if len(episodes) < len(counts):
            remedy = f"{exclusion(episodes)} leaves out the episodes, and {remedy}"
        cause = remedy if kind else "It is slower than the rows, or little moves in its view."
        text = f"Camera {camera} {fault} in {_episodes([*episodes.values()])}. {cause}"
        findings.append(Finding(text, None, list(episodes), kind, camera))
    return findings


def _is_stuck(found: Mapping[str, Any], motion: np.ndarray | None) -> bool:
    """Returns whether neither a slow camera nor a resting robot explains a camera's repeated frames."""
    frames, repeats = found["frames"], found["repeats"]
    longest = found.get("longest_repeat", repeats)  # release 0.2 did not count it
    resting = 0 if motion is None or frames < 2 else _rows_at_rest(motion[:frames])
    return longest >= min(_HELD_FRAMES, frames // 2) and repeats - resting >= _too_many_repeats(frames)


def _rows_at_rest(motion: np.ndarray) -> int:
    speeds = np.linalg.norm(np.diff(motion.astype(np.float64), axis=0), axis=1)
    return int((speeds <= _AT_REST * np.quantile(speeds, 0.9)).sum())


def survey_warnings(source: Source, valid: Sequence[Surveyed]) -> list[str]:
    """Returns the warnings that need no frame to be decoded."""
    by_text: dict[str, list[str]] = defaultdict(list)
    for each in valid:
        for text in episode_warnings(each):
            by_text[text].append(each.episode.id)
    return [
        *source.warnings,
        *_vector_warnings("state", {each.episode.id: each.state for each in valid}),
        *_vector_warnings("action", {each.episode.id: each.action for each in valid}),
        *_mixture_warnings(valid),
        *_without_repetition(by_text, len(valid)),
    ]


def _without_repetition(episodes_by_text: Mapping[str, list[str]], total: int) -> Iterator[str]:
    """Yields the episodes' warnings. Of those that differ only in their numbers, it yields the first few."""
    alike: dict[str, list[str]] = defaultdict(list)
    for text in episodes_by_text:
        alike[re.sub(r"\d[\d.,]*", "", text)].append(text)
    for texts in alike.values():
        lines = [f"In {_episodes(episodes_by_text[text])}: {text}" for text in texts[:_NAMED]]
        if others := [episode for text in texts[_NAMED:] for episode in episodes_by_text[text]]:
            lines.append(f"That also applies, with other numbers, to {_episodes(others)}.")
        if kind := kind_and_text(texts[0])[0]:
            episodes = list(dict.fromkeys(episode for text in texts for episode in episodes_by_text[text]))
            lines = [kind_and_text(line)[1] for line in lines]
            if len(episodes) < total:
                lines[-1] += f" To do without them, set {exclusion(episodes)}."
            lines = [stopping(kind, line) for line in lines]
        yield from lines


def episode_warnings(each: Surveyed) -> Iterator[str]:
    yield from dict.fromkeys(each.warnings)
    for name, footage in each.footage.items():
        if footage.worst_skew_s * each.fps > 1:
            yield f"Camera {name}: the rows' timestamps and the frames' times differ by more than a frame."


def _vector_warnings(what: str, extents: Mapping[str, ValueRange | None]) -> Iterator[str]:
    """Yields warnings about a missing state or action, inconsistent names and constant dimensions."""
    present = [extent for extent in extents.values() if extent]
    if not present:
        if extents:
            yield f"No {what} was found. If the source has one, name its columns with `{what}`."
        return
    names = present[0].names
    low = np.min([extent.low for extent in present], axis=0)
    high = np.max([extent.high for extent in present], axis=0)
    if constant := np.flatnonzero(low == high).tolist():
        listed = some((f"{n} ({names[n]})" if names else str(n) for n in constant), most=32)
        yield f"The {what} is constant in {len(constant)} of its {len(low)} dimensions: {listed}."


def _mixture_warnings(valid: Sequence[Surveyed]) -> Iterator[str]:
    """Yields warnings about cameras, frame sizes and rates that differ between episodes."""
    for camera in dict.fromkeys(name for each in valid for name in each.footage):
        if lacking := [each.episode.id for each in valid if camera not in each.footage]:
            yield f"Camera {camera} is absent from {_episodes(lacking)}."
        found = (each.footage[camera] for each in valid if camera in each.footage)
        if len(sizes := dict.fromkeys(f"{footage.height}x{footage.width}" for footage in found)) > 1:
            yield f"Camera {camera} has frames of several sizes: {some(sizes)}."
    rates = sorted({each.fps for each in valid})
    if rates and not math.isclose(rates[0], rates[-1], rel_tol=_SAME_RATE):
        listed = some(dict.fromkeys(f"{rate:.4g}" for rate in rates))
        yield stopping(
            UNUSABLE,
            f"The episodes have several frame rates: {listed}. A "
            f"run needs one, so set `resample: {rates[0]:.5g}`, or list the others in `episodes.exclude`.",
        )


def _episodes(entries: Sequence[str]) -> str:
    return f"episode{'s' if len(entries) > 1 else ''} {some(entries)}"
