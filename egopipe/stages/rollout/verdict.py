"""A rollout in one sentence, for the site."""

from collections.abc import Mapping
from typing import Any


def verdict(result: Mapping[str, Any]) -> tuple[str, str]:
    """Call a policy good if it surely succeeds more often than it fails, and bad if less often or never."""
    low, high = result.get("success_interval") or (0, 1)
    if high < 0.5 or result.get("success_rate") == 0:
        return result["summary"], "bad"
    return result["summary"], "good" if low > 0.5 else "open"
