"""The `actions.urdf` section, and the kinematics that it resolves to, which a model file stores."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from egopipe.base.errors import InputError
from egopipe.config.base import Names, Number, Section

JointUnit: TypeAlias = Literal["radians", "degrees", "percent"]
Side: TypeAlias = Literal["left", "right"]
Pose: TypeAlias = tuple[float, float, float, float, float, float, float]  # x, y, z, qw, qx, qy, qz
Dimension = Annotated[int, Field(ge=0)]

MOST_JOINTS = 16  # of one arm
_MOST_BYTES = 16 << 20


class UrdfSettings(Section):
    file: str
    """The robot's URDF. It needs no meshes. Two arms may share the file of one."""
    unit: JointUnit = "radians"
    """The unit of the recorded angles. With percent, -100 to 100 is each joint's range, as LeRobot records
    without `use_degrees`."""
    joints: Names | None = None
    """The URDF's joint for each of the action's dimensions, or `gripper`, where the names do not match. For
    two arms, begin each with `left_` or `right_`."""
    palm: tuple[Number, Number, Number, Number, Number, Number] = (0, 0, 0, 0, 0, 0)
    """Moves the gripper's point by x, y, z in metres, and turns its axes about x, y, z in degrees. It lies
    where the fingers are attached, with z along them and y the way they close, as on a person's palm."""

    def content(self) -> bytes:
        """Read the file."""
        path = Path(self.file).expanduser()
        if not path.is_file():
            raise InputError(f"actions.urdf names the file {path}, which does not exist. Correct the path.")
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} has over {_MOST_BYTES >> 20} MB, so it is no URDF. Name another file.")
        return path.read_bytes()


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Recorded(_Stored):
    """Where the recordings have a joint."""

    state: Dimension
    action: Dimension


class Joint(Recorded):
    """One joint of an arm. Its position, in radians or metres, is `zero + scale * recorded`."""

    name: str
    slides: bool
    placement: Pose  # in the frame of the joint before
    axis: tuple[float, float, float]
    limits: tuple[float, float] | None
    scale: Annotated[float, Field(gt=0)]
    zero: float


class Arm(_Stored):
    side: Side
    joints: Annotated[tuple[Joint, ...], Field(min_length=1, max_length=MOST_JOINTS)]
    palm: Pose  # in the frame of the last joint
    gripper: Recorded


class Kinematics(_Stored):
    """All that is needed to convert between a robot's recorded joints and its grippers' poses."""

    arms: Annotated[tuple[Arm, ...], Field(min_length=1, max_length=2)]


def _settings_or_kinematics(given: Any) -> UrdfSettings | Kinematics | None:
    if given is None or isinstance(given, UrdfSettings | Kinematics):
        return given
    if isinstance(given, dict) and "arms" in given:
        return Kinematics.model_validate(given)
    return UrdfSettings.model_validate({"file": given} if isinstance(given, str) else given)


Urdf = Annotated[UrdfSettings | Kinematics | None, BeforeValidator(_settings_or_kinematics)]
