"""Check that recorded poses have a convention that transfers, and the layout that it assumes."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from egopipe.actions.naming import Vector
from egopipe.actions.poses import Arms
from egopipe.base.text import some
from egopipe.config.actions import ActionSettings
from egopipe.config.extrinsics import CALIBRATIONS, matrices_of
from egopipe.data.checks import legacy
from egopipe.data.checks.finding import Finding, exclusion
from egopipe.data.checks.profile import Profile, stacked
from egopipe.data.episode_ids import in_words

Matrices = Mapping[str, Sequence[Sequence[float]]]  # by side
EpisodeExtrinsics = Mapping[str, Matrices]  # each episode's extrinsics, by its id

_UMI_RATE = 20  # actions a second
_MOVE_SECONDS, _SHORTEST_MOVE, _LONGEST_MOVE = 1, 8, 32  # the latter two in steps
_SAME_CAMERA = 2e-3  # metres, and about as many radians
_SAYS_VECTOR = re.compile(r"(?i)axis_?angle|rot_?vec|(?<![a-z])rx$")
_SAYS_W = re.compile(r"(?i)(?<![a-z])q?w$")


def pose_settings(state: Vector, action: Vector, fps: float, recorded: EpisodeExtrinsics) -> dict[str, Any]:
    """Return the `actions` that suit UMI's, people's or EgoVerse's poses. Other data gets none."""
    names = set(state.names or ())
    if "robot0_eef_rot_axis_angle.0" in names and state.width == action.width:
        return {"convention": "relative_pose", "horizon": 16, "stride": max(1, round(fps / _UMI_RATE))}
    if names.isdisjoint(("left.qw", "right.qw")):
        return {}
    if "head.qw" in names:
        return moves_settings("egocentric", fps)
    if names.isdisjoint(("left.gripper", "right.gripper")):
        return {}
    rig = json.loads(_commonest(recorded)) if recorded else next(iter(CALIBRATIONS))
    return moves_settings("camera_frame", fps) | {"extrinsics": rig}


def moves_settings(convention: str, fps: float) -> dict[str, Any]:
    """Return the `actions` in which people's hands and a robot's line up, with one step for each tick."""
    horizon = max(_SHORTEST_MOVE, min(round(_MOVE_SECONDS * fps), _LONGEST_MOVE))
    return {"convention": convention, "relative": True, "horizon": horizon}


def better_convention(
    state: Vector, action: Vector, fps: float, recorded: EpisodeExtrinsics | None
) -> Iterator[Finding]:
    """Suggest a pose convention for poses that would be trained on as recorded.

    `recorded` is None if the store does not keep the episodes' extrinsics.
    """
    settings = pose_settings(state, action, fps, recorded or {})
    entries = (
        f"{key}: {each if isinstance(each, str) else json.dumps(each)}" for key, each in settings.items()
    )
    convention, remedy = settings.get("convention"), f"`actions: {{{', '.join(entries)}}}`"
    if convention == "relative_pose":
        yield Finding(
            "UMI's poses are in the frame of its calibration tag, which no robot can reproduce, and they are "
            f"trained on as they are. UMI trains on poses relative to the gripper, which is {remedy}.",
            kind="wrong_convention",
            subject="UMI",
        )
    elif convention == "egocentric":
        yield Finding(
            "The poses are in a world frame that differs from one recording to the next, and they are "
            f"trained on as they are. Train on the hands' moves as seen from the head, which is {remedy}.",
            kind="wrong_convention",
            subject="world frame",
        )
    elif convention == "camera_frame":
        assumed = ""
        if recorded is None:
            assumed = f" That assumes EgoVerse's own rig. {legacy.EXTRINSICS_NOT_KEPT}"
        elif not recorded:
            assumed = " The episodes record no extrinsics, so that assumes EgoVerse's own rig."
        yield Finding(
            "The poses are quaternions in each arm's base frame, which people's actions do not line up with. "
            f"Train on their moves as seen from the camera, which is {remedy}.{assumed}"
        )
    elif state.width == action.width and not {"left.qw", "right.qw"}.isdisjoint(state.names or ()):
        yield Finding(
            f"The poses come with neither a head nor a gripper. {legacy.GRIPPERS_NOT_READ}",
            kind="missing_values" if recorded is None else None,
            subject="grippers",
        )


def layout(profiles: list[Profile], arms: Arms, convention: str, state: Vector) -> Iterator[Finding]:
    """Check the pose layout that a robot's convention assumes from the width alone.

    Also check that the actions are target poses, and not increments.
    """
    first = arms.rotation_dimensions[0][0]
    says_so = _SAYS_W if arms.has_quaternions else _SAYS_VECTOR
    if not (state.names and says_so.search(state.names[first])):
        form = "a quaternion that begins with w" if arms.has_quaternions else "a rotation vector in radians"
        is_named = bool(state.keys()[first])
        labels = some(state.label(dimension) for dimension in arms.rotation_dimensions[0])
        yield Finding(
            f"`convention: {convention}` takes each arm for x, y, z, {form}, and a gripper, so the state's "
            f"{'' if is_named else 'dimensions '}{labels} count as a rotation. Joints or Euler angles would "
            "give wrong actions. `state` and `action` choose and order the columns.",
            kind="wrong_convention" if is_named else None,
            subject=labels,
        )
    positions = arms.position_dimensions
    gap = stacked(profiles, "action", "first") - stacked(profiles, "state", "first")
    reach = stacked(profiles, "state", "high") - stacked(profiles, "state", "low")
    gap, reach = (np.median(np.linalg.norm(each[:, positions], axis=1)) for each in (gap, reach))
    if gap > reach / 2:
        yield Finding(
            f"An episode's first action lies {gap:.3g} from its first position, which moves by {reach:.3g} "
            f"in all. So the action is probably a step, or in another frame, where {convention} needs "
            "the pose to reach. Name the state's columns in `action` too, or set `convention: none`.",
            kind="wrong_convention",
            subject="steps",
        )


def quaternion_order(hands: Arms, state: Vector, action: Vector) -> Iterator[Finding]:
    """Find a person's quaternions whose names put w last."""
    head = state.width - hands.width
    lasts = [dimensions[-1] for dimensions in hands.rotation_dimensions]
    places = [(state, head - 1), *((state, head + n) for n in lasts), *((action, n) for n in lasts)]
    if wrong := [each.names[n] for each, n in places if each.names and _SAYS_W.search(each.names[n])]:
        yield Finding(
            f"`convention: egocentric` needs quaternions that begin with w, and these end with it: "
            f"{some(dict.fromkeys(wrong))}. List the columns in that order in `state` and `action`.",
            kind="wrong_convention",
            subject="w last",
        )


def are_two_rigs(one: Matrices, other: Matrices) -> bool:
    """Return whether two sets of extrinsics differ by more than calibration noise."""
    return any(np.abs(np.subtract(one[side], other[side])).max() > _SAME_CAMERA for side in {*one} & {*other})


def other_cameras(
    used: ActionSettings, recorded: EpisodeExtrinsics | None, episodes: Sequence[str]
) -> Iterator[Finding]:
    """Find episodes whose recorded extrinsics differ from `actions.extrinsics`."""
    if not (given := matrices_of(used.extrinsics)):
        return
    if recorded is None:
        yield Finding(f"actions.extrinsics is not checked. {legacy.EXTRINSICS_NOT_KEPT}")
        return
    name, usual = next(iter(CALIBRATIONS.items()))
    without = [each for each in episodes if each not in recorded]
    if recorded and without and are_two_rigs(usual, given):
        yield Finding(
            f"Unlike the rest, {in_words(without)} record no extrinsics. EgoVerse takes `{name}` for those, "
            f"and actions.extrinsics is another. If they come from another rig, set {exclusion(without)}.",
            episodes=without,
            kind="wrong_convention",
            subject="no extrinsics",
        )
    others = {episode: own for episode, own in recorded.items() if are_two_rigs(own, given)}
    if others:
        text = (
            f"actions.extrinsics is not what {in_words(others)} record, so their actions are not as their "
            f"camera sees them. Most of them have `extrinsics: {_commonest(others)}`."
        )
        if len(others) < len(recorded):
            text += f" If the rest are right, give these a dataset of their own: {exclusion(others)}."
        yield Finding(text, episodes=list(others), kind="wrong_convention", subject="extrinsics")


def _commonest(recorded: EpisodeExtrinsics) -> str:
    """Return the most common extrinsics as a setting's value."""
    texts = Counter(
        json.dumps({side: np.round(rows, 4).tolist() for side, rows in own.items()})
        for own in recorded.values()
    )
    return texts.most_common(1)[0][0]
