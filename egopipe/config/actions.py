"""The settings that decide the action chunks and their statistics."""

from typing import Literal

from egopipe.config.base import Count, Section


class ActionSettings(Section):
    horizon: Count = 50
    """Steps in an action chunk."""
    delta: str | None = None
    """Dimensions that are taken relative to the current state, such as "0-5,7-12"."""
    convention: Literal["none", "aloha"] = "none"
    """aloha applies openpi's joint signs and gripper formulae."""


class StatsSettings(Section):
    pass
