"""Print statistics as tables. Every cell is `Text`, so that no joint's name is read as markup."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from rich import box
from rich.table import Table
from rich.text import Text

from egopipe.actions.norm_stats import NormStats, Summary
from egopipe.actions.normalize import find_degenerate
from egopipe.base import console
from egopipe.base.text import counted
from egopipe.report.tables import Terminal

_STATISTICS = ("mean", "std", "min", "q01", "q99", "max")
_WIDTH_IN_A_LOG = 200
_SHORT_NAME = 14  # in a narrow terminal, names up to this length stay whole and the flag wraps


def print_statistics(stats: NormStats, file: Path, other: NormStats | None, other_file: Path | None) -> None:
    """Print the statistics, their flags and coverage, and how `other` differs from them."""
    screen = Terminal(width=None if sys.stdout.isatty() else _WIDTH_IN_A_LOG)
    for key, summary in stats.summaries.items():
        screen.print(_statistics_table(key, summary))
    if other:
        for difference in other.differences_from((stats.computed_from or {})["actions"]):
            console.warn(f"{other_file} was made for other settings: {difference}.")
        for key, summary in stats.summaries.items():
            if theirs := _comparable(summary, other.summaries.get(key), f"The {key} entry of {other_file}"):
                screen.print(
                    _differences_table(f"{key}: {other_file} minus these statistics", summary, theirs)
                )
    flags = [line for key, summary in stats.summaries.items() for line in _flag_lines(key, summary)]
    print("\n".join([*map(console.printable, flags), *_coverage(stats, file)]))


def _statistics_table(key: str, summary: Summary) -> Table:
    title = key
    columns = [summary.statistics[name] for name in _STATISTICS]
    if summary.mean.ndim == 2:
        title += f", over {len(summary.mean)} steps (q01 and q99 are the outermost of any step)"
        mean, std, least, q01, q99, greatest = columns
        pooled_std = np.sqrt((std**2).mean(axis=0) + mean.var(axis=0))
        columns = [mean.mean(axis=0), pooled_std, least.min(0), q01.min(0), q99.max(0), greatest.max(0)]
    cells = [[_short(value) for value in column] for column in columns]
    return _table(title, [*_STATISTICS, "flag"], _names(summary), [*cells, _flags(summary)])


def _short(value: float) -> str:
    """Format a number briefly, so that six of them, a name and a flag fit into 80 columns."""
    if 0.001 <= abs(value) < 10_000:
        return f"{value:.4f}" if abs(value) < 10 else f"{value:.4g}"
    return f"{value:.1e}" if value else "0"


def _comparable(ours: Summary, theirs: Summary | None, what: str) -> Summary | None:
    """Return `theirs` without padding, or warn and return None if it is absent or has another shape."""
    if theirs is None:
        console.warn(f"{what} is absent, so it is not compared.")
        return None
    theirs = theirs.without_padding(ours.width)
    steps = {len(summary.mean) for summary in (ours, theirs) if summary.mean.ndim == 2}
    if theirs.width != ours.width or len(steps) > 1:
        console.warn(
            f"{what} has the shape {theirs.mean.shape}, not {ours.mean.shape}, so it is not compared."
        )
        return None
    return theirs


def _differences_table(title: str, ours: Summary, theirs: Summary) -> Table:
    shared = [name for name in _STATISTICS if name in theirs.statistics]
    differences = np.array(
        [_largest_over_steps(theirs.statistics[name] - ours.statistics[name]) for name in shared]
    )
    ranges = np.atleast_2d(ours.statistics["max"]).max(axis=0) - np.atleast_2d(ours.statistics["min"]).min(
        axis=0
    )
    fractions = [
        f"{largest / full_range:.1%}" if full_range else "-"
        for largest, full_range in zip(np.abs(differences).max(axis=0), ranges, strict=True)
    ]
    cells = [[_short(value) for value in column] for column in differences]
    return _table(title, [*shared, "worst / range"], _names(ours), [*cells, fractions])


def _largest_over_steps(differences: np.ndarray) -> np.ndarray:
    """Return each dimension's difference of largest magnitude over the chunk's steps, with its sign."""
    by_step = np.atleast_2d(differences)
    return np.take_along_axis(by_step, np.abs(by_step).argmax(axis=0, keepdims=True), axis=0)[0]


def _table(
    title: str, headings: Sequence[str], names: Sequence[str], columns: Iterable[Sequence[str]]
) -> Table:
    table = Table(
        title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False
    )
    table.add_column("dimension", overflow="fold", no_wrap=max(map(len, names)) <= _SHORT_NAME)
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=heading in _STATISTICS, overflow="fold")
    for row in zip(names, *columns, strict=True):
        table.add_row(*(Text(console.printable(cell)) for cell in row))
    return table


def _names(summary: Summary) -> Sequence[str]:
    return summary.names or [str(dimension) for dimension in range(summary.width)]


def _flags(summary: Summary) -> list[str]:
    """Return a label for each dimension that barely moves, and an empty string for the others."""
    degenerate = find_degenerate(summary)
    constant, still, rare = np.atleast_2d(summary.std == 0, degenerate.still, degenerate.rare)
    choices = {
        "constant": constant.all(axis=0),
        "nearly constant": still.all(axis=0),
        "rarely moves": (still | rare).all(axis=0),
        "still at some steps": (still | rare).any(axis=0),
    }
    return np.select(list(choices.values()), list(choices), default="").tolist()


def _flag_lines(key: str, summary: Summary) -> Iterator[str]:
    names_by_flag: dict[str, list[str]] = {}
    for name, flag in zip(_names(summary), _flags(summary), strict=True):
        if flag:
            names_by_flag.setdefault(flag, []).append(name)
    for flag, names in names_by_flag.items():
        yield (
            f"{key}, {flag}: {', '.join(names)}. The file keeps the true statistics. "
            "egopipe guards these dimensions when it normalizes; openpi does not."
        )


def _coverage(stats: NormStats, file: Path) -> Iterator[str]:
    """Yield lines that say which frames the statistics cover, and how exact the quantiles are."""
    record = stats.computed_from or {}
    data = " of generated data" if record["generated"] else ""
    samples, frames, episodes = (record[key] for key in ("samples", "frames", "episodes"))
    yield f"{file} covers {samples:,} of {frames:,} frames in {counted(episodes, 'episode')}{data}."
    if held_out := record.get("episodes_held_out"):
        yield f"Held-out episodes, which are not counted: {held_out:,}."
    if lost := record["frames_with_lost_tracking"]:
        yield f"Frames left out because tracking is lost in them or in their window: {lost:,}."
    for key, summary in stats.summaries.items():
        if summary.quantile_error is not None:
            yield f"q01 and q99 of the {key} are estimates, within {summary.quantile_error.max():.3g}."
