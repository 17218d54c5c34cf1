"""Success rates on the real robot, from a CSV file with a row for each rollout."""

import math
import re
from pathlib import Path
from typing import Any

from scipy import stats

from egopipe.base.errors import InputError
from egopipe.base.text import decode, header_candidates
from egopipe.stages.compare.abtest.arms import ARMS
from egopipe.stages.compare.abtest.paired import CONFIDENCE

_COLUMNS = ("arm", "success")
_SUCCESS = re.compile(r"1([.,]0+)?(e[-+]?0+)?|true|yes|y|success")
_FAILURE = re.compile(r"0([.,]0+)?(e[-+]?0+)?|false|no|n|failure|fail")


def read_rollouts(path: Path) -> dict[str, list[bool]]:
    """Return each arm's outcomes. Other columns, and lines above the header, may hold anything."""
    outcomes: dict[str, list[bool]] = {arm: [] for arm in ARMS}
    for line, arm, outcome in _cells(path):
        if arm not in ARMS:
            raise InputError(f"Line {line} of {path} has {arm!r} in the column 'arm'. Write a or b.")
        succeeded = bool(_SUCCESS.fullmatch(outcome))
        if not succeeded and not _FAILURE.fullmatch(outcome):
            raise InputError(
                f"Line {line} of {path} has {outcome!r} in the column 'success'. Write 1 or 0, true or "
                "false, or yes or no, with one row for each rollout."
            )
        outcomes[arm].append(succeeded)
    for arm, own in outcomes.items():
        if not own:
            raise InputError(f"{path} has no rollout of arm {arm}. Give rows for both a and b.")
    return outcomes


def compare_rollouts(outcomes: dict[str, list[bool]]) -> dict[str, Any]:
    """Compare the arms' success rates, and return the verdict.

    Each rate gets Wilson's interval, and b's rate minus a's gets Newcombe's, which is built from those.
    """
    a, b = (_rate(outcomes[arm]) for arm in ARMS)
    mean = b["rate"] - a["rate"]
    low = mean - math.hypot(b["rate"] - b["low"], a["high"] - a["rate"])
    high = mean + math.hypot(b["high"] - b["rate"], a["rate"] - a["low"])
    table = [[arm["successes"], arm["rollouts"] - arm["successes"]] for arm in (a, b)]
    p_value = float(stats.fisher_exact(table).pvalue)
    # With a handful of rollouts the interval alone is too eager, so the exact test must agree.
    differs = p_value < 1 - CONFIDENCE and not low <= 0 <= high
    return {
        "verdict": ("better" if mean > 0 else "worse") if differs else "inconclusive",
        "a": a,
        "b": b,
        "difference": {"mean": mean, "low": low, "high": high},
        "p_value": p_value,
    }


def _rate(outcomes: list[bool]) -> dict[str, Any]:
    successes, count = sum(outcomes), len(outcomes)
    low, high = stats.binomtest(successes, count).proportion_ci(CONFIDENCE, method="wilson")
    return {"successes": successes, "rollouts": count, "rate": successes / count, "low": low, "high": high}


def _cells(path: Path) -> list[tuple[int, str, str]]:
    """Return the line number, the arm and the outcome of each row below the header."""
    try:
        text = decode(path.read_bytes()).lower()
    except OSError as error:
        raise InputError(f"Cannot read the rollouts {path}: {error.strerror}. Check the path.") from None
    for header in header_candidates(text):
        if all(header.cells.count(name) == 1 for name in _COLUMNS):
            arm, success = map(header.cells.index, _COLUMNS)
            padded = (
                (line, cells + [""] * len(header.cells)) for line, cells in header.rows_below(text, path)
            )
            return [
                (line, cells[arm], cells[success]) for line, cells in padded if cells[arm] or cells[success]
            ]
    raise InputError(
        f"{path} has no header with one column 'arm' and one column 'success'. Save it as CSV, with the "
        "line `arm,success` and then a row such as `a,1` for each rollout."
    )
