"""An evaluation in one sentence, for the site."""

from collections.abc import Mapping
from typing import Any

from egopipe.stages.evaluate.report import conclusion, warnings_of


def verdict(result: Mapping[str, Any]) -> tuple[str, str]:
    if "curves" in result:  # of a run's snapshots
        return result["summary"], "open"
    entries = result["datasets"]
    text = " ".join(conclusion(name, entry) for name, entry in entries.items())
    if not all(each["beats_hold_still"] and each["beats_mean_action"] for each in entries.values()):
        return text, "bad"
    if warnings := [warning for entry in entries.values() for warning in warnings_of(entry)]:
        return " ".join([text, *warnings]), "open"
    return text, "good"
