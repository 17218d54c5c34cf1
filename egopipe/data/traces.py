"""Recognize copies of an episode that were smoothed or put in other units, and perhaps cut too.

Those share no row with the original, so no hash finds them. Their traces, which are blurred and coarse
copies of the motion, still lie on each other. Demonstrations of one task can be that alike too, so a match
counts only if it shows the edit: other units, or less jitter.
"""

import base64
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from egopipe.data.twins import UNIT_FACTORS, Signature

_KNOTS, _DIMENSIONS = 48, 12  # the most of each in a trace
_BLUR = 1.25  # the std of the Gaussian under which traces are compared, in strides; a trace has 1 itself
_EDGE = 2  # strides at either end, which the blur makes differ between a cut copy and its original
_PHASES = 4  # the shifts that are tried within one stride
_WINDOW, _AXES, _NEIGHBOURS, _RADIUS = 8, 10, 6, 0.25  # of the search for candidates
_FEWEST_KNOTS = _WINDOW + 2 * _EDGE
_FIT = 0.005  # the RMS that may remain between twins, as a fraction of the spans
_PARKED = 0.1  # the least span that counts, as a fraction of a typical dimension's
_SMOOTHER = 1.5
_FACTORS = np.array([1, *UNIT_FACTORS, *(1 / each for each in UNIT_FACTORS)])


class _Trace(NamedTuple):
    length: int
    jitter: float
    knots: np.ndarray  # (knot, dimension), one for each stride

    def at(self, stride: int, phases: int = 1) -> np.ndarray:
        """Return the motion at `phases` times in each stride, which is no finer than the trace's own."""
        return _resampling(len(self.knots), stride // _stride(self.length), phases) @ self.knots


def _stride(length: int) -> int:
    """Return the rows between two knots. It is a power of two, so that a cut copy's is the same or half."""
    return max(2, 1 << ((length - 1) // _KNOTS).bit_length())


def _blurring(count: int, times: np.ndarray, std: float) -> np.ndarray:
    """Return the matrix that samples `count` rows at these times, under a Gaussian blur."""
    weights = np.exp(-0.5 * np.square((times[:, None] - np.arange(count)) / std))
    return weights / weights.sum(axis=1, keepdims=True)


@lru_cache(512)
def _resampling(count: int, step: int, phases: int) -> np.ndarray:
    return _blurring(count, np.arange(0, count - 0.99, step / phases), np.sqrt((_BLUR * step) ** 2 - 1))


def trace_of(values: np.ndarray) -> str:
    """Return the trace of an episode's rows as text, or "" if it is too short to be recognized."""
    length, stride = len(values), _stride(len(values))
    if length < stride * _FEWEST_KNOTS:
        return ""
    values = values[:, :: -(-values.shape[1] // _DIMENSIONS)]
    spans = np.ptp(values, axis=0)
    if not spans.any():
        return ""
    jitter = np.median(np.diff(values, 3, axis=0).std(axis=0)[spans > 0] / spans[spans > 0])
    block = max(1, stride // 8)  # averaging blocks first keeps a long episode's matrix small
    means = values[: length // block * block].reshape(-1, block, values.shape[1]).mean(axis=1)
    knots = _blurring(len(means), np.arange(0, length, stride) / block, stride / block) @ means
    low, span = knots.min(axis=0), np.ptp(knots, axis=0)
    levels = np.rint(255 * (knots - low) / np.where(span, span, 1)).astype(np.uint8)
    return base64.b64encode(np.array([jitter, *low, *span], "<f4").tobytes() + levels.tobytes()).decode()


def _parsed(signature: Signature) -> _Trace:
    data, count = base64.b64decode(signature.trace), -(-signature.length // _stride(signature.length))
    width = (len(data) - 4) // (8 + count)
    header = np.frombuffer(data, "<f4", 1 + 2 * width).astype(np.float64)
    levels = np.frombuffer(data, np.uint8, offset=4 * len(header)).reshape(count, width)
    return _Trace(signature.length, header[0], header[1 : 1 + width] + levels * (header[1 + width :] / 255))


def edited_copies(signatures: Sequence[Signature]) -> Iterator[tuple[int, int]]:
    """Yield pairs of episodes of which one is a smoothed or rescaled copy of at least half of the other."""
    traces = {number: _parsed(each) for number, each in enumerate(signatures) if each.trace}
    levels = defaultdict(list)
    for number, trace in traces.items():
        levels[_stride(trace.length), trace.knots.shape[1]].append(number)
    for (stride, width), wholes in levels.items():
        parts = wholes + levels.get((stride // 2, width), [])
        parts = [each for each in parts if traces[each].length >= stride * _FEWEST_KNOTS]
        for pair in _candidates(traces, wholes, parts, stride):
            if _is_copy(*sorted((traces[each] for each in pair), key=lambda each: each.length)):
                yield pair


def _candidates(
    traces: dict[int, _Trace], wholes: list[int], parts: list[int], stride: int
) -> list[tuple[int, int]]:
    """Look for the liveliest window of each of `parts` among all windows of `wholes`."""
    if len(parts) < 2:
        return []
    from scipy.spatial import KDTree

    known = [_shapes(traces[number].at(stride), 1)[0] for number in wholes]
    owners, asked = np.repeat(wholes, [len(each) for each in known]), {}
    for number in parts:
        shapes, liveliness = _shapes(traces[number].at(stride, _PHASES), _PHASES)
        start = _PHASES + int(liveliness[_PHASES : -2 * _PHASES].argmax())
        asked[number] = shapes[start : start + _PHASES]
    _, found = KDTree(np.concatenate(known)).query(
        np.stack([*asked.values()]), _NEIGHBOURS, distance_upper_bound=_RADIUS
    )
    pairs = {
        (min(number, other), max(number, other))
        for number, places in zip(asked, found, strict=True)
        for other in owners[places[places < len(owners)]].tolist()
        if other != number
    }
    return sorted(pairs)


def _shapes(rows: np.ndarray, phases: int) -> tuple[np.ndarray, np.ndarray]:
    """Describe each window by a few numbers that no unit changes, and say how much moves in it."""
    windows = sliding_window_view(rows, (_WINDOW - 1) * phases + 1, axis=0)[..., ::phases]
    centred = windows - windows.mean(axis=2, keepdims=True)
    sizes = np.linalg.norm(centred, axis=2)
    # The first term keeps a resting joint from counting as much as one that moves. The second is rounding.
    shapes = centred / (sizes + _PARKED * np.ptp(rows, axis=0) + 1e-6 * np.abs(rows[0]) + 1e-30)[..., None]
    liveliness = (sizes / (np.ptp(rows, axis=0) + 1e-30)).sum(axis=1)
    return shapes.reshape(len(shapes), -1) @ _projection(rows.shape[1]), liveliness


@lru_cache
def _projection(width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((width * _WINDOW, _AXES)) / np.sqrt(width * _AXES)


def _nearest_factors(wanted: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Return the changes of unit that bring the given magnitudes nearest to the wanted ones."""
    ratios = np.log((wanted + 1e-30) / (given + 1e-30))
    return _FACTORS[np.abs(ratios[..., None] - np.log(_FACTORS)).argmin(axis=-1)]


def _is_copy(short: _Trace, long: _Trace) -> bool:
    """Return whether the shorter trace lies on the longer one, at some shift and in some units."""
    factors = _nearest_factors(*(np.abs(each.knots).max(axis=0) for each in (long, short)))
    is_smoothed = max(short.jitter, long.jitter) > _SMOOTHER * min(short.jitter, long.jitter)
    if not is_smoothed and (factors == 1).all():
        return False
    stride = _stride(long.length)
    part, whole = short.at(stride), long.at(stride, _PHASES)
    edge = _EDGE + (len(part) >= 2 * _WINDOW)
    part = part[edge:-edge]
    # (shift, dimension, knot)
    shifted = sliding_window_view(whole, (len(part) - 1) * _PHASES + 1, axis=0)[..., ::_PHASES]
    # A cut changes the magnitudes, so each shift has its own factors.
    factors = _nearest_factors(np.abs(shifted).sum(axis=2), np.abs(part).sum(axis=0))
    spans = np.ptp(whole, axis=0)
    if not (moves := spans > 0).any():
        return False
    scale = np.maximum(spans, _PARKED * np.quantile(spans[moves], 0.75, method="lower"))[:, None]
    gaps = (factors[..., None] * part.T - shifted) / scale
    best = int(np.square(gaps).sum(axis=(1, 2)).argmin())
    # To first order, a filter adds the same multiples of its first two derivatives to every dimension.
    speed = np.gradient(whole / scale.T, axis=0)
    terms = np.stack([speed, np.gradient(speed, axis=0)])[:, best::_PHASES][:, : len(part)].T.reshape(-1, 2)
    rest = gaps[best].ravel() - terms @ np.linalg.lstsq(terms, gaps[best].ravel(), rcond=None)[0]
    motion = np.square(np.ptp(shifted[best] / scale, axis=1)).sum()
    is_edited = is_smoothed or (factors[best, spans >= scale[:, 0]] != 1).any()
    return bool(is_edited and np.square(rest).sum() < _FIT**2 * len(part) * motion)
