"""Normalize with openpi's formulae, with a guard for dimensions that have too little spread to divide by."""

from collections.abc import Mapping, Sequence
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
_SENSOR_NOISE, _FRACTION_OF_PEERS = 1e-2, 1e-2
_FRACTION_OF_RANGE = 0.02
_NO_DIMENSIONS: tuple[np.ndarray, np.ndarray] = (np.zeros(0), np.ones(0))


class Normalizer:
    """Normalize float32 states and actions that `ActionSpace` has encoded.

    Nothing is clipped.

    Args:
        stats: The dataset's statistics.
        mode: `quantile` maps q01 and q99 to -1 and 1, `minmax` does so with the extremes, and `zscore`
            standardizes.
        space: The action space, which gives the widths.
        orders: Under `state` or `action`, the recorded dimension for each of the model's, if they differ.
    """

    def __init__(
        self,
        stats: NormStats,
        mode: Mode,
        space: ActionSpace,
        orders: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self._state_order, self._action_order = ((orders or {}).get(what) for what in ("state", "action"))
        state_dim = space.model_state_dim
        state = _guard(stats.state.without_padding(state_dim)) if stats.state and state_dim else None
        actions = _guard(stats.actions.without_padding(space.model_action_dim))
        self._guarded = replace(stats, state=state, actions=actions)
        self._state_offset, self._state_scale = _affine(state, mode) if state else _NO_DIMENSIONS
        self._action_offset, self._action_scale = _affine(actions, mode)

    def state(self, x: np.ndarray) -> np.ndarray:
        return _in_order((x - self._state_offset) / self._state_scale, self._state_order).astype(np.float32)

    def actions(self, x: np.ndarray) -> np.ndarray:
        return _in_order((x - self._action_offset) / self._action_scale, self._action_order).astype(
            np.float32
        )

    def unnormalize_actions(self, y: np.ndarray) -> np.ndarray:
        if self._action_order:
            y = _in_order(y, np.argsort(self._action_order).tolist())
        return (y * self._action_scale + self._action_offset).astype(np.float32)

    def guarded(self) -> NormStats:
        """Return the statistics after the guard. The plain formulae reproduce this normalizer from them."""
        return self._guarded


def _in_order(values: np.ndarray, order: Sequence[int] | None) -> np.ndarray:
    return np.take(values, order, axis=-1) if order else values


@dataclass(frozen=True)
class Degenerate:
    """Masks of the dimensions whose spread is too small to divide by. No dimension is in both."""

    still: np.ndarray  # constant, or nearly
    rare: np.ndarray  # constant except for under 1% of the values at either end


def find_degenerate(summary: Summary) -> Degenerate:
    """Find the dimensions that never move, or move too rarely for their quantiles to show it."""
    band = _band(summary)
    # Units are unknown, so a spread above rounding error counts as noise only if it is small both absolutely
    # and relative to the other dimensions. Their upper quartile is the yardstick, since neither a parked arm
    # nor a single gripper decides it.
    peers = np.quantile(band, 0.75, axis=-1, keepdims=True)
    noise = np.maximum(
        _ROUNDING + _ROUNDING_PER_UNIT * np.abs(summary.mean),
        np.minimum(_SENSOR_NOISE, _FRACTION_OF_PEERS * peers),
    )
    if summary.min is None or summary.max is None:
        still = np.maximum(band, summary.std) < noise
        return Degenerate(still, rare=~still & (band < summary.std))
    full_range = summary.max - summary.min
    still = full_range < noise
    return Degenerate(still, rare=~still & (band < np.maximum(noise, _FRACTION_OF_RANGE * full_range)))


def _band(summary: Summary) -> np.ndarray:
    """Return q99 - q01, or an estimate of it from the std."""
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

    def guarded(original: np.ndarray | None, substitute: np.ndarray) -> np.ndarray | None:
        return None if original is None else np.where(flagged, substitute, original)

    return replace(
        summary,
        std=np.where(flagged, width / _BAND_IN_STDS, summary.std),
        q01=guarded(summary.q01, low),
        q99=guarded(summary.q99, high),
        min=guarded(summary.min, low),
        max=guarded(summary.max, high),
    )


def _affine(summary: Summary, mode: Mode) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset and scale for which the normalized value is (x - offset) / scale."""
    if mode == "zscore":
        return summary.mean, summary.std + _EPSILON
    low, high = {"quantile": ("q01", "q99"), "minmax": ("min", "max")}[mode]
    statistics = summary.statistics
    if low not in statistics:
        raise InputError(
            f"The statistics file has no {low} and {high}, which {mode} normalization needs. "
            "Normalize by zscore, or compute the statistics with `egopipe normstats`."
        )
    scale = (statistics[high] - statistics[low] + _EPSILON) / 2
    return statistics[low] + scale, scale
