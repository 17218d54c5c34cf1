"""Derive the action settings that line up a robot whose actions are displacements with people's hands."""

import re
from collections.abc import Sequence

import numpy as np

from egopipe.actions import ActionSpace
from egopipe.actions.body import Body, Recorded, correlation
from egopipe.actions.following import following
from egopipe.actions.naming import Vector
from egopipe.actions.poses import POSITION
from egopipe.config.actions import ActionSettings
from egopipe.data.checks.poses import moves_settings
from egopipe.data.proposal import CHECK, Choice, guessed_camera, with_reasons
from egopipe.data.sources.episode import Table

_WITHOUT_TURNS, _WITH_TURNS = 4, 7  # the widths of one arm's action
_RADIANS_A_METRE = 10  # as in robosuite's controller, which LIBERO and robomimic use
_MOST_RADIANS = 1.0  # an action in metres has its turns in radians
_OF_A_HAND = frozenset({*POSITION, "ee", "eef", "tcp", "cartesian", "xyz"})
_OF_A_JOINT = re.compile("joint|shoulder|elbow|waist|qvel")
_OF_A_POSE = re.compile(r"\b(d?(roll|pitch|yaw)|d?[qr]?[xyzw]|quat\w*|rot\w*|ori\w*|euler)\b")
_OF_A_GRIPPER = re.compile("grip|finger|jaw|claw")
_LEAST_LIKENESS = 0.8  # stricter than training's check, since nobody has said that these are steps
_MOST_METRES = 3  # from a base to its hand. More shows another unit.
_LIKE_A_TARGET = 0.9  # the correlation between an action and the hand's position


def propose_steps(tables: Sequence[Table]) -> dict[str, Choice]:
    """Return the keys of `actions` if one hand's position begins the state and follows the actions' steps."""
    episodes = [
        Recorded(each.state, each.action, ())
        for each in tables
        if each.state is not None and each.action is not None
    ]
    if not episodes or (width := episodes[0].action.shape[1]) not in (_WITHOUT_TURNS, _WITH_TURNS):
        return {}
    state = Vector(episodes[0].state.shape[1], tables[0].state_names)
    if not _may_be_a_hands(state, Vector(width, tables[0].action_names)):
        return {}
    fps, turns = tables[0].fps, width == _WITH_TURNS
    settings = moves_settings("camera_frame", fps)
    names = tables[0].action_names
    side = "left" if "left" in Vector(width, names).keys()[0] else "right"
    unscaled = settings | {"extrinsics": {side: np.eye(4).tolist()}, "step_size": [1] * (1 + turns)}
    space = ActionSpace(ActionSettings(**unscaled), episodes[0].state.shape[1], width)
    if not space.model_state_dim:
        return {}
    found = following(Body("", space, fps, episodes))
    places = np.vstack([each.state[:, : len(POSITION)] for each in episodes]).astype(np.float64)
    if found.likeness[0] < _LEAST_LIKENESS or np.abs(places).max() > _MOST_METRES:
        return {}
    # The sums of targets in another unit also point where the hand goes, if it only reaches out.
    told = np.vstack([each.action[:, : len(POSITION)] for each in episodes]).astype(np.float64)
    if correlation(*((own - own.mean(axis=0)).ravel() for own in (told, places))) > _LIKE_A_TARGET:
        return {}

    metres, centre = float(f"{found.ratio[0]:.2g}"), places.mean(axis=0)
    step_size = Choice(metres, "the metres that an action of 1 moved the hand")
    if turns:
        guess = f"{CHECK}the radians are a guess. If the actions are joint velocities, remove these keys"
        radians = min(float(f"{_RADIANS_A_METRE * metres:.2g}"), _MOST_RADIANS)
        step_size = Choice([metres, radians], guess)
    camera = guessed_camera(centre, max(float(np.linalg.norm(centre)), float(np.ptp(places, axis=0).max())))
    rig = f"{CHECK}a guess. Measure where the camera is and looks, in metres in the frame of the state"
    return with_reasons(settings | {"extrinsics": {side: camera}}, rig, fps) | {"step_size": step_size}


def _may_be_a_hands(state: Vector, action: Vector) -> bool:
    """Return whether the names, if any, allow that both begin with a hand's position and end with a gripper.

    Joints follow their velocities just as well, and only their names tell.
    """
    if any(words and _OF_A_HAND.isdisjoint(words) for words in state.keys()[: len(POSITION)]):
        return False
    if any(_OF_A_JOINT.search(" ".join(words)) for words in action.keys()[: len(POSITION)]):
        return False
    ends = (" ".join(words) for own in (state, action) for words in own.keys()[-1:])
    others = (end for end in ends if not _OF_A_GRIPPER.search(end))
    return not any(_OF_A_JOINT.search(end) or _OF_A_POSE.search(end) for end in others)
