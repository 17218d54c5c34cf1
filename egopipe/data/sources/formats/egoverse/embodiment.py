"""An EgoVerse episode's `embodiment`, such as `eva_left_arm`: whose it is, and which hands take part."""

from collections.abc import Mapping
from typing import Any

from egopipe.config.extrinsics import SIDES

_PEOPLE = ("human", "aria", "mecka", "scale")
_ROBOTS = ("eva", "eve", "dexmate", "yam")


def _name(attributes: Mapping[str, Any]) -> str:
    name = attributes.get("embodiment")
    return name.lower() if isinstance(name, str) else ""  # the numbers were reassigned, and so say nothing


def is_robots(attributes: Mapping[str, Any]) -> bool | None:
    """None if the attribute is missing or unknown."""
    kind = _name(attributes).partition("_")[0]
    return True if kind in _ROBOTS else False if kind in _PEOPLE else None


def sides_of(attributes: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(side for side in SIDES if _name(attributes).endswith(f"_{side}_arm")) or SIDES
