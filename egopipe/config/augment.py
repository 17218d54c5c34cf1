"""The `augment` section of a run."""

from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field, JsonValue, model_validator

from egopipe.config.base import Integer, Names, NotNegative, Positive, Section
from egopipe.config.cameras import Role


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
    UNHASHED_AT_DEFAULT: ClassVar[frozenset[str]] = frozenset({"jitter_share", "shift", "nudge"})

    enabled: bool = True
    """false turns all augmentation off."""
    batched: bool = True
    """false calls torchvision's own transforms once per image: the slow, plain reference."""
    brightness: NotNegative = 0.0
    """Brightness is scaled by a factor within this much of 1."""
    contrast: NotNegative = 0.0
    """Contrast is scaled by a factor within this much of 1."""
    saturation: NotNegative = 0.0
    """Saturation is scaled by a factor within this much of 1."""
    hue: Annotated[NotNegative, Field(le=0.5)] = 0.0
    """Hue shifts by up to this fraction of the colour wheel, in either direction."""
    jitter_share: Annotated[NotNegative, Field(le=1)] = 1.0
    """Probability that an image gets the four colour changes above."""
    crop_scale: Annotated[tuple[_Area, _Area], AfterValidator(_ascending)] = (1.0, 1.0)
    """Smallest and largest fraction of the frame's area that a random resized crop keeps."""
    crop_ratio: Annotated[tuple[Positive, Positive], AfterValidator(_ascending)] = (1.0, 1.0)
    """Smallest and largest aspect ratio of the crop, relative to the frame's own."""
    rotation: Annotated[NotNegative, Field(le=180)] = 0.0
    """Frames rotate by up to this many degrees, in either direction."""
    shift: Annotated[Integer, Field(ge=0, le=1024)] = 0
    """Frames shift by up to this many pixels along each axis, and their border repeats."""
    colour_only: Names = ("wrist",)
    """The cameras that are not cropped, rotated or shifted. `wrist` means those with that role, and any
    other word means those whose names contain it."""
    nudge: Annotated[NotNegative, Field(le=0.2)] = 0.02
    """With `actions.relative`, the hands in the state move by about this fraction of their distance from the
    camera, and the chunk leads them back."""
    extra: tuple[ExtraTransform, ...] = ()
    """More torchvision transforms, which run last and per image: `[{name: ..., args: {...}}]`."""

    @property
    def crops(self) -> bool:
        return not self.crop_scale == self.crop_ratio == (1, 1)

    @property
    def changes_frames(self) -> bool:
        jitters = self.jitter_share and any((self.brightness, self.contrast, self.saturation, self.hue))
        return self.enabled and any((jitters, self.crops, self.rotation, self.shift, self.extra))

    @property
    def is_batched(self) -> bool:
        """Whether no transform runs once for each image."""
        return not self.changes_frames or (self.batched and not self.extra)

    def may_move(self, camera: str, role: Role) -> bool:
        """Return whether a camera's frames may be cropped, rotated and shifted."""
        return not any(role == part if part == "wrist" else part in camera for part in self.colour_only)
