"""Translate other clients' keys into those of `Policy`: openpi's examples, LeRobot and `--rename`."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from egopipe.base.errors import InputError, suggest
from egopipe.policy.observations import finite_array
from egopipe.policy.robot import Robot

_PREFIX = re.compile(r"^(observations?[./])?(images?[./])?")
_OWN_KEYS = ("state", "images", "prompt", "past")
# What openpi's clients call a camera, and what the datasets of the same examples call it.
_CAMERAS = {"cam_high": "top", "base_rgb": "image", "wrist_rgb": "wrist_image", "wrist_image": "image2"}
_SPARE_CAMERA = "cam_low"  # openpi's ALOHA client sends it, whatever was recorded
_STATES = (("joint_position", "gripper_position"), ("joints", "gripper"))  # DROID's and the UR5's


def parsed_renames(assignments: Sequence[str]) -> dict[str, str]:
    renames: dict[str, str] = {}
    for assignment in assignments:
        old, _, new = (part.strip() for part in assignment.rpartition("="))
        if not old or old in renames:
            raise InputError(
                f"--rename {assignment!r} should be OLD=NEW, once for each of the client's names, as in "
                "--rename front=cam_high. OLD= drops a key."
            )
        renames[old] = new
    return renames


class Dialects:
    """Translates the requests of any known client into observations for one robot."""

    def __init__(self, robot: Robot, renames: Mapping[str, str]) -> None:
        self._robot, self._intake, self._renames = robot, robot.intake or {}, renames
        self._cameras = {*robot.cameras, *self._intake.get("names", ())}
        self._joints = [_short(name) for name in robot.state_names or ()]
        self._columns = [_short(name) for name in robot.recorded.get("state_columns", ())]
        self._parts = {*self._joints, *self._columns, *(_part_of(name)[0] for name in self._joints)}
        known = {"state", "prompt", *self._cameras, *self._parts}
        for old, new in renames.items():
            if new and self._meaning(old) not in known:
                raise InputError(f"--rename {old}={new}: the model reads no {new!r}. {suggest(new, known)}")

    def image_sizes(self, cameras: Sequence[str]) -> dict[str, tuple[int, int]]:
        """Return the size to which a client may shrink each camera's frames, under every name it may use."""
        sizes = {}
        for name in *cameras, *self._intake.get("names", ()), *self._renames, *_CAMERAS:
            meaning = self._meaning(name, is_image=True)
            if (camera := self._intake.get("names", {}).get(meaning, meaning)) in cameras:
                sizes[name] = self._robot.sent_size(camera)
        return sizes

    def observation(self, request: Any) -> Any:
        """Translate a request into an observation. A malformed one is returned for the policy to refuse."""
        if not isinstance(request, dict) or not isinstance(request.get("images", {}), dict):
            return request
        own: dict[str, Any] = {}
        images: dict[str, Any] = {}
        parts: dict[str, Any] = {}
        joined = defaultdict(list)
        for key, image in request.get("images", {}).items():
            if camera := self._meaning(key, is_image=True):
                _put(images, camera, image)
        # Several keys that are renamed to one part of the state are joined in the order of the flags.
        for key in dict.fromkeys([*(key for key in self._renames if key in request), *request]):
            name = self._meaning(key)
            if name in self._cameras:
                _put(images, name, request[key])
            elif key in self._renames and (name == "state" or name in self._parts):
                joined[name].append(finite_array(request[key], key).ravel())
            elif name in self._parts - {*_OWN_KEYS} or any(name in pair for pair in _STATES):
                _put(parts, name, finite_array(request[key], key).ravel())
            elif name in _OWN_KEYS:
                _put(own, name, request[key])
            elif name:
                known = [*_OWN_KEYS, *sorted(self._cameras)]
                raise InputError(
                    f"The observation has the unknown key {key!r}. {suggest(str(name), known)} "
                    "`egopipe serve --rename` maps or drops a client's keys."
                )
        for name, pieces in joined.items():
            _put(own if name == "state" else parts, name, np.concatenate(pieces))
        if parts and self._robot.state_dim:
            if "state" in own and "state" in self._columns and len(self._columns) > 1:
                parts["state"] = finite_array(own.pop("state"), "state").ravel()
            _put(own, "state", self._state(parts))
        if isinstance(own.get("past"), list):
            own["past"] = [self.observation(each) for each in own["past"]]
        return own | {"images": images}

    def _meaning(self, key: Any, is_image: bool = False) -> Any:
        """Return a key's name for the policy, which is empty if it is to be dropped."""
        if not isinstance(key, str):
            return key
        name = self._renames.get(key, self._renames.get(_short(key), key))
        if name in self._cameras and (is_image or name not in _OWN_KEYS):
            return name
        name = _short(name)
        if name in self._cameras:
            return name
        if _CAMERAS.get(name) in self._cameras:
            return _CAMERAS[name]
        return {_SPARE_CAMERA: "", "task": "prompt"}.get(name, name)

    def _state(self, parts: Mapping[str, np.ndarray]) -> np.ndarray:
        """Assemble the state vector from its parts, by joint names or else in a known order."""
        if (named := self._by_names(parts)) is not None:
            return named
        orders = [self._columns, *(_STATES if len(self._columns) <= 1 else ())]
        for order in orders:
            if order and parts.keys() - _unrecorded(order) == set(order):
                return np.concatenate([parts[name] for name in order])
        sent = ", ".join(f"{name} ({len(part)})" for name, part in parts.items())
        raise InputError(
            f"The parts {sent} do not make the model's state: {', '.join(self._joints or self._columns)}. "
            f"Send those, or all {self._robot.state_dim} values as `state`."
        )

    def _by_names(self, parts: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """Assemble the state by joint names, or return None if the parts do not match them.

        A joint is either a key of its own, or is named after its index in a part, as `joint_position.3` is.
        """
        places = [(name, 0) if name in parts else _part_of(name) for name in self._joints]
        if not places or not all(place < len(parts.get(part, ())) for part, place in places):
            return None
        state = np.array([parts[part][place] for part, place in places])
        if "state_width" in self._intake:
            whole = np.zeros(self._intake["state_width"])
            whole[list(self._intake["state_kept"])] = state
            return whole
        return state if sum(len(parts[part]) for part in {part for part, _ in places}) == len(state) else None


def _short(name: str) -> str:
    """Strip a prefix such as `observation.images.` from a key."""
    return _PREFIX.sub("", name) or name


def _part_of(joint: str) -> tuple[str, int]:
    """Split a joint's name such as `joint_position.3` into its part and its index."""
    numbered = re.fullmatch(r"(.+)\.([0-9]+)", joint)
    return (numbered[1], int(numbered[2])) if numbered else (joint, 0)


def _unrecorded(order: Sequence[str]) -> set[str]:
    """List the parts that openpi's clients always send, and that a model may have been trained without."""
    return {name for pair in _STATES for name in pair} - set(order)


def _put(entries: dict[str, Any], name: str, value: Any) -> None:
    if name in entries:
        raise InputError(f"The observation gives {name!r} twice, under different keys. Send it once.")
    entries[name] = value
