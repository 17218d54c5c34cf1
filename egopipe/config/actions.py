"""The settings that decide the action chunks and their statistics."""

import re
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from egopipe.config.base import Count, Integer, Limit, Section

_DIMENSION_OR_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")
# The conventions, each with the keys that it reads beside the horizon. actions/space.py has their classes.
_KEYS_READ = {"none": ("delta",), "aloha": ("delta",), "egocentric": ("window", "stride", "rotation")}


def _dimensions(text: str) -> list[int]:
    dimensions: set[int] = set()
    for part in re.sub(r"\s*-\s*", "-", text).replace(",", " ").split():
        match = _DIMENSION_OR_RANGE.fullmatch(part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise ValueError(
                f'{part!r} is not a dimension or a rising range; write as in "0-5,7-12", or none'
            )
        dimensions.update(span)
    return sorted(dimensions)


def _canonical_delta(value: Any) -> str | None:
    """One spelling for each set of dimensions, so that respelling it makes nothing stale."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if text.strip().lower() in ("none", "null"):
        return None
    ranges = []
    for _, run in groupby(enumerate(_dimensions(text)), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (dimension for _, dimension in run)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(ranges) or None


class ActionSettings(Section):
    horizon: Annotated[Count, Limit(2000)] = 50
    """Steps in an action chunk."""
    delta: Annotated[str | None, BeforeValidator(_canonical_delta)] = None
    """Dimensions, counted from 0, that are taken relative to the current state, such as "0-5,7-12"."""
    convention: Literal["none", "aloha", "egocentric"] = "none"
    """aloha applies openpi's joint signs and gripper formulae. egocentric gives future hand poses in the
    frame of the head, as EgoVerse does."""
    window: Annotated[Count, Limit(2000)] = 30
    """Egocentric only: the recorded frames that a chunk covers, before it is stretched to the horizon."""
    stride: Count = 1
    """Egocentric only: use every n-th frame of the window. EgoVerse takes 3 for Aria and 1 for the others."""
    rotation: Literal["euler", "6d"] = "euler"
    """Egocentric only: yaw, pitch and roll, or the first two columns of the rotation matrix."""

    @property
    def delta_dimensions(self) -> list[int]:
        return _dimensions(self.delta or "")

    @model_validator(mode="after")
    def _refuse_keys_without_effect(self) -> Self:
        for key in sorted(set().union(*_KEYS_READ.values()) - set(_KEYS_READ[self.convention])):
            if getattr(self, key) != ActionSettings.model_fields[key].default:
                if key == "delta":
                    raise ValueError(f"{self.convention} actions are already relative, so set delta to none")
                readers = " or ".join(name for name, keys in _KEYS_READ.items() if key in keys)
                raise ValueError(f"{key} has an effect only with convention: {readers}")
        if self.stride > self.window:
            raise ValueError(f"stride ({self.stride}) should not be larger than window ({self.window})")
        return self


class StatsSettings(Section):
    per_step: bool = False
    """Keep statistics for each step of the chunk, as EgoVerse does. False pools the steps, as openpi does."""
    fast: bool = False
    """Make a single pass. q01 and q99 are then estimates, and the file states their largest error."""
    max_frames: Count | None = None
    """Use a random sample of this many frames; null uses all."""
    seed: Annotated[Integer, Field(ge=0)] = 0
    """Decides which frames `max_frames` draws."""
