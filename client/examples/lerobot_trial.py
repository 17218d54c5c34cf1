"""One trial on a LeRobot robot, with a policy that was trained on that robot's recordings."""

from typing import Any

from egopipe_client import Client


def run_trial(robot: Any, client: Client, seconds: float, task: str | None = None) -> None:
    """Run the policy on a connected robot for `seconds`. Afterwards, call `client.end_episode(success)`."""
    about = client.metadata
    for _ in client.ticks(round(seconds * client.fps)):
        seen = robot.get_observation()
        action = client.step(
            {
                "state": [seen[joint] for joint in about["state_names"] or ()],
                "images": {camera: seen[camera] for camera in about["image_sizes"] if camera in seen},
                "prompt": task,
            }
        )
        robot.send_action(dict(zip(about["action_names"], action.tolist(), strict=True)))
