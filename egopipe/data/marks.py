"""Marks on frames and episodes: who acted, the reward and the outcome.

A policy acted in an *attempt*, and a person or an expert in a *demonstration*. A frame's reward and success
are the result of its action.
"""

from collections.abc import Mapping

import numpy as np

# The stored type of each mark. `intervention` is set where a person has taken over from the policy, and
# `awaiting_policy` where the client held the robot for lack of a chunk, so that nobody chose the action.
MARK_TYPES = {"intervention": "bool", "reward": "<f4", "success": "bool", "awaiting_policy": "bool"}
Marks = Mapping[str, np.ndarray]  # some of MARK_TYPES, each of shape (frames,)


def at_rows(marks: Marks, rows: np.ndarray) -> Marks:
    """Returns the marks of these ascending rows, each of which stands for the dropped rows after it."""
    kept = {}
    for name, values in marks.items():
        if name == "reward":
            kept[name] = np.add.reduceat(values, rows)
        elif name == "success":
            kept[name] = np.logical_or.reduceat(values, rows)
        else:
            # A row keeps its own action, and so its own mark, unless a short takeover would vanish.
            shows_in_next = np.append(values[rows[1:]], False)
            kept[name] = values[rows] | (np.logical_or.reduceat(values, rows) & ~shows_in_next)
    return kept


def takeovers(flags: np.ndarray) -> list[range]:
    """Returns the runs of frames in which a flag is set. Those of `intervention` are the takeovers."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def failed_among(outcomes: Mapping[str, str | None]) -> list[str]:
    """Returns the failed episodes.

    An unset success flag counts only if another episode of the recording sets it.
    """
    flagging = {episode.rpartition("/")[0] for episode, outcome in outcomes.items() if outcome == "succeeded"}
    return [
        episode
        for episode, outcome in outcomes.items()
        if outcome == "failed" or (outcome == "unfinished" and episode.rpartition("/")[0] in flagging)
    ]
