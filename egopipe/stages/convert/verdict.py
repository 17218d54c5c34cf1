"""A store in one sentence, for the site."""

from collections.abc import Mapping
from typing import Any

from egopipe.base.text import counted


def verdict(manifest: Mapping[str, Any]) -> tuple[str, str]:
    episodes, skipped = manifest["episodes"], manifest["about"].get("skipped")
    minutes = sum(each["length"] / each["fps"] for each in episodes) / 60
    cameras = len({camera for each in episodes for camera in each["cameras"]})
    text = f"{counted(len(episodes), 'episode')}, {minutes:,.1f} minutes in all"
    text += f", with {counted(cameras, 'camera')}."
    if skipped:
        text += f" It skips {counted(len(skipped), 'faulty episode')}."
    return text, "open"
