"""One trial on a LeRobot robot, with a policy that was trained on that robot's recordings."""

from collections.abc import Collection, Sequence
from typing import Any

from egopipe_client import Client, ClientError


def run_trial(robot: Any, client: Client, seconds: float, task: str | None = None) -> None:
    """Run the policy on a connected robot for `seconds`. Afterwards, call `client.end_episode(success)`."""
    about = client.metadata
    measured = robots_names(about["state_names"], about["state_dim"], robot.observation_features)
    commanded = robots_names(about["action_names"], about["action_dim"], robot.action_features)
    for _ in client.ticks(round(seconds * client.fps)):
        seen = robot.get_observation()
        action = client.step(
            {
                "state": [seen[joint] for joint in measured],
                "images": {camera: seen[camera] for camera in about["image_sizes"] if camera in seen},
                "prompt": task,
            }
        )
        robot.send_action(dict(zip(commanded, action.tolist(), strict=True)))


def robots_names(recorded: Sequence[str] | None, width: int, features: Collection[str]) -> list[str]:
    """Return the robot's name for each recorded joint. `send_action` would pass over any other name."""
    names = [name if name in features else f"{name}.pos" for name in recorded or ()]
    if len(names) != width or not set(names) <= set(features):
        raise ClientError(
            f"The model's joints are {recorded or 'unnamed'}, and the robot has {list(features)}. Train on "
            "this robot's recordings, or map the joints in a loop of your own."
        )
    return names
