"""A folder for LeRobot's `--policy.path`, from which the package lerobot_policy_egopipe runs any model."""

from pathlib import Path

from egopipe.base.files import write_json
from egopipe.commands.export.local_paths import write_shared_model
from egopipe.models.exporting import Steps, write_processors
from egopipe.policy.model_file import TrainedModel

# egopipe scales and normalizes by itself. LeRobot's tools need these steps, which they configure.
_BEFORE: Steps = {
    "rename_observations_processor": {"rename_map": {}},
    "to_batch_processor": {},
    "device_processor": {"device": "cpu"},
}
_AFTER: Steps = {"device_processor": {"device": "cpu"}}


def write_plugin_folder(trained: TrainedModel, folder: Path) -> list[str]:
    """Write the model file, config and processors that LeRobot loads. Returns notes for the user."""
    robot = trained.robot
    config = {
        "type": "egopipe",
        "dataset": robot.name,
        "ema": trained.ema,
        "state_names": robot.state_names,
        "action_names": robot.action_names,
        "push_to_hub": False,
    }
    write_shared_model(trained.file, trained.content, folder)
    write_json(folder / "config.json", config)
    write_processors(folder, _BEFORE, _AFTER, {})
    return [
        "LeRobot loads it once egopipe and its packages client and lerobot_plugin are installed there. Give "
        f"lerobot-rollout --fps={robot.rate:g} --policy.path=DIR"
    ]
