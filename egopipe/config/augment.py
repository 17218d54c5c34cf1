"""The `augment` section of a run, and each model's defaults for it."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field, JsonValue, model_validator

from egopipe.config.base import Names, NotNegative, Positive, Section


def _ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("it should be [lowest, highest]")
    return bounds


_Area = Annotated[Positive, Field(le=1)]


class ExtraTransform(Section):
    name: str
    """A class of `torchvision.transforms.v2`, such as GaussianBlur."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Its keyword arguments, such as `{kernel_size: 5}`."""

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class AugmentSettings(Section):
    enabled: bool = True
    """false turns all augmentation off."""
    batched: bool = True
    """false calls torchvision's own transforms once per image: the slow, plain reference."""
    brightness: NotNegative = 0.0
    """Brightness is scaled by a factor within this much of 1. pi0.5: 0.3, HPT: 0.1."""
    contrast: NotNegative = 0.0
    """Contrast is scaled by a factor within this much of 1. pi0.5: 0.4, HPT: 0.1."""
    saturation: NotNegative = 0.0
    """Saturation is scaled by a factor within this much of 1. pi0.5: 0.5, HPT: 0.1."""
    hue: Annotated[NotNegative, Field(le=0.5)] = 0.0
    """Hue turns by up to this share of the colour wheel, either way. pi0.5: 0, HPT: 0.05."""
    crop_scale: Annotated[tuple[_Area, _Area], AfterValidator(_ascending)] = (1.0, 1.0)
    """Least and most of the frame's area that a random resized crop keeps. pi0.5: 0.896, HPT: 1."""
    crop_ratio: Annotated[tuple[Positive, Positive], AfterValidator(_ascending)] = (1.0, 1.0)
    """Least and most width over height of the crop, relative to the frame's own."""
    rotation: Annotated[NotNegative, Field(le=180)] = 0.0
    """Frames turn by up to this many degrees, either way. pi0.5: 5, HPT: 0."""
    colour_only: Names = ("wrist",)
    """A camera whose name contains one of these is neither cropped nor rotated."""
    extra: tuple[ExtraTransform, ...] = ()
    """More torchvision transforms, which run last and per image: `[{name: ..., args: {...}}]`."""


# openpi crops to 212 of 224 pixels a side.
PI05_AUGMENT: dict[str, Any] = {
    "brightness": 0.3,
    "contrast": 0.4,
    "saturation": 0.5,
    "crop_scale": (0.896, 0.896),
    "rotation": 5.0,
}
HPT_AUGMENT: dict[str, Any] = {"brightness": 0.1, "contrast": 0.1, "saturation": 0.1, "hue": 0.05}
