"""Match a recording's dimensions to a URDF's joints by name, and group them into arms."""

import re
from collections.abc import Collection, Sequence

from egopipe.actions.naming import Vector, measured
from egopipe.actions.urdf import Description
from egopipe.base.errors import InputError
from egopipe.base.text import some
from egopipe.config.urdf import MOST_JOINTS, Arm, Kinematics, Recorded, Side, UrdfSettings

_SIDES: tuple[Side, ...] = ("left", "right")
_GRIPPER = re.compile("grip|finger|jaw|claw", re.IGNORECASE)
_FILLERS = frozenset([*_SIDES, "joint", "main", "pos", "position", "action"])


class UnmatchedJoints(InputError):
    """The recordings' dimensions cannot be matched to arms without more settings."""


def kinematics_of(
    settings: UrdfSettings, state: Vector, action: Vector, sides: Collection[str]
) -> Kinematics:
    """Read the URDF, and find its joints in the recordings. `sides` names an arm that has no side itself."""
    description = Description(settings)
    names = settings.joints or action.names or ()
    if len(names) != action.width:
        raise UnmatchedJoints(
            f"actions.urdf.joints must name each of the action's {action.width} dimensions, and has "
            f"{len(names)}. Write `gripper` for a gripper. {settings.file} has {some(description.names, 20)}."
        )
    in_state = _in_the_state(state, action)
    recorded = [Recorded(state=in_state[number], action=number) for number in range(action.width)]
    arms = (
        _arm(description, side, [(names[number], recorded[number]) for number in dimensions])
        for side, dimensions in _by_side(names, sides).items()
    )
    return Kinematics(arms=tuple(arms))


def _in_the_state(state: Vector, action: Vector) -> list[int]:
    """Return the state's dimension that measures each of the action's: by name, or else by place."""
    found = measured(action, state)
    if state.width == action.width and not (any(state.keys()) and any(action.keys())):
        return list(range(state.width))
    if lacking := [action.in_words(number) for number, place in enumerate(found) if place is None]:
        raise UnmatchedJoints(
            f"actions.urdf needs each of the action's joints in the state, which lacks {some(lacking)}. "
            "Choose the same joints with `state` and `action`."
        )
    return [place for place in found if place is not None]


def _by_side(names: Sequence[str], sides: Collection[str]) -> dict[Side, list[int]]:
    """Group the action's dimensions by arm, the left one first."""
    own = [_side(name) for name in names]
    if all(own):
        return {side: [n for n, each in enumerate(own) if each == side] for side in _SIDES if side in own}
    if len(sides) != 1:
        raise UnmatchedJoints(
            "The joints' names do not say which arm they belong to. For one arm, give actions.extrinsics for "
            "`left` or for `right` alone. For two, begin the names in actions.urdf.joints with their side."
        )
    return {"left" if "left" in sides else "right": list(range(len(names)))}


def _arm(description: Description, side: Side, dimensions: Sequence[tuple[str, Recorded]]) -> Arm:
    grippers = {name: recorded for name, recorded in dimensions if _GRIPPER.search(name)}
    joints: dict[str, Recorded] = {}
    for name, recorded in dimensions:
        if name not in grippers:
            joints[_joint_named(name, side, description, joints)] = recorded
    if len(grippers) != 1 or not 0 < len(joints) == len(dimensions) - 1 <= MOST_JOINTS:
        raise UnmatchedJoints(
            f"actions.urdf needs 1 to {MOST_JOINTS} joints and one gripper for each arm, and the {side} has "
            f"{some((name for name, _ in dimensions), 20)}. Choose them with `action`, or write `gripper` "
            "for the gripper in actions.urdf.joints."
        )
    chain = description.chain(list(joints))
    return Arm(
        side=side,
        joints=tuple(description.joint(name, joints[name]) for name in chain),
        palm=description.palm(chain[-1]),
        gripper=next(iter(grippers.values())),
    )


def _joint_named(name: str, side: Side, description: Description, taken: Collection[str]) -> str:
    """Return the URDF's joint that has this name, apart from words such as `pos` or a robot's prefix."""
    if name in description.names and name not in taken:
        return name
    ours = _key(name)
    alike = {each: _key(each) for each in description.names if _side(each) in (None, _side(name) or side)}
    found = [each for each, theirs in alike.items() if theirs == ours]
    if not found and ours:
        found = [each for each, key in alike.items() if key[-len(ours) :] == ours]
        found = [each for each in found if not _GRIPPER.search(each)]  # such as panda_finger_joint1
    if len(found) != 1 or found[0] in taken:
        raise UnmatchedJoints(
            f"The action's {name} is no single joint of {description.file}, which has "
            f"{some(description.names, 20)}. Name the joint of each of the action's dimensions, or "
            "`gripper`, in actions.urdf.joints. Leave other dimensions out with `action`."
        )
    return found[0]


def _side(name: str) -> Side | None:
    (words,) = Vector(1, [name]).keys()
    return next((side for side in _SIDES if side in words), None)


def _key(name: str) -> tuple[str, ...]:
    return tuple(word for word in re.findall(r"[^\W\d_]+|\d+", name.lower()) if word not in _FILLERS)
