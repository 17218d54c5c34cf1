"""Puts the messages of all topics on one clock. Times are whole nanoseconds."""

from collections.abc import Collection, Mapping

import numpy as np

from egopipe.config.findings import stopping

SECOND = 10**9
_OTHER_CLOCK = SECOND  # no driver takes this long to deliver a message
_USUAL_DELAY = SECOND // 5
_EARLY = SECOND // 50  # only a clock that is ahead stamps a message after its receipt
_OTHER_SPEED, _LEAST_DRIFT = 0.05, SECOND // 10
_FEWEST_MESSAGES = 8
_LONGEST_HOLD = SECOND // 2  # a network holds a message back for less; a longer wait is a pause

Times = Mapping[str, np.ndarray]


def clocks(stamps: Times, receipts: Times, commands: Collection[str]) -> tuple[Times, list[str]]:
    """Returns each topic's message times, and warnings.

    It uses header stamps where their clocks agree, and otherwise the times of receipt.
    """
    delays = {
        topic: float(np.median(receipts[topic] - own)) for topic, own in stamps.items() if _are_set(own)
    }
    offset = {topic: delay for topic, delay in delays.items() if not -_EARLY < delay < _OTHER_CLOCK}
    if len(delays) == len(stamps):
        spread = np.ptp([*delays.values()])
        if spread < _USUAL_DELAY or (len(offset) == len(stamps) and spread < _OTHER_CLOCK):
            return stamps, []  # they may all be a simulator's
    if simulated := _on_a_simulators_clock({t: stamps[t] for t in delays}, receipts, commands):
        return simulated, []
    warnings = [
        f"The stamps on {topic} are {abs(delay) / SECOND:,.2f} s from the recorder's clock, so the times at "
        "which its messages were received are used."
        for topic, delay in offset.items()
    ]
    warnings += [
        stopping(
            "out_of_sync",
            f"The messages on {topic} were received {delay / SECOND:.1f} s after their stamps. If their "
            "clock is behind, and they were not merely late, the rows show them too early by that much. "
            "Synchronize the clocks and record again, or list the episode in `episodes.exclude`.",
        )
        for topic, delay in delays.items()
        if topic not in offset and delay > _USUAL_DELAY
    ]
    return {t: stamps[t] if t in delays and t not in offset else receipts[t] for t in stamps}, warnings


def _are_set(stamps: np.ndarray) -> bool:
    """Returns whether the header stamps hold real times.

    Some drivers leave them at zero or constant, though a simulator's clock does start at zero.
    """
    is_plausible = stamps.all() or 0 < stamps.max() < 10**6 * SECOND
    return bool(is_plausible) and 2 * len(np.unique(stamps)) > len(stamps)


def _on_a_simulators_clock(stamps: Times, receipts: Times, commands: Collection[str]) -> Times | None:
    """Returns all times on the sensors' clock, if they share one that runs slower or faster than real time.

    A topic without those stamps gets the time that the clock showed when its message was received.
    """
    sensors = [topic for topic in stamps if topic not in commands]
    reference = max(sensors, key=lambda topic: len(stamps[topic]), default=None)
    if reference is None or len(stamps[reference]) < _FEWEST_MESSAGES:
        return None
    shown, received = np.maximum.accumulate(stamps[reference]), receipts[reference]
    quarter = len(shown) // 4
    passed, real = (float(np.median(each[-quarter:] - each[:quarter])) for each in (shown, received))
    if real <= 0 or abs(passed - real) < max(_OTHER_SPEED * real, _LEAST_DRIFT):
        return None

    def translated(moments: np.ndarray) -> np.ndarray:
        beyond = (moments - moments.clip(received[0], received[-1])) * (passed / real)
        within = np.interp(moments - received[0], received - received[0], shown - shown[0])
        return shown[0] + np.rint(within + beyond).astype(np.int64)

    times = {topic: translated(own) for topic, own in receipts.items()}
    sharing = {t: own for t, own in stamps.items() if abs(np.median(times[t] - own)) < _OTHER_CLOCK}
    return times | sharing if sharing.keys() >= set(sensors) else None


def without_clumps(times: np.ndarray) -> np.ndarray:
    """Returns the times at which a steady stream was sent, if it arrived in clumps, and otherwise `times`.

    A message was sent no later than any that follows it, less one period for each step between them.
    """
    gaps = np.diff(times)
    if len(gaps) < 2 * _FEWEST_MESSAGES or 2 * np.count_nonzero(gaps) < len(gaps):
        return times
    steady = gaps[gaps < _LONGEST_HOLD]
    period = int(steady.mean()) if len(steady) else 0
    if 4 * np.median(gaps) >= period:
        return times
    # A clump's last message has waited least, so those give the exact period.
    ends = np.flatnonzero(gaps > period)
    if (apart := len(ends) // 4) < 1:
        return times
    period = int(np.median((times[ends[apart:]] - times[ends[:-apart]]) / (ends[apart:] - ends[:-apart])))
    ticks = period * np.arange(len(times))
    sent = np.minimum.accumulate((times - ticks)[::-1])[::-1] + ticks
    # Nothing follows the last clump to show how long it has waited.
    sent[ends[-1] :] = sent[ends[-1]] + ticks[: len(times) - ends[-1]]
    sent = np.minimum(sent, times)
    return sent if (times - sent).max() < _LONGEST_HOLD else times
