"""Compute the signatures by which `twins.py` recognizes episodes."""

from collections.abc import Iterable

import numpy as np

from egopipe.base.hashes import fingerprint
from egopipe.config.datasets import DatasetConfig
from egopipe.data.store import Store
from egopipe.data.store.manifest import column_file
from egopipe.data.traces import trace_of
from egopipe.data.twins import SKETCH, Signature, address_of, edits_of
from egopipe.layout import SIM_SOURCE, listed_sources

_DISTINCT = 100  # this many distinct rows are enough, however long an episode rests
_PROBES = 8
_ROUNDING, _ROUNDING_FRACTION = 1e-4, 1e-3  # four decimals, and a fraction of a dimension's range
_CELLS, _CELLS_OF_A_SHAPE = 96, 256  # of a grid: in a dimension's range, and in its largest magnitude
_FEWEST_CELLS, _CELL_FOR_3_DECIMALS = 32, 2**-6
_LAG = 3  # rows
_SIZES = 16


def store_signatures(store: Store, settings: DatasetConfig) -> dict[str, Signature]:
    """Return the signature of each stored episode, by its id."""
    source, edits = settings.source, edits_of(settings.model_dump(mode="json"))
    suites = [each for each in listed_sources(source) if each.startswith(SIM_SOURCE)]
    prefixes = tuple(f"{each.removeprefix(SIM_SOURCE).partition('?')[0].split(':')[-1]}/" for each in suites)
    signatures = {}
    for episode in store.episodes:
        files = episode.record.files
        columns = [files[name].sha256 for name in map(column_file, ("action", "state")) if name in files]
        images = [files[camera.shard].sha256 for camera in episode.record.cameras.values()]
        is_simulated = source in suites or episode.id.startswith(prefixes)
        signature = signature_of(episode.state, episode.action, fingerprint(columns), images or [episode.id])
        signatures[episode.id] = signature._replace(
            address=address_of(episode.id, source),
            edits=edits,
            scene="/".join(episode.id.split("/")[-2:]) if is_simulated else "",
        )
    return signatures


def signature_of(
    state: np.ndarray | None, action: np.ndarray | None, content: str, images: Iterable[str]
) -> Signature:
    """Return an episode's signature, given a hash of its table and one of each camera's images."""
    columns = [each for each in (action, state) if each is not None]
    sums = [_row_sums(each) for each in columns]
    if not columns or all((each == each[0]).all() for each in sums):
        # Episodes in which nothing moves all have the same rows, so their images must match too.
        return Signature(fingerprint([content, sorted(images)]))
    actions = _sketch(sums[0]) if action is not None else []
    rows = _sketch(np.sum(sums, axis=0))
    unsigned = _sketch(np.sum([_row_sums(np.abs(each)) for each in columns], axis=0))
    signature = Signature(content, actions=actions, rows=rows, length=len(columns[0]), unsigned=unsigned)
    # Key presses agree in a few rows by chance, so the state is probed in their place.
    values = (columns[0] if actions else columns[-1]).astype(np.float64)
    ranges, sizes = np.ptp(values, axis=0), np.abs(values).max(axis=0)
    if not ((actions or rows) and ranges.any()):
        return signature
    probes, slack = _probes(values, ranges[ranges > 0])
    return signature._replace(
        probes=probes,
        slack=slack,
        gridded=_on_two_grids(values, ranges[ranges > 0]),
        shape=_on_a_grid(values / np.where(sizes, sizes, 1), 1 / _CELLS_OF_A_SHAPE),
        sizes=[float(f"{size:.4g}") for size in sizes[:_SIZES]],
        trace=trace_of(values),
    )


def _mixed(bits: np.ndarray) -> np.ndarray:
    bits = bits * np.uint64(0x9E3779B97F4A7C15)
    return (bits ^ bits >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)


def _row_sums(values: np.ndarray) -> np.ndarray:
    """Return the sum of each row's hashed values, which does not depend on the order of the joints."""
    bits = np.add(values, 0, dtype=np.float32).view(np.uint32)  # adding 0 turns -0 into 0
    return _mixed(bits.astype(np.uint64)).sum(axis=1)


def _sketch(sums: np.ndarray) -> list[int]:
    """Return the smallest hashes of the rows, or none if so few differ that episodes share them by chance."""
    distinct = np.unique(_mixed(sums) >> np.uint64(32))
    return distinct[:SKETCH].tolist() if len(distinct) >= min(len(sums) / 3, _DISTINCT) else []


def _on_two_grids(values: np.ndarray, ranges: np.ndarray) -> list[list[int]]:
    """Sketch the motion on grids of two successive powers of two, the even one first.

    A cut changes the ranges, and the copy then still shares one of the grids.
    """
    # By the median, a gripper in a unit of its own does not hide the arm. But most joints may be parked.
    median, large = np.quantile(ranges, [0.5, 0.75], method="lower")
    power = int(np.floor(np.log2(max(median / _CELLS, min(large / _FEWEST_CELLS, _CELL_FOR_3_DECIMALS)))))
    return [_on_a_grid(values, 2.0**each) for each in sorted((power, power + 1), key=lambda each: each % 2)]


def _on_a_grid(values: np.ndarray, cell: float) -> list[int]:
    """Return the smallest hashes of the grid's cells that a motion passes through.

    A cell is given by three projections of a row and one of a later row. With a coordinate for every joint,
    rounding would move most rows across some edge.
    """
    places = np.arange(1, values.shape[1] + 1)
    weights = np.stack([places, np.cos(places), np.cos(2.5 * places)], axis=1)
    projected = np.sort(values, axis=1) @ (weights / np.linalg.norm(weights, axis=0))
    cells = np.floor(projected / cell + 0.37)  # round numbers are common, and must not lie on an edge
    hashes = np.zeros(max(0, len(cells) - _LAG), np.uint64)
    for coordinate in (*cells[:-_LAG].T, cells[_LAG:, 0]):
        hashes = _mixed(hashes + np.fmod(coordinate, 2**62).astype(np.int64).view(np.uint64))
    distinct = np.unique(hashes >> np.uint64(32))
    return distinct[:SKETCH].tolist() if len(distinct) >= min(SKETCH / 2, len(hashes)) else []


def _probes(values: np.ndarray, ranges: np.ndarray) -> tuple[list[float], float]:
    """Return a weighted mean of a few rows' sorted values, and how far rounding may move one."""
    slack = _ROUNDING + _ROUNDING_FRACTION * float(np.median(ranges))
    rows = np.sort(values[np.linspace(0, len(values) - 1, _PROBES).astype(int)], axis=1)
    probes = np.average(rows, axis=1, weights=np.arange(1, values.shape[1] + 1))
    if np.ptp(probes) < 20 * slack:
        return [], 0.0
    return probes.round(6).tolist(), round(slack, 6)
