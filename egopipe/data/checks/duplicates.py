"""Episodes that are there twice: whole, in part or rounded."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from egopipe.base.text import some
from egopipe.data.checks.finding import Finding, exclusion
from egopipe.data.checks.profile import SKETCH, Profile, stacked

DUPLICATE = "duplicate"
_SHARED = 0.85  # of the shorter one's rows; scripted episodes may begin alike
_ROWS_COMPARED = 6
_DISTINCT = 100  # rows, which are enough however long an episode rests
_COMMON = 50  # episodes; a row that more of them have is a pose of rest
_ROUNDING, _ROUNDING_SHARE = 1e-4, 1e-3  # of four decimals, and of a dimension's range in the episode
_NEIGHBOURS = 3


def duplicates(profiles: list[Profile], held_out: Collection[str]) -> Iterator[Finding]:
    groups = _groups(profiles, held_out)
    if not groups:
        return
    copies = [episode for group in groups for episode in group[1:]]
    equations = (" = ".join(group[:4]) + " = ..." * (len(group) > 4) for group in groups)
    text = (
        f"{len(copies):,} episode{'s are duplicates' if copies[1:] else ' is a duplicate'}, with the same "
        f"rows as another: {some(equations, 12)}."
    )
    split = [group for group in groups if len({episode in held_out for episode in group}) > 1]
    if leaked := [episode for group in split for episode in group if episode in held_out]:
        text += (
            f" The held-out {some(leaked)} {'have twins' if leaked[1:] else 'has a twin'} in training, so "
            "the held-out loss is too good."
        )
        yield Finding("", "twin across the split", [episode for group in split for episode in group])
    yield Finding(f"{text} Keep one of each with {exclusion(copies)}.", DUPLICATE, copies)
    yield Finding("", "has a copy", [group[0] for group in groups])


def _groups(profiles: list[Profile], held_out: Collection[str]) -> list[list[str]]:
    """Returns the sets of twins, the one to keep first: the longest, or else one that is held out."""
    parents = list(range(len(profiles)))

    def root(number: int) -> int:
        while parents[number] != number:
            parents[number] = number = parents[parents[number]]
        return number

    for one, other in (*_twins(profiles), *_rounded_twins(profiles)):
        parents[root(other)] = root(one)
    groups = defaultdict(list)
    for number, each in enumerate(profiles):
        groups[root(number)].append(each)
    twins = (group for group in groups.values() if len(group) > 1)
    return [[e.id for e in sorted(group, key=lambda e: (-e.length, e.id not in held_out))] for group in twins]


def _twins(profiles: list[Profile]) -> Iterator[tuple[int, int]]:
    firsts: dict[object, int] = {}
    holders: dict[int, list[int]] = defaultdict(list)
    for number, each in enumerate(profiles):
        # Rows in which nothing moves tell no two episodes apart, so then the pictures must agree too.
        pictures = None if len(each.sketch) > 1 else each.pictures or number
        if (first := firsts.setdefault((each.length, each.content, pictures), number)) != number:
            yield first, number
            continue
        rows = each.sketch.tolist() if _has_rows_of_its_own(each) else []
        met = Counter(other for row in rows if len(holders[row]) < _COMMON for other in holders[row])
        for other, shared in met.items():
            if shared >= _ROWS_COMPARED and shared >= _SHARED * _comparable_rows(each, profiles[other]):
                yield other, number
        for row in rows:
            holders[row].append(number)


def _has_rows_of_its_own(profile: Profile) -> bool:
    """Episodes that only press keys share their few rows by chance."""
    distinct: float = len(profile.sketch)
    if distinct == SKETCH:  # the more rows there are, the smaller are their smallest hashes
        distinct = SKETCH * 2.0**64 / (float(profile.sketch[-1]) + 1)
    return distinct >= min(profile.length / 3, _DISTINCT)


def _rounded_twins(profiles: list[Profile]) -> Iterator[tuple[int, int]]:
    """Finds copies that went through text or fewer bits, and so have other hashes."""
    vectors = [what for what in ("state", "action") if getattr(profiles[0], what) is not None]
    if not vectors:
        return
    low, high, first, middle = (
        np.concatenate([stacked(profiles, what, field) for what in vectors], axis=-1)
        for field in ("low", "high", "first", "middle")
    )
    lengths, ranges = np.array([each.length for each in profiles]), high - low
    # Rounding hardly changes a sum, so twins are neighbours in this order.
    order = np.lexsort((middle.sum(axis=(1, 2), dtype=np.float64), lengths))
    order = order[ranges[order].max(axis=1) > 100 * _ROUNDING]
    for gap in range(1, _NEIGHBOURS + 1):
        one, other = order[:-gap], order[gap:]
        is_twin, slack = lengths[one] == lengths[other], _ROUNDING + _ROUNDING_SHARE * ranges[one]
        for rows in (low, high, first, *middle.swapaxes(0, 1)):
            is_twin &= (np.abs(rows[one] - rows[other]) <= slack).all(axis=1)
        yield from zip(one[is_twin].tolist(), other[is_twin].tolist(), strict=True)


def _comparable_rows(one: Profile, other: Profile) -> int:
    """Counts the shorter episode's rows among the hashes that both sketches cover."""
    limit = min((each.sketch[-1] for each in (one, other) if len(each.sketch) == SKETCH), default=2**64 - 1)
    return min(int((each.sketch <= limit).sum()) for each in (one, other))
