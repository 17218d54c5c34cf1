"""A rollout in one sentence, for the site."""

from collections.abc import Mapping
from typing import Any


def verdict(result: Mapping[str, Any]) -> tuple[str, str]:
    """Call a policy good if it surely succeeds more often than it fails, and bad if surely less often."""
    low, high = result.get("success_interval") or (0, 1)
    return result["summary"], "good" if low > 0.5 else "bad" if high < 0.5 else "open"
