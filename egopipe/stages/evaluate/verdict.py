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
    if any(map(warnings_of, entries.values())):
        return f"{text} Its page has a warning about that.", "open"
    return text, "good"
