"""Recognize one demonstration under other names and edits. Only comparing imports NumPy.

Twins are episodes that a model need only see once: copies, whether cut, rounded, smoothed, mirrored or in
other units, and replays of the same actions. The split keeps them on one side. A score leaves out the twins
of all training episodes, and a score by episode counts one of each group.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from egopipe.base.hashes import fingerprint
from egopipe.layout import listed_sources, local_source

SKETCH = 24  # the size of a MinHash sketch
_MIN_OVERLAP = 0.85  # a fraction of the shorter episode's rows; scripted episodes may begin alike
_MIN_SHARED_ROWS = 6
_COMMON = 50  # a row that is in this many episodes is a resting pose
_NEIGHBOURS = 3
# Between units of length, of a fraction, and of an angle: radians, degrees and a servo's ticks.
UNIT_FACTORS = (10, 100, 1000, 25.4, 180 / math.pi, 4096 / 360, 4096 / math.tau)
_SAME_FACTOR = 0.005
_CHANGE_THE_ROWS = ("state", "action", "trim_idle", "resample", "action_steps", "rescale", "recordings")


class Signature(NamedTuple):
    """What identifies an episode. Model files store it as a JSON list, so fields are only ever appended."""

    content: str  # a hash of its states and actions
    address: str = ""  # a hash of where it was read from
    edits: str = ""  # a hash of the settings that changed its rows
    scene: str = ""  # a generated demonstration's task and number, which place the objects
    actions: Sequence[int] = ()  # the smallest hashes of its actions' rows, whatever the joints' order
    rows: Sequence[int] = ()  # the same for its states and actions together
    length: int = 0
    probes: Sequence[float] = ()  # a number for each of a few evenly spaced rows
    slack: float = 0  # how far rounding may move a probe
    gridded: Sequence[Sequence[int]] = ((), ())  # sketches of its motion on two grids, which rounding keeps
    shape: Sequence[int] = ()  # the same, with each dimension divided by its size
    sizes: Sequence[float] = ()  # the largest magnitudes of the first dimensions
    trace: str = ""  # its blurred motion, as `traces.py` writes it
    unsigned: Sequence[int] = ()  # as `rows`, without signs: a mirror image exchanges and negates joints


def address_of(episode: str, source: str | Sequence[str]) -> str:
    """Hash an episode's place, which stays the same when other recordings are merged with its own."""
    for entry in listed_sources(source):
        path = local_source(entry)
        if path is None:
            if isinstance(source, str):
                return fingerprint(f"{entry}/{episode}")
            continue
        parts = path.resolve().parts
        if wild := [number for number, part in enumerate(parts) if "*" in part or "?" in part]:
            return fingerprint(str(Path(*parts[: wild[0]], episode)))
        place = Path(*parts).with_suffix("") if path.suffix else Path(*parts)
        if isinstance(source, str):
            return fingerprint(str(place / episode))
        if episode.partition("/")[0] in (place.name, path.name):
            return fingerprint(str(place / episode.partition("/")[2]))
    return ""


def edits_of(settings: Mapping[str, Any]) -> str:
    """Hash those of a dataset's settings that give the same demonstration other rows."""
    return fingerprint({key: settings[key] for key in _CHANGE_THE_ROWS if settings.get(key)})


def twin_groups(signatures: Sequence[Signature]) -> list[int]:
    """Return, for each signature, the index of the first one in its group of twins."""
    parents = list(range(len(signatures)))

    def root(number: int) -> int:
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    for one, other in _twins(signatures):
        first, last = sorted((root(one), root(other)))
        parents[last] = first
    return [root(number) for number in range(len(signatures))]


def listed_twins(episodes: Mapping[str, Signature]) -> list[list[str]]:
    """Return the ids in each group of two or more twins, the longest first."""
    groups = defaultdict(list)
    for episode, group in zip(episodes, twin_groups([*episodes.values()]), strict=True):
        groups[group].append(episode)
    return [sorted(ids, key=lambda each: -episodes[each].length) for ids in groups.values() if ids[1:]]


def with_twins_in(episodes: Mapping[str, Signature], others: Sequence[Signature]) -> set[str]:
    """Return the ids of the episodes that are among `others`, or are twins of one."""
    groups = twin_groups([*others, *episodes.values()])[len(others) :]
    return {episode for episode, group in zip(episodes, groups, strict=True) if group < len(others)}


def _twins(signatures: Sequence[Signature]) -> Iterator[tuple[int, int]]:
    """Yield enough pairs of twins to connect each group.

    An expert may answer two placements with the same motion, so episodes of different scenes are no twins.
    """
    by_scene = defaultdict(list)
    for number, each in enumerate(signatures):
        by_scene[each.scene].append(number)
    for one, other in _alike(signatures) if "" in by_scene else ():
        if not (signatures[one].scene and signatures[other].scene):
            yield one, other
    for scene, numbers in by_scene.items():
        for one, other in _alike([signatures[number] for number in numbers]) if scene and numbers[1:] else ():
            yield numbers[one], numbers[other]


def _alike(signatures: Sequence[Signature]) -> Iterator[tuple[int, int]]:
    from egopipe.data.traces import edited_copies

    yield from edited_copies(signatures)
    yield from _equal(each.content for each in signatures)
    yield from _edited(signatures)
    yield from _overlapping([each.actions for each in signatures])
    yield from _overlapping([each.rows for each in signatures])
    yield from _overlapping([each.unsigned for each in signatures])
    yield from _rounded(signatures)
    for grid in range(2):
        yield from _overlapping([each.gridded[grid] for each in signatures])
    for one, other in _overlapping([each.shape for each in signatures]):
        if _differ_in_units(signatures[one].sizes, signatures[other].sizes):
            yield one, other


def _differ_in_units(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """Return whether a change of units explains the sizes. A script may play one shape at any size."""

    def is_factor(pair: tuple[float, float], factor: float) -> bool:
        return math.isclose(max(pair), factor * min(pair), rel_tol=_SAME_FACTOR)

    changed = [pair for pair in zip(ours, theirs, strict=False) if not is_factor(pair, 1)]
    return bool(changed) and all(any(is_factor(pair, each) for each in UNIT_FACTORS) for pair in changed)


def _equal(keys: Iterable[Hashable]) -> Iterator[tuple[int, int]]:
    firsts: dict[Hashable, int] = {}
    for number, key in enumerate(keys):
        if (first := firsts.setdefault(key, number)) != number:
            yield first, number


def _edited(signatures: Sequence[Signature]) -> Iterator[tuple[int, int]]:
    """Yield pairs that were read from one place with other edits, such as `rescale`.

    With the same edits, other rows mean that the recording was replaced.
    """
    by_address: dict[str, list[int]] = defaultdict(list)
    for number, each in enumerate(signatures):
        if each.address:
            earlier = by_address[each.address]
            yield from ((other, number) for other in earlier if signatures[other].edits != each.edits)
            earlier.append(number)


def _overlapping(sketches: Sequence[Sequence[int]]) -> Iterator[tuple[int, int]]:
    """Yield pairs of episodes that, by their MinHash sketches, share most rows of the shorter one."""
    firsts: dict[tuple[int, ...], int] = {}
    episodes_with_row: dict[int, list[int]] = defaultdict(list)
    for number, sketch in enumerate(sketches):
        if len(sketch) < _MIN_SHARED_ROWS:
            continue
        if (first := firsts.setdefault(tuple(sketch), number)) != number:
            yield first, number
            continue
        sharing = [episodes_with_row[row] for row in sketch]
        overlaps = Counter(chain.from_iterable(each for each in sharing if len(each) < _COMMON))
        for other, shared in overlaps.items():
            if shared >= _MIN_SHARED_ROWS and shared >= _MIN_OVERLAP * _comparable(sketch, sketches[other]):
                yield other, number
        for each in sharing:
            each.append(number)


def _comparable(*sketches: Sequence[int]) -> int:
    """Count the shorter episode's rows within the range of hashes that both sketches cover."""
    limit = min((each[-1] for each in sketches if len(each) == SKETCH), default=2**32)
    return min(sum(row <= limit for row in each) for each in sketches)


def _rounded(signatures: Sequence[Signature]) -> Iterator[tuple[int, int]]:
    """Yield pairs of copies that were saved as text or with fewer bits, and so have other hashes."""
    # Rounding hardly changes a sum, so copies are neighbours in this order.
    keys = sorted((each.length, sum(each.probes), n) for n, each in enumerate(signatures) if each.probes)
    for place, (length, _, number) in enumerate(keys):
        one = signatures[number]
        for other_length, _, other in keys[place + 1 : place + 1 + _NEIGHBOURS]:
            pairs = zip(one.probes, signatures[other].probes, strict=True)
            if other_length == length and all(abs(ours - theirs) <= one.slack for ours, theirs in pairs):
                yield number, other
