"""Describe a robot's joints and actions, for the limiter that the client and the LeRobot plug-in share."""

from typing import Any

from egopipe.policy.recorded import whole_turns, wrapped_quaternions
from egopipe.policy.robot import Robot


def motion_metadata(robot: Robot) -> dict[str, Any]:
    """Return the server's metadata on joints and actions, with the state in the model's order."""
    recorded, actions = robot.recorded, robot.actions
    origins = dict(zip(actions.delta_dimensions, actions.delta_origins, strict=True))
    # A model of release 0.1 has no targets, but a relative action is a position by definition.
    relative = [origins.get(each) for each in range(robot.action_dim)] if origins else None
    starts = {*wrapped_quaternions(actions, robot.action_dim), *recorded.get("quaternions", ())}
    quaternions = [[*range(start, start + 4)] for start in sorted(starts)]
    return {
        "fps": robot.rate,
        "fps_is_guessed": recorded.get("fps_is_guessed", False),
        "state_dim": robot.state_dim,
        "action_dim": robot.action_dim,
        "state_names": robot.state_names,
        "action_names": robot.action_names,
        **{key: recorded.get(key) for key in ("state_range", "action_range", "action_step", "action_lead")},
        **{key: recorded.get(key) for key in ("state_start", "action_start", "start_orientations")},
        "targets": recorded.get("targets", relative),
        "state_kept": (robot.intake or {}).get("state_kept"),
        "convention": actions.convention,
        "rotations": arms.rotation_dimensions if (arms := robot.space.arms) else quaternions,
        "turns": whole_turns(actions, robot.action_dim),
    }
