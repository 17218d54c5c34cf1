"""A stand-in for a person who does Meta-World's tasks while wearing a headset.

The expert still drives the gripper, which moves the objects. But the robot is not drawn, and a hand follows
its fingertips. The constants below are the gap between this person and the robot. They were fixed before any
model was trained, and the manual's figures hold only for them.
"""

from functools import partial
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from egopipe.sim.headset import write_episode
from egopipe.sim.metaworld import MetaWorld
from egopipe.sim.mujoco_camera import CameraRenderer
from egopipe.sim.suite import View

_FPS, _STEPS_A_FRAME = 60, 2  # 120 steps a second, which is 1.5 times the robot's speed
_STEPS_AFTER_SUCCESS = 16  # a person finishes the move before stopping the recording
_LIGHT = 0.7
_SIDE, _FIELD_OF_VIEW, _GAZE = 256, 34.0, 6.6  # pixels; degrees; degrees to the right of the robot's camera
# Metres and degrees on each axis: the deviation between episodes, and the amplitude within one.
_HEAD_PLACE, _HEAD_TURN = (0.02, 0.01), (1.0, 0.5)
_WRIST_TURN = 5.0, 3.0
_JOINT_DRIFT, _SWAY_HZ = (0.003, 0.002), (0.5, 2.0)
_JOINT_JITTER, _HEAD_JITTER = 0.002, (0.001, 0.1)  # deviations of the tracking, anew in each frame
_SKIN = np.array([0.87, 0.64, 0.52, 1], np.float32)
_HIDDEN = 5  # a group of geoms and sites that is not drawn

# A right hand that pinches from above, in metres from the middle between its two fingertips.
_HAND = {
    "Hand": (0.02, 0.02, 0.15),
    "ThumbKnuckle": (0.02, -0.025, 0.09),
    "IndexFingerKnuckle": (0, 0.035, 0.075),
    "MiddleFingerKnuckle": (-0.02, 0.04, 0.08),
    "RingFingerKnuckle": (-0.037, 0.04, 0.088),
    "LittleFingerKnuckle": (-0.05, 0.037, 0.1),
    "MiddleFingerTip": (-0.025, 0.015, 0.05),
    "RingFingerTip": (-0.042, 0.015, 0.06),
    "LittleFingerTip": (-0.055, 0.017, 0.075),
}
_FINGERS = ("Thumb", "IndexFinger", "MiddleFinger", "RingFinger", "LittleFinger")
_BONES = [("Hand", f"{finger}Knuckle", 0.016) for finger in _FINGERS]  # each with its radius
_BONES += [(f"{finger}Knuckle", f"{finger}Tip", 0.009) for finger in _FINGERS]


def record(environment: MetaWorld, seed: int, instruction: str, file: Path) -> bool:
    """Do the task and write the headset's files, or return False if the expert fails."""
    if not (states := _expert_states(environment)):
        return False
    model, data = environment.env.model, environment.env.data
    random, times = np.random.default_rng(seed), np.arange(len(states)) / _FPS
    heads = _head_poses(data.camera("corner2"), random, times)
    wrists = Rotation.from_rotvec(_wandering(random, times, *_WRIST_TURN), degrees=True)
    _change_the_scene(model)
    renderer = CameraRenderer(model, f"{environment.setup.task}, by a person", _SIDE, stock=False)
    frames, hands = [], []
    for state, head, wrist in zip(states, heads, wrists.as_matrix(), strict=True):
        data.qpos[:] = state
        mujoco.mj_fwdPosition(model, data)
        camera = data.camera("corner2")
        camera.xpos, camera.xmat = head[:3, 3], (head[:3, :3] * (1, -1, -1)).ravel()  # y up and z back
        hands.append(_joints(data, wrist))
        whole = View(0, 0, _SIDE, _SIDE, _SIDE, _SIDE)
        frames.append(renderer.render(data, "corner2", whole, add_geoms=partial(_draw_hand, hands[-1])))
    focal_length = _SIDE / 2 / np.tan(np.radians(_FIELD_OF_VIEW / 2))
    write_episode(file, frames, _tracked(heads, hands, random, times), focal_length, _FPS, instruction)
    return True


def _expert_states(environment: MetaWorld) -> list[np.ndarray]:
    """Return the joint positions of the whole scene in each frame, or none if the expert fails."""
    env, end = environment.env, environment.max_steps
    states: list[np.ndarray] = []
    env.max_path_length = end + _STEPS_AFTER_SUCCESS
    has_succeeded = False
    while len(states) < end:
        states.append(env.data.qpos.copy())
        if environment.step(environment.expert_action()).success and not has_succeeded:
            has_succeeded, end = True, len(states) + _STEPS_AFTER_SUCCESS
    return states[::_STEPS_A_FRAME] if has_succeeded else []


def _wandering(random: np.random.Generator, times: np.ndarray, deviation: float, sway: float) -> np.ndarray:
    """Return (frames, 3) values that have an offset for the episode, and sway around it."""
    phases = 2 * np.pi * (random.uniform(*_SWAY_HZ, 3) * times[:, None] + random.random(3))
    return random.normal(0, deviation, 3) + sway * np.sin(phases)


def _matrices(positions: np.ndarray, rotations: Rotation | None = None) -> np.ndarray:
    matrices = np.tile(np.eye(4), (*positions.shape[:-1], 1, 1))
    matrices[..., :3, 3] = positions
    if rotations is not None:
        matrices[..., :3, :3] = rotations.as_matrix()
    return matrices


def _head_poses(camera: Any, random: np.random.Generator, times: np.ndarray) -> np.ndarray:
    """Return the poses of a head near the robot's camera, with x right, y down and z forward."""
    upright = Rotation.from_matrix(camera.xmat.reshape(3, 3) * (-1, 1, -1))  # it is mounted upside down
    gaze = upright * Rotation.from_euler("y", _GAZE, degrees=True)
    turns = Rotation.from_rotvec(_wandering(random, times, *_HEAD_TURN), degrees=True)
    return _matrices(camera.xpos + _wandering(random, times, *_HEAD_PLACE), gaze * turns)


def _change_the_scene(model: Any) -> None:
    """Hide the robot, dim the lights, and give the camera the headset's lens."""
    is_robot = model.body_rootid == model.body("base").id
    model.geom_group[is_robot[model.geom_bodyid]] = _HIDDEN
    model.site_group[is_robot[model.site_bodyid]] = _HIDDEN
    for light in (model.light_diffuse, model.vis.headlight.diffuse, model.vis.headlight.ambient):
        light *= _LIGHT
    model.camera("corner2").fovy = _FIELD_OF_VIEW


def _joints(data: Any, wrist: np.ndarray) -> dict[str, np.ndarray]:
    """Return the positions of a hand's joints, with its thumb and index finger at the gripper's tips."""
    thumb, index = (data.site(f"{side}EndEffector").xpos.copy() for side in ("right", "left"))
    joints = {name: (thumb + index) / 2 + wrist @ place for name, place in _HAND.items()}
    return joints | {"ThumbTip": thumb, "IndexFingerTip": index}


def _draw_hand(joints: dict[str, np.ndarray], scene: Any) -> None:
    capsule = mujoco.mjtGeom.mjGEOM_CAPSULE
    for start, end, radius in _BONES:
        geom = scene.geoms[scene.ngeom]
        mujoco.mjv_initGeom(geom, capsule, np.zeros(3), np.zeros(3), np.zeros(9), _SKIN)
        mujoco.mjv_connector(geom, capsule, radius, joints[start], joints[end])
        scene.ngeom += 1


def _tracked(
    heads: np.ndarray, hands: list[dict[str, np.ndarray]], random: np.random.Generator, times: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the poses as a headset reports them: with errors, and in a world frame of the episode's own."""
    shape = len(times), 3
    shifts, turns = (random.normal(0, deviation, shape) for deviation in _HEAD_JITTER)
    poses = {"camera": heads @ _matrices(shifts, Rotation.from_rotvec(turns, degrees=True))}
    drift = _wandering(random, times, *_JOINT_DRIFT)
    for name in hands[0]:
        path = np.array([hand[name] for hand in hands])
        poses[f"right{name}"] = _matrices(path + drift + random.normal(0, _JOINT_JITTER, shape))
    y_up = Rotation.from_euler("xy", [-90, random.uniform(0, 360)], degrees=True)
    world = _matrices(random.uniform(-2, 2, 3), y_up)
    return {name: world @ own for name, own in poses.items()}
