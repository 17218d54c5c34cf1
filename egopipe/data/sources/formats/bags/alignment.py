"""Aligns topics of different rates into rows. A row gets each topic's latest message at or before its time.

Times are whole nanoseconds, so that equal stamps stay equal.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from egopipe.base.errors import InputError
from egopipe.config.findings import stopping
from egopipe.data.sources import limits
from egopipe.data.sources.formats.bags.clocks import SECOND, without_clumps
from egopipe.data.sources.io import timeline

_LONGEST_GAP, _LONGEST_GAP_IN_PERIODS = 2 * SECOND, 10
_LONG_WAIT = SECOND // 2
_CATCHING_UP = 5  # a late message is not counted as lost if the stream catches up within this many
_BURST, _MIN_BURSTS = 12, 4  # a multiple of the usual numbers of messages that arrive together
_COMMON_RATES = (5, 6, 7.5, 10, 12, 15, 20, 24, 25, 30, 40, 50, 60, 90, 100, 120, 125, 200, 250, 500, 1000)
_RATE_TOLERANCE = 0.04
_STALE_FRACTION = 0.2  # of an episode's time, in which a lost message may be replaced by the one before
_STRETCH, _STRETCH_IN_ROWS = 0.03, 3


class TopicStream:
    """The message times of one camera or set of joints. Messages that arrived out of order are dropped."""

    def __init__(self, name: str, times: np.ndarray, is_command: bool = False) -> None:
        self.name, self.is_command = name, is_command
        self.kept = np.flatnonzero(times >= np.maximum.accumulate(times))
        self.times = without_clumps(times[self.kept])
        self.overtaken = len(times) - len(self.kept)

    @cached_property
    def moments(self) -> np.ndarray:
        return np.unique(self.times)

    @cached_property
    def period(self) -> float:
        """The usual time between two messages, in nanoseconds."""
        seconds = (self.moments - self.moments[0]) / SECOND
        rate = timeline.frame_rate(seconds, None)
        if len(seconds) > _BURST * _MIN_BURSTS:  # in bursts, the usual gap is the one within a burst
            overall = timeline.frame_rate(seconds[::_BURST] / _BURST, None)
            rate = overall if rate > 2 * overall else rate
        return SECOND / rate

    @cached_property
    def missing(self) -> np.ndarray:
        """The number of messages that were lost in each gap."""
        lag = (self.moments - self.moments[0]) / self.period - np.arange(len(self.moments))
        ahead = np.lib.stride_tricks.sliding_window_view(np.pad(lag, (0, _CATCHING_UP), "edge"), _CATCHING_UP)
        return np.rint(ahead[1 : len(lag)].min(axis=1) - lag[:-1]).clip(0, 2**40).astype(np.int64)

    def latest(self, rows: np.ndarray) -> np.ndarray:
        """Returns the number of each row's message."""
        return self.kept[np.searchsorted(self.times, rows, side="right") - 1]

    def worst_age(self, rows: np.ndarray) -> float:
        """Returns the greatest age, in seconds, of a row's message."""
        return float((rows - self.times[np.searchsorted(self.times, rows, side="right") - 1]).max() / SECOND)

    def gaps_among(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the lengths of the gaps between these times, and the messages that each has lost."""
        inside = (self.moments[1:] > start) & (self.moments[:-1] < end) & (self.missing > 0)
        return np.diff(self.moments)[inside], self.missing[inside]


@dataclass(frozen=True)
class AlignedRows:
    times: np.ndarray
    fps: float
    warnings: tuple[str, ...]


def rows_of(streams: Sequence[TopicStream], fps: float | None, where: object) -> AlignedRows:
    """Returns a row for each message of the first stream, lost ones too, while all streams run.

    If that stream is too irregular, or `fps` is another rate, the rows lie on an even grid.
    """
    lead = streams[0]
    if len(lead.moments) < 2:
        raise InputError(f"{where} has a single message on {lead.name}. Leave the episode out.")
    observed = [lead, *(each for each in streams[1:] if not each.is_command)]
    latest = max(streams, key=lambda each: each.times[0])
    earliest = min(observed, key=_end)
    start, end = int(latest.times[0]), min(_end(earliest), int(lead.times[-1]))
    if start > end:
        raise InputError(
            f"In {where}, {latest.name} begins after {earliest.name} has ended. Leave the episode out, or "
            "one of the topics."
        )
    for each in observed:
        _refuse_a_pause(each, start, end, where)
    times = _filled(lead, start, end, where)
    measured = _nominal(SECOND / lead.period)
    if (fps and not timeline.same_rate(fps, measured)) or _would_stretch_time(times, lead.period):
        rate = fps or measured
        count = int((end - start) * rate / SECOND) + 1
        limits.check_rows(count, where)
        times = start + np.rint(np.arange(count) * (SECOND / rate)).astype(np.int64)
    if not len(times):
        raise InputError(f"In {where}, the topics share no message of {lead.name}. Leave the episode out.")
    warnings = [text for each in streams for text in _stream_warnings(each, times, fps or measured)]
    if (lost := start - lead.times[0]) > _LONG_WAIT:
        warnings.append(f"The first {lost / SECOND:.1f} s are dropped, since {latest.name} starts late.")
    if (lost := max(each.times[-1] for each in observed) - end) > _LONG_WAIT:
        warnings.append(f"The last {lost / SECOND:.1f} s are dropped, since {earliest.name} has ended.")
    return AlignedRows(times, fps or measured, tuple(dict.fromkeys(warnings)))


def _would_stretch_time(times: np.ndarray, period: float) -> bool:
    """Returns whether rows at these times, played at a steady rate, would not last as long as they did."""
    if len(times) < 2:
        return False
    periods = (times[-1] - times[0]) / period
    return bool(abs(len(times) - 1 - periods) > max(_STRETCH * periods, _STRETCH_IN_ROWS))


def _end(stream: TopicStream) -> int:
    """Returns the time at which the next message would count as lost."""
    return int(stream.times[-1]) + min(int(1.5 * stream.period), _LONGEST_GAP)


def _refuse_a_pause(stream: TopicStream, start: int, end: int, where: object) -> None:
    """Raises InputError if a stream is silent for too long to repeat its last message."""
    longest = stream.gaps_among(start, end)[0].max(initial=0)
    if longest > max(_LONGEST_GAP, _LONGEST_GAP_IN_PERIODS * stream.period):
        raise InputError(
            f"{stream.name} in {where} is silent for {longest / SECOND:,.1f} s, which is too long to repeat "
            "its last message. Cut the bag there, or leave the episode or the topic out."
        )


def _filled(lead: TopicStream, start: int, end: int, where: object) -> np.ndarray:
    """Returns the leading stream's times from `start` to `end`, with lost messages' times interpolated."""
    moments = lead.moments
    inside = (moments[1:] > start) & (moments[:-1] < end)
    counts = lead.missing * inside + 1
    limits.check_rows(int(counts.sum()), where)
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    times = np.repeat(moments[:-1], counts) + within * np.repeat(np.diff(moments) // counts, counts)
    times = np.append(times, moments[-1])
    return times[(times >= start) & (times <= end)]


def _nominal(rate: float) -> float:
    """Rounds a rate, so that the bags of one robot agree on it."""
    nearest = min(_COMMON_RATES, key=lambda common: abs(rate / common - 1))
    return float(nearest if abs(rate / nearest - 1) < _RATE_TOLERANCE else f"{rate:.2g}")


def _stream_warnings(stream: TopicStream, rows: np.ndarray, fps: float) -> Iterator[str]:
    """Yields warnings about a stream's reordered, lost or long-held messages."""
    if stream.overtaken:
        yield f"{stream.name}: {stream.overtaken:,} messages are ignored, since a newer one came before them."
    gaps, missing = stream.gaps_among(rows[0], rows[-1])
    if stream.is_command and (held := stream.worst_age(rows)) * SECOND > _LONG_WAIT:
        yield f"{stream.name}: a command is repeated for up to {held:.1f} s, for lack of a newer one."
    elif gaps.max(initial=0) * fps > SECOND / 2:  # a shorter gap changes little in any row
        text = (
            f"{stream.name} lacks {missing.sum():,} of its messages, and the longest gap is "
            f"{gaps.max() / 1e6:,.0f} ms. The rows in a gap repeat the previous message."
        )
        stale = gaps[gaps * fps > SECOND].sum() - stream.period * (gaps * fps > SECOND).sum()
        is_grave = gaps.max() > _LONG_WAIT + stream.period or stale > max(
            _STALE_FRACTION * np.ptp(rows), _LONG_WAIT
        )
        remedy = "List the episode in `episodes.exclude`."
        yield stopping("uneven_rows", f"{text} {remedy}") if is_grave and not stream.is_command else text
