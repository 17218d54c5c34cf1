"""A run's rounds in a sentence or two, for the site."""

from collections.abc import Mapping
from typing import Any


def verdict(result: Mapping[str, Any]) -> tuple[str, str]:
    return result["summary"], result["mood"]
