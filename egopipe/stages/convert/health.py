"""Detects signs of a bad recording. They are only warnings, since each can have a harmless cause."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from egopipe.base.text import some
from egopipe.data.sources.episode import Source
from egopipe.stages.convert.encoding import Encoded
from egopipe.stages.convert.survey import Surveyed, ValueRange

_BLACK_BELOW = 20  # levels, of the brightest pixel
_BLACK_FRACTION = 0.1
# Sensor noise changes a still scene by half a level a frame. A codec changes a frozen one by far less.
_REPEAT_MEAN, _REPEAT_PEAK = 0.1, 6
_FROZEN_FRACTION, _FROZEN_FRAMES = 0.4, 8
_BATCH = 128  # frames; checking them in batches is faster, since decoding evicts the CPU's caches
_NAMED = 8


class CameraWatch:
    """Counts the black and repeated frames of one camera in one episode, and averages its encoding error."""

    def __init__(self) -> None:
        self._frames = self._black = self._repeats = 0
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
            self._repeats += int(not is_black and self._is_repeat(image))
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
            "squared_error": round(math.fsum(self._errors) / len(self._errors), 4) if self._errors else None,
        }


def camera_faults(found: Mapping[str, Any]) -> dict[str, str]:
    """Returns whether a camera is black or frozen in one episode, as the fault's text and its extent."""
    frames, black, repeats = found["frames"], found["black"], found["repeats"]
    faults = {}
    if black >= _BLACK_FRACTION * frames:
        faults["is black"] = f"{black} of {frames} frames"
    if repeats >= max(_FROZEN_FRACTION * frames, min(_FROZEN_FRAMES, frames // 2)):
        faults["looks frozen"] = f"{repeats} of {frames} frames repeat"
    return faults


def camera_warnings(findings: Mapping[str, Mapping[str, Mapping[str, Any]]]) -> list[str]:
    """Returns warnings of black and frozen cameras, given the findings by episode and camera."""
    cases: dict[str, list[str]] = defaultdict(list)
    for episode, cameras in findings.items():
        for camera, found in cameras.items():
            for fault, detail in camera_faults(found).items():
                cases[f"Camera {camera} {fault}"].append(f"{episode} ({detail})")
    remedy = "If the recording failed, list it in `episodes.exclude`, or leave the camera out with `cameras`."
    return [f"{finding} in {_episodes(episodes)}. {remedy}" for finding, episodes in cases.items()]


def survey_warnings(source: Source, valid: Sequence[Surveyed]) -> list[str]:
    """Returns the warnings that need no frame to be decoded."""
    by_text: dict[str, list[str]] = defaultdict(list)
    for each in valid:
        for text in episode_warnings(each):
            by_text[text].append(each.episode.id)
    return [
        *source.warnings,
        *_vector_warnings("state", [each.state for each in valid]),
        *_vector_warnings("action", [each.action for each in valid]),
        *_mixture_warnings(valid),
        *_without_repetition(by_text),
    ]


def _without_repetition(episodes_by_text: Mapping[str, list[str]]) -> Iterator[str]:
    """Yields the episodes' warnings. Of those that differ only in their numbers, it yields the first few."""
    kinds: dict[str, list[str]] = defaultdict(list)
    for text in episodes_by_text:
        kinds[re.sub(r"\d[\d.,]*", "", text)].append(text)
    for texts in kinds.values():
        yield from (f"In {_episodes(episodes_by_text[text])}: {text}" for text in texts[:_NAMED])
        if others := [episode for text in texts[_NAMED:] for episode in episodes_by_text[text]]:
            yield f"The last warning also applies, with other numbers, to {_episodes(others)}."


def episode_warnings(each: Surveyed) -> Iterator[str]:
    yield from dict.fromkeys(each.warnings)
    if each.action_copies_state:
        yield "The action is a copy of the state, so a policy can learn to stand still. Check `action`."
    for name, footage in each.footage.items():
        if footage.worst_skew_s * each.fps > 1:
            yield f"Camera {name}: the rows' timestamps and the frames' times differ by more than a frame."


def _vector_warnings(what: str, extents: Sequence[ValueRange | None]) -> Iterator[str]:
    """Yields warnings about a missing state or action, inconsistent names and constant dimensions."""
    present = [extent for extent in extents if extent]
    if not present:
        if extents:
            yield f"No {what} was found. If the source has one, name its columns with `{what}`."
        return
    names = present[0].names
    if any(extent.names != names for extent in present):
        yield f"The episodes name the {what}'s dimensions differently. Check that their order is the same."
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
    if len(rates := dict.fromkeys(f"{each.fps:.4g}" for each in valid)) > 1:
        remedy = "A run needs one rate, so set `resample`, or list the other episodes in `episodes.exclude`."
        yield f"The episodes have several frame rates: {some(rates)}. {remedy}"


def _episodes(entries: Sequence[str]) -> str:
    return f"episode{'s' if len(entries) > 1 else ''} {some(entries)}"
