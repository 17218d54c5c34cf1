"""Success rates on the real robot, from a CSV file with a row for each rollout."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from scipy import stats

from egopipe.base.errors import InputError
from egopipe.base.text import decode, header_candidates, truth_of
from egopipe.stages.compare.abtest.arms import ARMS
from egopipe.stages.compare.abtest.paired import CONFIDENCE

_COLUMNS = ("arm", "success", "model", "takeovers")


class RealTrial(NamedTuple):
    """One row of the file."""

    line: int
    arm: str
    model: str  # as the server identifies it; empty if the row does not say
    succeeded: bool  # by itself: a success after a takeover is not the policy's
    was_helped: bool


def read_trials(path: Path) -> list[RealTrial]:
    """Return the file's rows. Other columns, and lines above the header, may hold anything."""
    trials = []
    for line, (arm, outcome, model, takeovers) in _cells(path):
        if (succeeded := truth_of(outcome)) is None:
            raise InputError(
                f"Line {line} of {path} has {outcome!r} in the column 'success'. Write 1 or 0, true or "
                "false, or yes or no, with one row for each rollout."
            )
        was_helped = truth_of(takeovers or 0) is not False
        trials.append(RealTrial(line, arm, model, succeeded and not was_helped, was_helped))
    return trials


def read_rollouts(path: Path) -> dict[str, list[bool]]:
    """Return the outcomes of each arm of an A/B test."""
    outcomes: dict[str, list[bool]] = {arm: [] for arm in ARMS}
    for trial in read_trials(path):
        if trial.arm not in ARMS:
            raise InputError(
                f"Line {trial.line} of {path} has {trial.arm!r} in the column 'arm'. Write a or b."
            )
        outcomes[trial.arm].append(trial.succeeded)
    for arm, own in outcomes.items():
        if not own:
            raise InputError(f"{path} has no rollout of arm {arm}. Give rows for both a and b.")
    return outcomes


def compare_rollouts(outcomes: dict[str, list[bool]], confidence: float = CONFIDENCE) -> dict[str, Any]:
    """Compare the arms' success rates, and return the verdict.

    Each rate gets Wilson's interval, and b's rate minus a's gets Newcombe's, which is built from those.
    """
    a, b = (rate_of(outcomes[arm], confidence) for arm in ARMS)
    mean = b["rate"] - a["rate"]
    low = mean - math.hypot(b["rate"] - b["low"], a["high"] - a["rate"])
    high = mean + math.hypot(b["high"] - b["rate"], a["rate"] - a["low"])
    table = [[arm["successes"], arm["rollouts"] - arm["successes"]] for arm in (a, b)]
    p_value = float(stats.fisher_exact(table).pvalue)
    # With a handful of rollouts the interval alone is too eager, so the exact test must agree.
    differs = p_value < 1 - confidence and not low <= 0 <= high
    return {
        "verdict": ("better" if mean > 0 else "worse") if differs else "inconclusive",
        "a": a,
        "b": b,
        "difference": {"mean": mean, "low": low, "high": high},
        "p_value": p_value,
    }


def rate_of(outcomes: list[bool], confidence: float = CONFIDENCE) -> dict[str, Any]:
    """Return a success rate with Wilson's interval."""
    successes, count = sum(outcomes), len(outcomes)
    low, high = stats.binomtest(successes, count).proportion_ci(confidence, method="wilson")
    return {"successes": successes, "rollouts": count, "rate": successes / count, "low": low, "high": high}


def _cells(path: Path) -> list[tuple[int, list[str]]]:
    """Return each row's line number, and its cells in `_COLUMNS`. Only the first two must be there."""
    try:
        text = decode(path.read_bytes()).lower()
    except OSError as error:
        raise InputError(f"Cannot read the rollouts {path}: {error.strerror}. Check the path.") from None
    for header in header_candidates(text):
        if all(header.cells.count(name) == 1 for name in _COLUMNS[:2]):
            named = (
                (line, dict(zip(header.cells, cells, strict=False)))
                for line, cells in header.rows_below(text, path)
            )
            rows = [(line, [cells.get(name, "") for name in _COLUMNS]) for line, cells in named]
            return [(line, cells) for line, cells in rows if any(cells[:2])]
    raise InputError(
        f"{path} has no header with one column 'arm' and one column 'success'. Save it as CSV, with the "
        "line `arm,success` and then a row such as `a,1` for each rollout."
    )
