"""Read a URDF with Pinocchio, and take from it an arm's joints and the pose of its gripper's palm."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from egopipe.actions.kinematics import as_pose, pinocchio
from egopipe.base.errors import InputError
from egopipe.base.text import counted, decode, some
from egopipe.config.urdf import Joint, Pose, Recorded, UrdfSettings

_MOST_JOINTS = 500
_MOVING, _STILL = ("revolute", "continuous", "prismatic"), ("fixed", "floating", "planar")
_LONGEST_LINK = 5  # metres
_APART = 1e-3  # metres


class Description:
    """A robot's tree of joints. Pinocchio numbers them from 1, each after its parent."""

    def __init__(self, settings: UrdfSettings) -> None:
        self.file, self._settings = settings.file, settings
        tree = _Tree(settings.file, decode(settings.content()))
        self._pin = pinocchio()
        self._model = self._pin.buildModelFromXML(tree.text())
        self._limits = tree.limits
        self.names: list[str] = list(self._model.names)[1:]

    def chain(self, names: Sequence[str]) -> list[str]:
        """Return the joints from the base to the last of `names`, which must be exactly those."""
        model = self._model
        last = max(map(model.getJointId, names))
        chain = [model.names[each] for each in model.supports[last]][1:]
        if aside := [name for name in names if name not in chain]:
            raise InputError(
                f"In {self.file}, {some(aside)} and {chain[-1]} are not joints of one arm. Choose an arm's "
                "joints and its gripper with `action`. For two arms, begin their names in "
                "actions.urdf.joints with left_ and right_."
            )
        if lacking := [name for name in chain if name not in names]:
            raise InputError(
                f"In {self.file}, the arm also moves with {some(lacking)}, which the action lacks. Add it "
                'to `action`, or make it `type="fixed"` there.'
            )
        return chain

    def joint(self, name: str, recorded: Recorded) -> Joint:
        """Describe one joint of an arm."""
        number, limits, unit = self._model.getJointId(name), self._limits[name], self._settings.unit
        if limits and limits[0] >= limits[1]:
            raise InputError(
                f"In {self.file}, the limits of {name} leave it no room. Give its <limit> a `lower` and a "
                "greater `upper`."
            )
        axis, slides = self._axis(number)
        scale, zero = math.radians(1) if unit == "degrees" and not slides else 1.0, 0.0
        if unit == "percent":
            lower, upper = limits or (-math.pi, math.pi)
            scale, zero = (upper - lower) / 200, (upper + lower) / 2
        return Joint(
            **recorded.model_dump(),
            name=name,
            slides=slides,
            placement=_rounded(as_pose(self._model.jointPlacements[number])),
            axis=_rounded(axis),
            limits=limits,
            scale=scale,
            zero=zero,
        )

    def palm(self, wrist: str) -> Pose:
        """Return the pose, in the last joint's frame, that corresponds to a person's palm.

        It lies where the fingers are attached, or without any at the furthest frame. z points there, and y
        the way that the fingers close, with the sign that faces down in the middle of the joints' ranges.
        """
        model, pin, last = self._model, self._pin, self._model.getJointId(wrist)
        fingers = [number for number in range(1, model.njoints) if model.parents[number] == last]
        frames = [each.placement.translation for each in model.frames if each.parentJoint == last]
        ahead = max(frames, key=np.linalg.norm)
        if fingers:
            roots = np.mean([model.jointPlacements[each].translation for each in fingers], axis=0)
            ahead = roots if np.linalg.norm(roots) > _APART else ahead
        z, _ = self._axis(last)
        if (distance := np.linalg.norm(ahead)) > _APART:  # a last joint that rolls the gripper gives its line
            z = np.sign(z @ ahead) * z if abs(z @ ahead) > distance / 2 else ahead / distance
        across = [np.cross(z, self._closing(each, z)) for each in fingers]
        x = max([*across, *(np.cross(z, np.eye(3)) / 2)], key=lambda each: round(np.linalg.norm(each), 3))
        x = x / np.linalg.norm(x)
        if (self._attitude(last) @ np.cross(z, x))[2] > _APART:
            x = -x
        found = pin.SE3(np.column_stack([x, np.cross(z, x), z]), z * (z @ ahead))
        shift, angles = np.split(np.array(self._settings.palm, float), 2)
        return _rounded(as_pose(found * pin.SE3(pin.rpy.rpyToMatrix(np.radians(angles)), shift)))

    def _axis(self, number: int) -> tuple[np.ndarray, bool]:
        """Return a joint's axis in its own frame, and whether it slides along it."""
        model = self._model
        jacobian = self._pin.computeJointJacobian(model, model.createData(), self._pin.neutral(model), number)
        linear, angular = np.split(jacobian.reshape(6, -1)[:, model.idx_vs[number]], 2)
        slides = bool(np.linalg.norm(linear) > np.linalg.norm(angular))
        return linear if slides else angular, slides

    def _closing(self, finger: int, along: np.ndarray) -> np.ndarray:
        """Return the line, in the wrist's frame, on which the tip of a finger moves."""
        axis, slides = self._axis(finger)
        axis = self._model.jointPlacements[finger].rotation @ axis
        return axis if slides else np.cross(axis, along)

    def _attitude(self, number: int) -> np.ndarray:
        """Return a joint's rotation in the base's frame, with all joints in the middle of their ranges."""
        model, data = self._model, self._model.createData()
        middle = np.array([np.mean(self._limits[name] or 0) for name in self.names], float)
        self._pin.forwardKinematics(model, data, self._pin.integrate(model, self._pin.neutral(model), middle))
        return np.array(data.oMi[number].rotation)


def _rounded(values: Any) -> Any:
    """Drop the last digits, in which two machines may differ. Adding 0 turns -0 into 0."""
    return tuple((np.round(values, 9) + 0).tolist())


class _Tree:
    """A URDF's links and joints, checked and without all else.

    Pinocchio's parser refuses a file for a fault in a mass or a mesh, and names no cause in its error.
    """

    def __init__(self, file: str, text: str) -> None:
        self._file = file
        try:
            robot = ElementTree.fromstring(text.strip())
        except ElementTree.ParseError as error:
            self._refuse(f"it is not valid XML ({error}). Correct it, or expand it first if it is a xacro")
        if robot.tag != "robot":
            self._refuse(f"it begins with <{robot.tag:.40}> and not <robot>. Name the robot's URDF")
        if any("xacro" in each.tag for each in robot.iter()):
            self._refuse("it is a xacro. Expand it, as in `xacro robot.xacro > robot.urdf`")
        joints = robot.findall("joint")
        if len(joints) > _MOST_JOINTS:
            self._refuse(f"it has over {_MOST_JOINTS} joints. Keep only the arms and their grippers")
        self.limits: dict[str, tuple[float, float] | None] = {}
        self._parents: dict[str, str] = {}
        self._joints = [self._checked(each) for each in joints]
        self._links = sorted({*self._parents, *self._parents.values()})
        if all(each.get("type") == "fixed" for each in self._joints):
            self._refuse("it has no joint that moves. Name the whole robot's URDF")
        self._require_one_tree()

    def text(self) -> str:
        robot = Element("robot", name="robot")
        robot.extend([*(Element("link", name=name) for name in self._links), *self._joints])
        return ElementTree.tostring(robot, encoding="unicode")

    def _checked(self, given: Element) -> Element:
        name, kind = given.get("name", "").strip(), given.get("type", "").strip()
        if not name or name in self.limits:
            self._refuse(f"a joint has no name, or shares {name!r}. Give each its own")
        if kind not in (*_MOVING, *_STILL):
            self._refuse(f"the joint {name} has the type {kind!r}. Use one of {some((*_MOVING, *_STILL))}")
        parent, child = (_attribute(given, end, "link") for end in ("parent", "child"))
        if not (parent and child) or child in self._parents:
            self._refuse(f"the joint {name} needs a <parent link> and a <child link> of its own. Correct it")
        self._parents[child] = parent
        shift, turn = (self._numbers(given, "origin", key, (0, 0, 0)) for key in ("xyz", "rpy"))
        if kind in _MOVING and math.hypot(*shift) > _LONGEST_LINK:
            self._refuse(f"the joint {name} lies {math.hypot(*shift):.4g} m from the last. Use metres")
        axis = self._numbers(given, "axis", "xyz", (1, 0, 0)) if kind in _MOVING else (1, 0, 0)
        if not math.hypot(*axis):
            self._refuse(f"the joint {name} has an <axis> of length 0. Give its direction")
        self.limits[name] = None
        if kind in ("revolute", "prismatic"):
            (lower,), (upper,) = (self._numbers(given, "limit", key, (0,)) for key in ("lower", "upper"))
            self.limits[name] = lower, upper
        joint = Element("joint", name=name, type=kind if kind in _MOVING else "fixed")
        joint.append(Element("parent", link=parent))
        joint.append(Element("child", link=child))
        joint.append(Element("origin", xyz=_written(shift), rpy=_written(turn)))
        joint.append(Element("axis", xyz=_written([each / math.hypot(*axis) for each in axis])))
        joint.append(Element("limit", effort="1", velocity="1"))
        return joint

    def _numbers(self, joint: Element, tag: str, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
        text = _attribute(joint, tag, key)
        try:
            numbers = tuple(map(float, text.split())) or default
        except ValueError:
            numbers = ()
        if len(numbers) != len(default) or not all(abs(each) < 1e30 for each in numbers):
            self._refuse(
                f'the joint {joint.get("name")} has <{tag} {key}="{text:.60}">. Write '
                f"{counted(len(default), 'plain number')} there, with decimal points"
            )
        return numbers

    def _require_one_tree(self) -> None:
        roots = set()
        for link in self._links:
            for _ in self._links:
                link = self._parents.get(link, link)
            roots.add(link)
        if len(roots) > 1 or not roots.isdisjoint(self._parents):
            self._refuse(
                f"its links form no single tree, at {some(sorted(roots))}. Correct the joints' parents"
            )

    def _refuse(self, fault: str) -> NoReturn:
        raise InputError(f"Cannot read {self._file} as a URDF: {fault}.")


def _attribute(joint: Element, tag: str, key: str) -> str:
    found = joint.find(tag)
    return "" if found is None else found.get(key, "").strip()


def _written(numbers: Sequence[float]) -> str:
    return " ".join(map(repr, numbers))
