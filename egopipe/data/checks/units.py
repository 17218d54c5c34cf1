"""Find episodes that seem to be in other units: their values are many times larger or smaller."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from egopipe.actions.naming import Vector
from egopipe.base.text import some
from egopipe.config.dimensions import spans
from egopipe.data.checks.finding import Finding, as_setting, exclusion
from egopipe.data.checks.profile import Profile, stacked
from egopipe.data.episode_ids import in_words

_FAR = math.log(8)
_ALIKE = 0.4  # in natural logarithms: within a factor of 1.5
_ROWS_AT_LEAST = 10
_KNOWN = {180 / math.pi: "radians and degrees", 100: "m and cm, or fractions and percent", 1000: "m and mm"}


def other_units(profiles: list[Profile], vectors: Mapping[str, Vector]) -> Iterator[Finding]:
    """Find each group of episodes in other units, and suggest the `rescale` setting."""
    profiles = [each for each in profiles if each.length >= _ROWS_AT_LEAST]
    if len(profiles) < 2:
        return
    cases: dict[tuple[tuple[int, ...], int], dict[str, tuple[list[int], float]]] = defaultdict(dict)
    for what, vector in vectors.items():
        if vector.width:
            for episodes, dimensions, size in _odd_groups(*_sizes(profiles, what)):
                cases[episodes, int(np.sign(size))][what] = dimensions, size
    for (episodes, _), found in cases.items():
        is_actions = found.keys() == {"action"} and vectors["state"].width
        if not (is_actions and _motion_explains(profiles, episodes, found["action"][1])):
            yield _finding([profiles[number].id for number in episodes], found, vectors)


def _motion_explains(profiles: list[Profile], episodes: tuple[int, ...], size: float) -> bool:
    """Return whether the state moves so much less, or more, in these episodes that their action's size fits.

    An action that is a step or a velocity shrinks with the motion. One in other units shrinks without it.
    """
    ranges = np.ma.log(stacked(profiles, "state", "high") - stacked(profiles, "state", "low"))
    is_odd = np.isin(np.arange(len(profiles)), episodes)
    motion = np.sign(size) * (np.ma.median(ranges[is_odd], axis=0) - np.ma.median(ranges[~is_odd], axis=0))
    return bool(motion.count()) and abs(size) - np.quantile(motion.compressed(), 0.75) < _FAR


def _sizes(profiles: list[Profile], what: str) -> tuple[np.ndarray, np.ndarray]:
    """Return two (episode, dimension) arrays: the log of the size over the median, and whether it is smooth.

    A dimension is smooth if its range is well above its mean change, which noise is not.
    """
    low, high, step = (stacked(profiles, what, field).astype(np.float64) for field in ("low", "high", "step"))
    sizes = np.ma.log(np.ma.masked_where(high == low, np.maximum(high, -low)))
    # With two equal groups, take the first episode's as the median, never a value between them.
    ordered, counts = np.ma.sort(sizes, axis=0), sizes.count(axis=0)
    lower, upper = (
        ordered[np.maximum(rank, 0), np.arange(len(counts))] for rank in ((counts - 1) // 2, counts // 2)
    )
    usual = np.where(np.ma.filled(abs(sizes[0] - lower) <= abs(sizes[0] - upper), True), lower, upper)
    return np.ma.filled(sizes - usual, np.nan), high - low > 8 * step


def _odd_groups(
    sizes: np.ndarray, is_smooth: np.ndarray
) -> Iterator[tuple[tuple[int, ...], list[int], float]]:
    """Yield groups of episodes on another scale, with the dimensions affected and the log of the factor."""
    moving = ~np.isnan(sizes)
    for sign in (-1, 1):
        far = sign * np.nan_to_num(sizes) > _FAR
        # A parked arm is small too, but its readings are noise where the others' are motion.
        is_parked = ~is_smooth & (is_smooth.sum(axis=0) > moving.sum(axis=0) / 2)
        far &= ~is_parked
        # Episodes that are far off in most of their dimensions.
        whole = far.sum(axis=1) > np.maximum(moving.sum(axis=1) / 2, moving.any(axis=0).sum() / 3)
        if whole.any():
            dimensions = np.flatnonzero(
                far[whole].sum(axis=0) >= np.maximum(moving[whole].sum(axis=0) / 2, 1)
            )
            size = float(np.median(sizes[whole][far[whole]]))
            yield tuple(np.flatnonzero(whole).tolist()), dimensions.tolist(), size
        # In only a few dimensions, it takes a well-known factor between two tight groups to rule out chance.
        groups = defaultdict(list)
        for dimension, own in enumerate((far & ~whole[:, None]).T):
            odd, rest = sizes[own, dimension], sizes[moving[:, dimension] & ~far[:, dimension], dimension]
            if min(len(odd), len(rest)) > 1 and max(odd.std(), rest.std()) < _ALIKE:
                size = float(odd.mean() - rest.mean())
                if known := _known_factor(size):
                    groups[tuple(np.flatnonzero(own).tolist()), known].append(dimension)
        for (episodes, known), members in groups.items():
            yield episodes, members, sign * math.log(known)


def _known_factor(size: float) -> float | None:
    """Return the well-known conversion factor whose log is near `size`, or None."""
    nearest = min(_KNOWN, key=lambda factor: abs(abs(size) - math.log(factor)))
    return nearest if abs(abs(size) - math.log(nearest)) < _ALIKE else None


def _finding(
    episodes: list[str], found: Mapping[str, tuple[list[int], float]], vectors: Mapping[str, Vector]
) -> Finding:
    """Write the finding for one group of episodes."""
    size = float(np.mean([size for _, size in found.values()]))
    known = _known_factor(size)
    times = known or math.exp(abs(size))
    places, limits = [], ""
    for what, vector in vectors.items():
        dimensions = found[what][0] if what in found else []
        if len(dimensions) < vector.width:
            limits += f', {what}: "{spans(dimensions)}"' if dimensions else f", {what}: []"
        if dimensions:
            every = len(dimensions) == vector.width
            places.append(
                f"every dimension of the {what}"
                if every
                else f"the {what}'s {some(map(vector.in_words, dimensions))}"
            )
    ratio = f"about {times:.0f} times" if size > 0 else f"about 1/{times:.0f} of"
    factor = f"{times ** -np.sign(size):.7g}" if known else "FACTOR"
    return Finding(
        f"The values of {in_words(episodes)} span {ratio} the others' range in {' and '.join(places)}, as if "
        f"they were in other units{f' ({_KNOWN[known]})' if known else ''}. If so, correct them with "
        f"`rescale: [{{episodes: {as_setting(episodes)}, factor: {factor}{limits}}}]`. Or leave them out "
        f"with {exclusion(episodes)}.",
        "other units",
        episodes,
        "other_units",
        " ".join(found),
    )
