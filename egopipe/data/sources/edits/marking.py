"""Brings any reader's marks into one form, and decides whether an episode is an attempt and how it ended."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from egopipe.base.errors import InputError, suggest
from egopipe.data.marks import MARK_TYPES, Marks
from egopipe.data.sources.episode import Outcome, Table


def marked(table: Table, attempts: bool | None, file: Path) -> Table:
    """Returns the table with typed marks, `is_attempt` and an outcome. `attempts` is the setting."""
    if not (table.marks or table.is_attempt or attempts):
        return table
    marks, warnings = _typed(table, file)
    is_attempt = attempts if attempts is not None else table.is_attempt
    if is_attempt is None:
        is_attempt = "intervention" in marks
        table = replace(table, may_be_demonstration=is_attempt and not marks["intervention"].any())
    outcome = table.outcome or _outcome(marks, is_attempt)
    return replace(table, marks=marks, is_attempt=is_attempt, outcome=outcome, warnings=warnings)


def with_outcome(table: Table, outcome: Outcome) -> Table:
    """Returns the table with another outcome, and without success flags that contradict it."""
    marks = dict(table.marks)
    if "success" in marks and marks["success"].any() != (outcome == "succeeded"):
        del marks["success"]
    return replace(table, outcome=outcome, marks=marks)


def _typed(table: Table, file: Path) -> tuple[Marks, tuple[str, ...]]:
    """Returns the marks that have one number for each row, and the table's warnings with any new ones."""
    marks, warnings = {}, table.warnings
    for name, given in sorted(table.marks.items()):
        if name not in MARK_TYPES:
            raise InputError(f"The reader of {file} gives the mark {name!r}. {suggest(name, MARK_TYPES)}")
        with np.errstate(over="ignore"):
            values = np.asarray(given, np.float32).ravel()
        if len(values) != table.length or np.isinf(values).any():
            if name == "intervention":  # without it, a policy's mistakes would pass for a demonstration
                raise InputError(
                    f"{file} does not have one intervention flag for each of the episode's {table.length} "
                    "rows. Correct the column, or leave the episode out."
                )
            warnings += (f"The {name} is not one finite number for each row, so it is left out.",)
        elif not np.isnan(values).all():  # merging recordings leaves empty columns
            values = np.nan_to_num(values)
            marks[name] = values if name == "reward" else values >= 0.5
    return marks, warnings


def _outcome(marks: Marks, is_attempt: bool) -> Outcome | None:
    """Returns the outcome that the marks show. An attempt's reward of only 0 and 1 is a success flag."""
    if "success" in marks:
        return "succeeded" if marks["success"].any() else "failed" if is_attempt else "unfinished"
    if is_attempt and "reward" in marks and np.isin(marks["reward"], (0, 1)).all():
        # No task is done at once, so this rewards survival. Some formats give the first row no reward.
        if marks["reward"][:-1][:2].any():
            return None
        return "succeeded" if marks["reward"].any() else "unfinished"
    return None
