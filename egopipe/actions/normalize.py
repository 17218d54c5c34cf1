"""Normalization with openpi's formulae, guarded where a dimension has no spread to divide by."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from egopipe.actions import ActionSpace
from egopipe.actions.norm_stats import NormStats, Summary
from egopipe.base.errors import InputError

Mode: TypeAlias = Literal["quantile", "zscore", "minmax"]

_EPSILON = 1e-6  # openpi's and EgoVerse's
_BAND_IN_STDS = 4.65  # from q01 to q99 of a normal distribution
_ROUNDING, _ROUNDING_PER_UNIT = 1e-4, 1e-5
_SENSOR_NOISE, _SHARE_OF_PEERS = 1e-2, 1e-2
_SHARE_OF_RANGE = 0.02
_NO_DIMENSIONS: tuple[np.ndarray, np.ndarray] = (np.zeros(0), np.ones(0))


class Normalizer:
    """Takes and gives float32 arrays in the model's space, as `ActionSpace` encodes them. Clips nothing."""

    def __init__(self, stats: NormStats, mode: Mode, space: ActionSpace) -> None:
        state_dim = space.model_state_dim
        state = _guard(stats.state.without_padding(state_dim)) if stats.state and state_dim else None
        actions = _guard(stats.actions.without_padding(space.model_action_dim))
        self._guarded = replace(stats, state=state, actions=actions)
        self._state_offset, self._state_scale = _affine(state, mode) if state else _NO_DIMENSIONS
        self._action_offset, self._action_scale = _affine(actions, mode)

    def state(self, x: np.ndarray) -> np.ndarray:
        return ((x - self._state_offset) / self._state_scale).astype(np.float32)

    def actions(self, x: np.ndarray) -> np.ndarray:
        return ((x - self._action_offset) / self._action_scale).astype(np.float32)

    def unnormalize_actions(self, y: np.ndarray) -> np.ndarray:
        return (y * self._action_scale + self._action_offset).astype(np.float32)

    def guarded(self) -> NormStats:
        """Return the statistics in use, with which the plain formulae give this object's values."""
        return self._guarded


@dataclass(frozen=True)
class Degenerate:
    """Marks the dimensions whose spread is too small to divide by. No dimension is in both masks."""

    still: np.ndarray  # constant, or nearly
    rare: np.ndarray  # still but for under 1% of the values at either end


def find_degenerate(summary: Summary) -> Degenerate:
    band = _band(summary)
    # Units are unknown, so a spread above rounding is noise only if it is small both in itself and beside
    # the other dimensions. The upper quartile of those is neither a parked arm nor a lone gripper.
    peers = np.quantile(band, 0.75, axis=-1, keepdims=True)
    noise = np.maximum(
        _ROUNDING + _ROUNDING_PER_UNIT * np.abs(summary.mean),
        np.minimum(_SENSOR_NOISE, _SHARE_OF_PEERS * peers),
    )
    if summary.min is None or summary.max is None:
        still = np.maximum(band, summary.std) < noise
        return Degenerate(still, rare=~still & (band < summary.std))
    full_range = summary.max - summary.min
    still = full_range < noise
    return Degenerate(still, rare=~still & (band < np.maximum(noise, _SHARE_OF_RANGE * full_range)))


def _band(summary: Summary) -> np.ndarray:
    if summary.q01 is None or summary.q99 is None:
        return _BAND_IN_STDS * summary.std
    return summary.q99 - summary.q01


def _guard(summary: Summary) -> Summary:
    """Give each degenerate dimension the spread of a typical healthy one, or its full range if wider."""
    degenerate = find_degenerate(summary)
    flagged = degenerate.still | degenerate.rare
    typical = 2.0 if flagged.all() else np.median(_band(summary)[~flagged])
    if summary.min is None or summary.max is None:
        centre, width = summary.mean, np.maximum(typical, _BAND_IN_STDS * summary.std)
    else:
        centre, width = (summary.min + summary.max) / 2, np.maximum(typical, summary.max - summary.min)
    low, high = centre - width / 2, centre + width / 2

    def guarded(figure: np.ndarray | None, substitute: np.ndarray) -> np.ndarray | None:
        return None if figure is None else np.where(flagged, substitute, figure)

    return replace(
        summary,
        std=np.where(flagged, width / _BAND_IN_STDS, summary.std),
        q01=guarded(summary.q01, low),
        q99=guarded(summary.q99, high),
        min=guarded(summary.min, low),
        max=guarded(summary.max, high),
    )


def _affine(summary: Summary, mode: Mode) -> tuple[np.ndarray, np.ndarray]:
    """The offset and scale for which the normalized value is (x - offset) / scale."""
    if mode == "zscore":
        return summary.mean, summary.std + _EPSILON
    low, high = {"quantile": ("q01", "q99"), "minmax": ("min", "max")}[mode]
    figures = summary.figures
    if low not in figures:
        raise InputError(
            f"The statistics file has no {low} and {high}, which {mode} normalization needs. "
            "Normalize by zscore, or compute the statistics with `egopipe normstats`."
        )
    scale = (figures[high] - figures[low] + _EPSILON) / 2
    return figures[low] + scale, scale
