"""The settings that decide the action chunks and their statistics."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from egopipe.base.hashes import fingerprint
from egopipe.config.base import Count, Integer, Limit, Number, Positive, Section
from egopipe.config.dimensions import spans
from egopipe.config.extrinsics import CALIBRATIONS, Extrinsics, checked_extrinsics
from egopipe.config.urdf import Urdf

_DIMENSION_OR_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")
# The conventions, each with the keys that it reads beside the horizon. actions/space.py has their classes.
_KEYS_READ = {
    "none": ("delta", "delta_from", "wrap"),
    "aloha": ("delta", "delta_from", "wrap", "gripper_range"),
    "egocentric": ("window", "stride", "rotation", "relative", "slowdown"),
    "relative_pose": ("stride", "rotation"),
    "camera_frame": (
        "window",
        "stride",
        "rotation",
        "extrinsics",
        "relative",
        "step_size",
        "gripper_range",
        "urdf",
    ),
}
_ONLY_NUMBERS = re.compile(r"[-0-9.,\s]*|true|false", re.I)


def _dimensions(text: str) -> list[int]:
    """Parse text such as "0-5,7" into sorted dimensions."""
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


def _canonical_delta(value: Any) -> str | tuple[str, ...] | None:
    """Rewrite `delta` in one canonical form, so that another spelling keeps the same fingerprint."""
    entries = [*map(str, value)] if isinstance(value, list | tuple) else str(value).split(",")
    if ",".join(entries).strip().lower() in ("none", "null"):
        return None
    numbered = spans(_dimensions(",".join(filter(_ONLY_NUMBERS.fullmatch, entries))))
    named = sorted({entry.strip() for entry in entries if not _ONLY_NUMBERS.fullmatch(entry)})
    return (*filter(None, [numbered]), *named) if named else numbered or None


class Angle(Section):
    unit: Literal["radians", "degrees", "quaternion"]
    """The angle's unit. `{roll: radians}` is short for `{roll: {unit: radians}}`."""
    around: Number | tuple[Number, Number, Number, Number] | None = None
    """Wrap the angle to within half a turn of this value. A state needs this, and so does an action that
    is not in `delta`. A quaternion takes four numbers, and gets the sign that is nearer to them."""

    @model_validator(mode="wrap")
    @classmethod
    def _unit_alone(cls, given: Any, validate: Any) -> Any:
        return validate({"unit": given} if isinstance(given, str) else given)

    @model_validator(mode="after")
    def _around_fits_the_unit(self) -> Self:
        if (self.unit == "quaternion") != (isinstance(self.around, tuple) and any(self.around)):
            raise ValueError(
                "`around` is one number for an angle, and a usual rotation's four for a quaternion"
            )
        return self

    @property
    def turn(self) -> float:
        """One full turn, in the angle's unit."""
        return 360.0 if self.unit == "degrees" else math.tau


def _as_pairs(value: Any) -> Any:
    if value not in (None, "position") and not isinstance(value, dict):
        raise ValueError("it should be `position`, or map the action's joints to the state's, as in {1: 2}")
    return value or None


def _as_sizes(given: Any) -> Any:
    return [given] if isinstance(given, int | float | str) else given


class ActionSettings(Section):
    UNHASHED_AT_DEFAULT = frozenset({"relative", "step_size", "slowdown", "urdf"})

    horizon: Annotated[Count, Limit(2000)] = 50
    """Steps in an action chunk."""
    delta: Annotated[str | tuple[str, ...] | None, BeforeValidator(_canonical_delta)] = None
    """The action's dimensions that are taken relative to the current state: numbers from 0 as in "0-5,7-12",
    slices, or joint names, in which `*` stands for any text."""
    delta_from: Annotated[dict[str, str] | Literal["position"] | None, BeforeValidator(_as_pairs)] = None
    """The state's dimension that is subtracted from an action's, such as `{1: 2}`, or `position` for the one
    with the same number. Null pairs them by name where both have names."""
    wrap: Annotated[dict[str, Angle] | None, BeforeValidator(lambda given: given or None)] = None
    """Angles that wrap around, such as `{roll: radians}`. Their deltas take the shorter way round."""
    convention: Literal["none", "aloha", "egocentric", "relative_pose", "camera_frame"] = "none"
    """aloha applies openpi's joint signs and gripper formulae. The others give future poses: egocentric in
    the frame of a person's head and camera_frame in that of a robot's camera, as EgoVerse does, and
    relative_pose in that of the gripper itself, as UMI does."""
    gripper_range: tuple[Number, Number] | None = None
    """For aloha and camera_frame: the recorded values of a closed and an open gripper, if not 0 and 1."""
    window: Annotated[Count, Limit(2000)] = 30
    """For egocentric and camera_frame: the recorded frames that a chunk covers, before it is stretched to the
    horizon. EgoVerse takes 30 for people and 45 for robots."""
    stride: Annotated[Count, Limit(2000)] = 1
    """For poses: use every n-th frame. UMI takes 3, and EgoVerse 3 for Aria and 1 for the others."""
    rotation: Literal["euler", "6d"] = "euler"
    """For poses: yaw, pitch and roll, or the first two columns of the rotation matrix. With relative_pose the
    default is 6d."""
    extrinsics: Annotated[Extrinsics | str | None, BeforeValidator(checked_extrinsics)] = None
    """For camera_frame: the camera's pose in the base frame of the arms `left` and `right`, each a 4x4
    matrix or `{at: [x, y, z], looks_at: [x, y, z]}`. `x5Dec13_2` is EgoVerse's calibration of Eva."""
    urdf: Urdf = None
    """For camera_frame, if the robot records joints: its URDF file, or the keys below. The model then sees
    the grippers' poses, and the robot still sends and gets joints."""
    relative: bool = False
    """For egocentric and camera_frame: a chunk holds each hand's moves from its present pose, along the
    camera's axes, and the state is its position there. In one run, people are then trained as the robot."""
    step_size: Annotated[
        Annotated[tuple[Positive, ...], Field(min_length=1, max_length=2)] | None, BeforeValidator(_as_sizes)
    ] = None
    """For camera_frame with `relative`, if the actions are displacements of the hand: the metres that an
    action of 1 moves it, or `[metres, radians]` if it also turns. A chunk then holds each tick's own step."""
    slowdown: Positive | None = None
    """For people with `relative`, in a run with a robot: how many times slower it makes their moves. Null is
    the ratio of their recorded speeds."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_convention(cls, given: Any) -> Any:
        is_umi = isinstance(given, dict) and given.get("convention") == "relative_pose"
        return {"rotation": "6d", **given} if is_umi else given

    @property
    def frames(self) -> int:
        """The number of recorded frames that a chunk covers."""
        has_window = "window" in _KEYS_READ[self.convention] and not self.relative
        return self.window if has_window else self.horizon * self.stride

    @property
    def frames_per_tick(self) -> int:
        """The number of recorded frames in one tick of the robot. A model's history counts in ticks.

        A chunk that is stretched in time is played at the recorded rate, and so is a person's.
        """
        is_stretched = len(range(0, self.frames, self.stride)) != self.horizon
        return 1 if is_stretched or (self.convention == "egocentric" and not self.relative) else self.stride

    @property
    def ticks(self) -> int:
        """The number of actions that a policy gives. A stretched chunk has one for each recorded frame."""
        return 1 + range(0, self.frames, self.stride)[-1] // self.frames_per_tick

    def ticks_within(self, steps: int | None) -> int | None:
        """Return the longest delay, in ticks, that covers no more than this many of a chunk's steps."""
        if steps is None or self.horizon in (1, self.ticks):
            return steps
        return steps * (self.ticks - 1) // (self.horizon - 1)

    @property
    def delta_dimensions(self) -> list[int]:
        """The action dimensions that are relative to the state, once names have been resolved."""
        assert not isinstance(self.delta, tuple), "egopipe.actions.naming.resolved turns names into numbers"
        return _dimensions(self.delta or "")

    @property
    def delta_origins(self) -> list[int]:
        """The state's dimension for each of `delta_dimensions`, once names have been resolved."""
        pairs = self.delta_from if isinstance(self.delta_from, dict) else {}
        return [int(pairs.get(str(dimension), dimension)) for dimension in self.delta_dimensions]

    def guess_entry(self, key: str) -> str:
        """Return the entry of a dataset's `guessed` for the present value of a key such as `urdf.unit`."""
        value = getattr(self.urdf, "unit", None) if key == "urdf.unit" else getattr(self, key)
        return f"{key}/{fingerprint(value)[:6]}"

    @model_validator(mode="after")
    def _refuse_keys_without_effect(self) -> Self:
        for key in sorted(set().union(*_KEYS_READ.values()) - set(_KEYS_READ[self.convention])):
            if getattr(self, key) != ActionSettings.model_fields[key].default:
                if key == "delta":
                    raise ValueError(f"{self.convention} actions are already relative, so set delta to none")
                readers = " or ".join(name for name, keys in _KEYS_READ.items() if key in keys)
                raise ValueError(f"{key} has an effect only with convention: {readers}")
        for key in ("step_size", "slowdown"):
            if getattr(self, key) and not self.relative:
                raise ValueError(f"{key} has an effect only with relative: true")
        if self.relative and self.window != ActionSettings.model_fields["window"].default:
            raise ValueError("with relative, a chunk has one step for each tick. Remove window")
        if self.step_size and self.urdf:
            raise ValueError("step_size is for displacements, and urdf for joints' targets. Remove one")
        if self.step_size and self.stride > 1:
            raise ValueError("a stride would skip displacements. Use the dataset's `resample` instead")
        if self.delta_from and not self.delta:
            raise ValueError("delta_from has an effect only with delta")
        if self.gripper_range and self.gripper_range[0] == self.gripper_range[1]:
            raise ValueError("gripper_range should be two different numbers: closed, and then open")
        if self.convention == "camera_frame" and not self.extrinsics:
            raise ValueError(
                "convention: camera_frame needs extrinsics, the camera's pose for each arm. Without the "
                "convention, `egopipe inspect` prints those that the episodes record. EgoVerse's own rig is "
                f"`extrinsics: {next(iter(CALIBRATIONS))}`"
            )
        if self.stride > self.frames:
            raise ValueError(f"stride ({self.stride}) should not be larger than window ({self.window})")
        return self


class StatsSettings(Section):
    per_step: bool = False
    """Keep statistics for each step of the chunk, as EgoVerse does. False pools the steps, as openpi does.
    With `actions.relative` and no `step_size`, the default is true."""
    fast: bool = False
    """Compute in a single pass. q01 and q99 are then estimates, and the file states their largest error."""
    max_frames: Count | None = None
    """Use a random sample of this many frames; null uses all."""
    seed: Annotated[Integer, Field(ge=0)] = 0
    """Seed of the sample that `max_frames` draws."""
