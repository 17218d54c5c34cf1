"""Derive the action settings that suit some recordings from their states and actions."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from egopipe.actions import ActionSpace
from egopipe.actions.joint_poses import ArmPoses
from egopipe.actions.joints import GRIPPERS
from egopipe.actions.matching import UnmatchedJoints, kinematics_of
from egopipe.actions.naming import Vector, measured
from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings
from egopipe.config.dimensions import spans
from egopipe.config.urdf import UrdfSettings
from egopipe.data.checks.actions import grippers
from egopipe.data.checks.angles import wrapping
from egopipe.data.checks.kinematics import gripper_ends, likely_unit, may_be_percent
from egopipe.data.checks.poses import moves_settings, pose_settings
from egopipe.data.checks.profile import Profile, profile_of
from egopipe.data.sources.edits.slices import shape_of
from egopipe.data.sources.episode import Table

_CHUNK_SECONDS, _SHORTEST_CHUNK, _LONGEST_CHUNK = 1.6, 8, 50
_NEARER = 0.7  # an action is a target if it is at most this many of its stds from its joint
_PARKED = 0.05  # or, if it hardly moves, within this fraction of the other actions' std
_POSE_REASONS = {
    "relative_pose": "UMI's poses mean something only relative to the gripper",
    "egocentric": "a person's hands, as seen from the head",
    "camera_frame": "a robot's poses as seen from its camera, which line up with people's",
}
_MOVES = "moves from where each hand is, which are alike for people and robots"
CHECK = "CHECK: "  # begins the reason for a guess


class Choice(NamedTuple):
    """A setting's value, and why it was chosen."""

    value: Any
    reason: str = ""


def are_targets(gap: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Return which actions are targets, given each one's RMS distance from its joint, and its std."""
    return gap <= np.maximum(_NEARER * spread, _PARKED * np.quantile(spread, 0.75))


class _Summary:
    """What one pass over the tables keeps. They must all have actions, and the same widths."""

    def __init__(self, tables: Iterable[tuple[str, Table]]) -> None:
        self.profiles: list[Profile] = []
        self.extrinsics = {}
        for episode, table in tables:
            assert table.action is not None
            if not self.profiles:
                self._begin(table)
            self.profiles.append(profile_of(episode, table, frozenset()))
            if table.extrinsics:
                self.extrinsics[episode] = table.extrinsics
            action = table.action.astype(np.float64)
            self._sums[:2] += action.sum(axis=0), np.square(action).sum(axis=0)
            if table.state is not None:
                gaps = action[:, list(self.pairs)] - table.state[:, list(self.pairs.values())]
                self._sums[2, list(self.pairs)] += np.square(gaps).sum(axis=0)

    def _begin(self, table: Table) -> None:
        self.state, self.action = (Vector(*shape_of(table, what)) for what in ("state", "action"))
        by_name = measured(self.action, self.state)
        self.pairs = {ours: theirs for ours, theirs in enumerate(by_name) if theirs is not None}
        self.is_by_position = not self.pairs
        if self.is_by_position:
            self.pairs = {each: each for each in range(min(self.state.width, self.action.width))}
        self._sums = np.zeros((3, self.action.width))  # the actions, their squares, and their squared gaps

    def targets(self) -> list[int]:
        """Return the action's dimensions that are targets of the state's joints, but for grippers."""
        mean, square, gap = self._sums / sum(each.length for each in self.profiles)
        spread = np.sqrt(np.maximum(0, square - mean**2))
        follows = are_targets(np.sqrt(gap), spread)
        # A gripper's target says open or closed, whatever the width of what it holds.
        joints = [each for each in self.pairs if "grip" not in self.action.label(each).lower()]
        moving = [each for each in joints if spread[each] > _PARKED * spread[joints].max()]
        # Among steps or velocities, one that happens to be near a joint is no target.
        if 2 * follows[moving].sum() <= len(moving):
            return []
        return [each for each in joints if follows[each]]


def propose_actions(
    tables: Iterable[tuple[str, Table]], urdf: UrdfSettings | None = None
) -> dict[str, Choice]:
    """Return the keys of a dataset's `actions`, given each episode's id and table. Joints use the `urdf`."""
    summary = _Summary(tables)
    if chosen := _for_poses(summary):
        return chosen
    if urdf:
        return _for_a_urdf(summary, urdf)
    return {"horizon": _horizon(summary.profiles), **_for_joints(summary)}


def _horizon(profiles: list[Profile]) -> Choice:
    fps, usual = profiles[0].fps, int(np.median([each.length for each in profiles]))
    steps = max(_SHORTEST_CHUNK, min(round(_CHUNK_SECONDS * fps), _LONGEST_CHUNK, usual // 2))
    return Choice(steps, f"{steps / fps:.2g} s ahead, too far to guess without looking")


def _for_joints(summary: _Summary) -> dict[str, Choice]:
    chosen, targets = {}, summary.targets()
    if _is_aloha(summary):
        chosen["convention"] = Choice("aloha", "these are ALOHA's joints, which pi0.5 knows in openpi's form")
        targets = [each for each in targets if each < 14 and each not in GRIPPERS]
    if not targets:
        return chosen | {"delta": Choice(None, "the actions are not targets of the state's joints")}
    chosen["delta"] = Choice(
        spans(targets), "these are targets of joints, and so are learnt as moves from there"
    )
    if summary.is_by_position and any(summary.action.keys()) and any(summary.state.keys()):
        chosen["delta_from"] = Choice(
            "position", "their names differ from the state's, but their values agree"
        )
    in_state, in_action = (wrapping(summary.profiles, what) for what in ("state", "action"))
    found = {each: in_action.get(each) or in_state.get(summary.pairs[each]) for each in targets}
    if angles := {f"action[{each}]": wraps[0] for each, wraps in found.items() if wraps}:
        chosen["wrap"] = Choice(angles, "these angles jump by a whole turn")
    return chosen


def _is_aloha(summary: _Summary) -> bool:
    """Return whether the joints have ALOHA's names and order, and its grippers' range."""
    state, action = summary.state, summary.action
    if not (action.names and {state.width, action.width} <= {14, 16}):
        return False
    if not all("waist" in action.names[n] and "forearm_roll" in action.names[n + 3] for n in (0, 7)):
        return False
    space = ActionSpace(ActionSettings(convention="aloha"), state.width, action.width)
    return not any(grippers(summary.profiles, space))


def _for_poses(summary: _Summary) -> dict[str, Choice]:
    settings = pose_settings(summary.state, summary.action, summary.profiles[0].fps, summary.extrinsics)
    rig = "as the episodes record it" if summary.extrinsics else f"{CHECK}this assumes EgoVerse's own rig"
    return with_reasons(settings, rig, summary.profiles[0].fps)


def with_reasons(settings: dict[str, Any], rig: str, fps: float) -> dict[str, Choice]:
    """Give each of a pose convention's settings its reason. `rig` is that of the extrinsics."""
    reasons = {"convention": _POSE_REASONS.get(settings.get("convention", ""), ""), "extrinsics": rig}
    if settings.get("relative"):
        reasons |= {"relative": _MOVES, "horizon": f"{settings['horizon'] / fps:.2g} s ahead"}
    return {key: Choice(value, reasons.get(key, "as its authors train")) for key, value in settings.items()}


def guessed_camera(centre: np.ndarray, reach: float) -> dict[str, list[float]]:
    """Return a camera that looks from behind an arm and above it at the centre of its work."""
    ahead = np.arctan2(centre[1], centre[0])
    head = centre + reach * np.array([-np.cos(ahead), -np.sin(ahead), 1])
    return {"at": (head.round(2) + 0).tolist(), "looks_at": (centre.round(2) + 0).tolist()}


def _for_a_urdf(summary: _Summary, urdf: UrdfSettings) -> dict[str, Choice]:
    """Choose poses for a robot that records joints."""
    profiles, vectors = summary.profiles, (summary.state, summary.action)
    try:
        unit = likely_unit(profiles, kinematics_of(urdf, *vectors, ["right"]))
    except UnmatchedJoints as error:
        raise InputError(f"{error} init takes actions.urdf.joints as --joints A,B,C.") from None
    kinematics = kinematics_of(urdf.model_copy(update={"unit": unit}), *vectors, ["right"])
    converter, cameras = ArmPoses(kinematics, None), {}
    states = np.vstack([each.state.middle for each in profiles if each.state])
    for arm, chain in zip(converter.arms, converter.chains, strict=True):
        centre = chain.poses(converter.positions(arm, states, "state"))[:, :3].mean(axis=0)
        cameras[arm.side] = guessed_camera(centre, chain.reach)
    guess = f"{CHECK}a guess. Measure where the camera is and looks, in metres in the URDF's base frame"
    of_unit = ""
    if may_be_percent(profiles, kinematics):
        of_unit = f"{CHECK}the unit is percent if LeRobot recorded without use_degrees"
    settings = moves_settings("camera_frame", profiles[0].fps) | {"extrinsics": cameras}
    return with_reasons(settings, guess, profiles[0].fps) | {
        "urdf": Choice(urdf.model_dump(mode="json", exclude_defaults=True) | {"unit": unit}, of_unit),
        "gripper_range": Choice(
            gripper_ends(profiles, kinematics), f"{CHECK}the closed value must come first"
        ),
    }
