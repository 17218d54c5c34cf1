"""Compare a state or actions with the recorded ranges, and guess at mixed-up units."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np

_FAR = 0.4  # the margin beyond either end, as a fraction of a joint's span
_LEAST_MARGIN = 0.2  # a fraction of a typical joint's span, so that a parked joint may lie a little elsewhere
_FAR_TOGETHER = 0.4  # a fraction of the margin, which applies if most joints are outside at once
_OVERSHOOT = 2  # actions get this many margins, since a good policy errs by more than a robot strays
_JOINTS_NAMED = 4
_TURNED = math.radians(60)  # beyond the recorded starts; other axes turn a gripper by 90 degrees or more
_IN_ONE_UNIT = 3  # joints that must show a unit at a start: a closed gripper looks like one in fractions
_START_MARGIN = 0.5  # around the recorded starts, as a fraction of the margin around the whole range


class Ranges(TypedDict):
    """The recorded extremes of some dimensions. It is plain data, since an ONNX export stores it."""

    of: Literal["state", "action"]
    ends: Sequence[Sequence[float]]  # each dimension's least and greatest value
    names: Sequence[str]
    turning: list[int]  # the dimensions that are wrapped angles, and so may lie anywhere


class _Unit(NamedTuple):
    name: str
    kind: str
    size: float
    zero: float
    largest: tuple[float, float]  # the range in which a robot's greatest value lies, in this unit


_UNITS = (
    _Unit("degrees", "angle", 1, 0, (7, 370)),
    _Unit("radians", "angle", 180 / math.pi, 0, (0, 7)),
    _Unit("servo ticks", "angle", 360 / 4096, 2048, (370, 4500)),
    _Unit("metres", "length", 1000, 0, (0, 3)),
    _Unit("millimetres", "length", 1, 0, (3, 3000)),
    _Unit("fractions of 1", "fraction", 100, 0, (0, 1.1)),
    _Unit("percent", "fraction", 1, 0, (1.1, 110)),
)


class Limits:
    """The recorded range of the state or of the actions, with a margin."""

    def __init__(self, ranges: Ranges) -> None:
        self.low, self.high = np.array(ranges["ends"], np.float64).reshape(-1, 2).T
        self.names = ranges["names"]
        span = self.high - self.low
        usual = np.quantile(span, 0.75) if len(span) else 0
        is_fraction = (self.low > -0.1) & (self.high < 1.1) & (span > 0.5)  # such as a gripper among degrees
        least = np.where(is_fraction, 0, _LEAST_MARGIN * usual)
        rounding = 1e-4 * (1 + np.abs(self.high))
        self.scale = np.maximum(_FAR * span, least) + rounding  # the margin, if no angle wrapped
        self.margin = self.scale * (_OVERSHOOT if ranges["of"] == "action" else 1)
        self.margin[ranges["turning"]] = np.inf

    def excess(self, values: np.ndarray) -> np.ndarray:
        """Return how far each value lies outside the range, in margins."""
        return np.maximum(self.low - values, values - self.high) / self.margin

    def is_far(self, excess: np.ndarray) -> np.ndarray:
        """Return a mask of the joints to warn about.

        The threshold is lower if most joints are outside at once.
        """
        outside = excess > _FAR_TOGETHER
        return outside if outside.sum() > max(1, len(excess) / 2) else excess > 1

    def describe(self, rows: np.ndarray, verb: str) -> str:
        """Describe the joints that are far outside, the worst first. Return "" if there are none."""
        excess = self.excess(rows)
        worst, values = excess.max(axis=0), rows[excess.argmax(axis=0), np.arange(rows.shape[1])]
        is_far = self.is_far(worst)
        far = [joint for joint in np.argsort(-worst) if is_far[joint]]
        named = [
            f"{self.names[n]!r} {verb} {values[n]:.4g} (recorded {self.low[n]:.4g} to {self.high[n]:.4g})"
            for n in far[:_JOINTS_NAMED]
        ]
        more = f", and {len(far) - len(named)} more" if len(far) > len(named) else ""
        return ", ".join(named) + more

    def guess(self, state: np.ndarray, fewest: int = 1) -> str:
        """Return a sentence about mixed-up units, if a conversion would bring the state into range.

        It must convert the whole state, or at least `fewest` joints.
        """
        far, guesses = self.is_far(self.excess(state)), []
        ends = np.maximum(np.abs(self.low), np.abs(self.high))
        # Try all joints, then only the far ones: a few, such as the grippers, may have a unit of their own.
        for considered in [np.ones_like(far), far] if far.sum() >= fewest else [np.ones_like(far)]:
            for sent, recorded in ((a, b) for a in _UNITS for b in _UNITS if a is not b and a.kind == b.kind):
                fits = (
                    self.excess((state - sent.zero) * sent.size / recorded.size + recorded.zero)
                    <= _FAR_TOGETHER
                )
                if (
                    np.abs(state[considered]).max() <= sent.largest[1]
                    and recorded.largest[0] <= ends[considered].max() <= recorded.largest[1]
                    and min(fits[considered].mean(), fits[far].mean()) >= 0.75
                ):
                    guesses.append(f"in {sent.name} where the recordings are in {recorded.name}")
            if guesses:
                return f"It may be {', or '.join(guesses)}. "
        return ""


def start_warnings(recorded: Mapping[str, Any], state: np.ndarray) -> list[str]:
    """Warn of an episode's first state that is like the recorded starts only in other units or another order.

    Radians lie within most ranges of degrees, so the range alone does not show them. A robot that merely
    starts elsewhere gets no warning. `recorded` has the keys of the server's metadata.
    """
    for each in recorded.get("start_orientations") or ():
        quaternion = state[each["dimensions"]]
        cosine = abs(quaternion @ each["usual"]) / max(1e-9, float(np.linalg.norm(quaternion)))
        if (angle := 2 * math.acos(min(1, cosine)) - each["spread"]) > _TURNED:
            return [
                f"A gripper is turned unlike in any recorded start: by {math.degrees(angle):.0f} degrees. "
                "Send its orientation in the recordings' frame, with w first, or start it as they do."
            ]
    if not recorded.get("state_start"):
        return []
    names = recorded.get("state_names") or [f"state[{number}]" for number in range(len(state))]
    starts = Limits(Ranges(of="state", ends=recorded["state_range"], names=names, turning=[]))
    starts.low, starts.high = np.transpose(recorded["state_start"])
    starts.margin *= _START_MARGIN
    if not (joints := starts.describe(state[None], "is")):
        return []
    # Any value shrinks to a start of about 0, so only other starts show a unit.
    shows_units = starts.excess(np.zeros_like(state))[starts.is_far(starts.excess(state))] > _FAR_TOGETHER
    cause = starts.guess(state, _IN_ONE_UNIT) if shows_units.all() else ""
    if not (cause := cause or _swap(starts, state)):
        return []
    return [f"The state is unlike every recorded start: {joints}. {cause}Check its units and its order."]


def _swap(limits: Limits, state: np.ndarray) -> str:
    """Return a sentence about two joints that are in range only in each other's places, if the rest are."""
    far, swapped = np.flatnonzero(limits.excess(state) > _FAR_TOGETHER), state.copy()
    swapped[far] = state[far[::-1]]
    if len(far) != 2 or (limits.excess(swapped) > _FAR_TOGETHER).any():
        return ""
    return f"{limits.names[far[0]]!r} and {limits.names[far[1]]!r} may be swapped. "
