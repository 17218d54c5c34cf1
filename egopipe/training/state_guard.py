"""Decide whether a model is shown a dataset's state.

Where actions are steps or velocities, the state gives away the recorded path. A policy then learns to go on
along that path without looking, and fails once it is off it. Where actions are targets, it needs the state.
"""

import re
from collections.abc import Collection

import numpy as np

from egopipe.actions.retargeting import best_correlations
from egopipe.base.errors import InputError
from egopipe.base.text import some
from egopipe.data.store import Store
from egopipe.policy.robot import Robot

_MOST_EPISODES = 200
_LEAST_CORRELATION = 0.5  # of a step with the change that it causes
_TARGET_CORRELATION = 0.9  # of a target with its joint
_TOUCH = re.compile(r"(?i)(?<![a-z])(force|wrench|tactile)")


def hides_state(choice: str, robot: Robot, store: Store, ids: Collection[str]) -> bool:
    """Resolve `train.state` for one dataset, whose training episodes are `ids`."""
    if choice == "shown" or not robot.state_dim:
        return False
    if choice == "hidden":
        if not robot.cameras:
            raise InputError(
                f"train.state is hidden, and {robot.name} has no camera, so the model would see nothing. "
                "Set it to auto, which shows such a dataset's state."
            )
        return True
    # A wrist camera alone does not show where the arm is.
    sees_the_arm = any(
        robot.role(camera) != "wrist" and camera not in robot.sometimes_absent for camera in robot.cameras
    )
    is_anchored = robot.actions.delta or robot.actions.convention != "none"
    if not sees_the_arm or is_anchored or not _actions_are_steps(store, ids):
        return False
    if felt := [name for name in robot.state_names or () if _TOUCH.search(name)]:
        raise InputError(
            f"The actions of {robot.name} are steps, so train.state: auto would hide its state to make the "
            f"model look. But no camera sees {some(felt)}. If the task needs that, set the run's "
            "`train: {state: shown}`, best with nothing else in the dataset's `state`. Otherwise set "
            "`train: {state: hidden}`."
        )
    return True


def _actions_are_steps(store: Store, ids: Collection[str]) -> bool:
    """Return whether most action dimensions follow the state's change, and are no targets for the state."""
    episodes = [episode for episode in store.episodes if episode.id in ids and len(episode) > 1]
    if not episodes:
        return False
    tables = [
        (np.asarray(episode.state, np.float64), np.asarray(episode.action, np.float64))
        for episode in episodes[:: 1 + len(episodes) // _MOST_EPISODES]
    ]
    actions = np.vstack([action[:-1] for _, action in tables])
    actions = actions[:, np.ptp(actions, axis=0) > 0]
    with_state = best_correlations(actions, np.vstack([state[:-1] for state, _ in tables]))
    with_change = best_correlations(actions, np.vstack([np.diff(state, axis=0) for state, _ in tables]))
    # In a single task the steps depend on the place too, though less closely than targets do.
    may_be_targets = with_state >= np.maximum(with_change, _TARGET_CORRELATION)
    are_steps = (with_change > _LEAST_CORRELATION) & ~may_be_targets
    return bool(2 * are_steps.sum() > len(are_steps))
