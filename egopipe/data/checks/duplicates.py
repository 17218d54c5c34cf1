"""Find duplicate episodes: exact copies, partial copies and copies with rounded values."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from egopipe.base.text import some
from egopipe.data.checks.finding import Finding, exclusion
from egopipe.data.checks.profile import SKETCH, Profile, stacked

DUPLICATE = "duplicate"
_MIN_OVERLAP = 0.85  # a fraction of the shorter episode's rows; scripted episodes may begin alike
_MIN_SHARED_ROWS = 6
_DISTINCT = 100  # this many distinct rows are enough, however long an episode rests
_COMMON = 50  # a row that is in this many episodes is a resting pose
_ROUNDING, _ROUNDING_FRACTION = 1e-4, 1e-3  # four decimals, and a fraction of a dimension's range
_NEIGHBOURS = 3


def duplicates(profiles: list[Profile], held_out: Collection[str]) -> Iterator[Finding]:
    """Warn of duplicate episodes, and of any that leak across the held-out split."""
    groups = _groups(profiles, held_out)
    if not groups:
        return
    copies = [episode for group in groups for episode in group[1:]]
    equations = (" = ".join([*group[:4], "..."] if len(group) > 4 else group) for group in groups)
    text = (
        f"{len(copies):,} episode{'s are duplicates' if copies[1:] else ' is a duplicate'}, with the same "
        f"rows as another: {some(equations, 12)}."
    )
    split = [group for group in groups if len({episode in held_out for episode in group}) > 1]
    if leaked := [episode for group in split for episode in group if episode in held_out]:
        text += (
            f" The held-out {some(leaked)} {'have copies' if leaked[1:] else 'has a copy'} in training, so "
            "the held-out loss is too good."
        )
        yield Finding("", "copy across the split", [episode for group in split for episode in group])
    yield Finding(f"{text} Keep one of each with {exclusion(copies)}.", DUPLICATE, copies)
    yield Finding("", "has a copy", [group[0] for group in groups])


def _groups(profiles: list[Profile], held_out: Collection[str]) -> list[list[str]]:
    """Return the groups of duplicates, each with the one to keep first: the longest, then a held-out one."""
    # Union-find over the pairs of copies.
    parents = list(range(len(profiles)))

    def root(number: int) -> int:
        while parents[number] != number:
            parents[number] = number = parents[parents[number]]
        return number

    for one, other in (*_copies(profiles), *_rounded_copies(profiles)):
        parents[root(other)] = root(one)
    groups = defaultdict(list)
    for number, each in enumerate(profiles):
        groups[root(number)].append(each)
    with_copies = (group for group in groups.values() if len(group) > 1)
    return [
        [e.id for e in sorted(group, key=lambda e: (-e.length, e.id not in held_out))]
        for group in with_copies
    ]


def _copies(profiles: list[Profile]) -> Iterator[tuple[int, int]]:
    """Yield pairs of episodes whose rows are identical or, by their MinHash sketches, mostly shared."""
    firsts: dict[object, int] = {}
    episodes_with_row: dict[int, list[int]] = defaultdict(list)
    for number, each in enumerate(profiles):
        # Episodes in which nothing moves all have the same rows, so their images must match too.
        images = None if len(each.sketch) > 1 else each.images or number
        if (first := firsts.setdefault((each.length, each.content, images), number)) != number:
            yield first, number
            continue
        rows = each.sketch.tolist() if _has_enough_distinct_rows(each) else []
        overlaps = Counter(
            other for row in rows if len(episodes_with_row[row]) < _COMMON for other in episodes_with_row[row]
        )
        for other, shared in overlaps.items():
            if shared >= _MIN_SHARED_ROWS and shared >= _MIN_OVERLAP * _comparable_rows(
                each, profiles[other]
            ):
                yield other, number
        for row in rows:
            episodes_with_row[row].append(number)


def _has_enough_distinct_rows(profile: Profile) -> bool:
    """Return whether shared rows are evidence of a copy.

    Episodes of key presses share their few rows by chance.
    """
    distinct: float = len(profile.sketch)
    if distinct == SKETCH:  # estimate: the more rows, the smaller their smallest hashes
        distinct = SKETCH * 2.0**64 / (float(profile.sketch[-1]) + 1)
    return distinct >= min(profile.length / 3, _DISTINCT)


def _rounded_copies(profiles: list[Profile]) -> Iterator[tuple[int, int]]:
    """Yield pairs of copies that were saved as text or with fewer bits, and so have other hashes."""
    vectors = [what for what in ("state", "action") if getattr(profiles[0], what) is not None]
    if not vectors:
        return
    low, high, first, middle = (
        np.concatenate([stacked(profiles, what, field) for what in vectors], axis=-1)
        for field in ("low", "high", "first", "middle")
    )
    lengths, ranges = np.array([each.length for each in profiles]), high - low
    # Rounding hardly changes a sum, so copies are neighbours in this order.
    order = np.lexsort((middle.sum(axis=(1, 2), dtype=np.float64), lengths))
    order = order[ranges[order].max(axis=1) > 100 * _ROUNDING]
    for gap in range(1, _NEIGHBOURS + 1):
        one, other = order[:-gap], order[gap:]
        is_copy, slack = lengths[one] == lengths[other], _ROUNDING + _ROUNDING_FRACTION * ranges[one]
        for rows in (low, high, first, *middle.swapaxes(0, 1)):
            is_copy &= (np.abs(rows[one] - rows[other]) <= slack).all(axis=1)
        yield from zip(one[is_copy].tolist(), other[is_copy].tolist(), strict=True)


def _comparable_rows(one: Profile, other: Profile) -> int:
    """Count the shorter episode's rows within the range of hashes that both sketches cover."""
    limit = min((each.sketch[-1] for each in (one, other) if len(each.sketch) == SKETCH), default=2**64 - 1)
    return min(int((each.sketch <= limit).sum()) for each in (one, other))
