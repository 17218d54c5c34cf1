"""A store in one sentence, for the site."""

from collections.abc import Mapping
from typing import Any


def verdict(manifest: Mapping[str, Any]) -> tuple[str, str]:
    episodes, skipped = manifest["episodes"], manifest["about"].get("skipped")
    minutes = sum(each["length"] / each["fps"] for each in episodes) / 60
    cameras = len({camera for each in episodes for camera in each["cameras"]})
    text = f"{len(episodes):,} episode(s), {minutes:,.1f} minutes in all, with {cameras} camera(s)."
    if skipped:
        text += f" {len(skipped):,} faulty episode(s) are skipped."
    return text, "open"
