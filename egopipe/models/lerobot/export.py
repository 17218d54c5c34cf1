"""Exports a LeRobot policy as a `pretrained_model` folder, which LeRobot loads without egopipe."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import draccus
import torch
from lerobot.configs import PreTrainedConfig

from egopipe.base.files import write_json
from egopipe.base.replanning import default_execute
from egopipe.models.exporting import (
    LEROBOT_MODES,
    Steps,
    lerobot_statistics,
    statistics_in_use,
    write_processors,
    write_tensors,
)
from egopipe.models.lerobot.model import IMAGENET, IMAGES, LeRobotModel

if TYPE_CHECKING:
    from egopipe.policy.robot import Robot

# These keep their defaults. Without them, LeRobot 0.6 loads the export too.
_SINCE_0_7 = ("dtype", "optimizer_fused", "trust_remote_code")


@dataclass(frozen=True)
class StockExport:
    model: LeRobotModel
    robot: "Robot"

    def unsupported(self) -> list[str]:
        per_step = statistics_in_use(self.robot)["actions"].mean.ndim > 1
        reasons, _ = self.model.settings.exporters["lerobot"].limits(self.robot.actions, per_step)
        if not self.robot.state_dim:
            reasons.append("It has no state, which stock LeRobot needs. Use --format lerobot-plugin.")
        if len({tuple(size) for size in self.robot.cameras.values()}) > 1:
            reasons.append(
                "Its cameras differ in size, and LeRobot has no step that scales each. Use --format "
                "lerobot-plugin."
            )
        return reasons

    def nonstandard(self) -> list[str]:
        if Path(self._config().get("vlm_model_name", "?")).expanduser().is_dir():
            return ["model.settings.vlm_model_name is a folder of this machine, which config.json must name"]
        return []

    def write(self, folder: Path) -> list[str]:
        config, statistics = self._config(), lerobot_statistics(self.robot)
        for camera in self.robot.cameras if self.model.normalizes_images else ():
            for name, values in IMAGENET.items():
                statistics[f"{IMAGES}{camera}.{name}"] = torch.tensor(values)[:, None, None]
        write_json(folder / "config.json", config)
        write_tensors(folder / "model.safetensors", self.model.policy.float().state_dict())
        after: Steps = {
            "unnormalizer_processor": {
                "features": config["output_features"],
                "norm_map": config["normalization_mapping"],
            },
            "device_processor": {"device": "cpu"},
        }
        write_processors(folder, self._steps_before(config), after, statistics)
        return []

    def _config(self) -> dict[str, Any]:
        config = draccus.encode(self.model.config, PreTrainedConfig)
        config["normalization_mapping"] |= dict.fromkeys(
            ("STATE", "ACTION"), LEROBOT_MODES[self.robot.normalization]
        )
        if self.model.settings.settings.get("n_action_steps") is None:
            config["n_action_steps"] = default_execute(self.robot.actions.horizon)
        for key in _SINCE_0_7:
            config.pop(key, None)
        return config | {"device": None}  # so that LeRobot chooses one

    def _steps_before(self, config: dict[str, Any]) -> Steps:
        steps: Steps = {"rename_observations_processor": {"rename_map": {}}, "to_batch_processor": {}}
        if self.model.settings.policy == "smolvla":
            steps["smolvla_new_line_processor"] = {}
            steps["tokenizer_processor"] = {
                "tokenizer_name": config["vlm_model_name"],
                "max_length": config["tokenizer_max_length"],
                "padding_side": "right",
                "padding": config["pad_language_to"],
            }
        steps["device_processor"] = {"device": "cpu"}  # LeRobot's scripts put their own device here
        # ACT would take the camera's full frames without complaint, though it never saw that size.
        if size := next(iter(self.robot.cameras.values()), None):
            steps["image_crop_resize_processor"] = {"resize_size": tuple(size)}
        steps["normalizer_processor"] = {
            "features": config["input_features"] | config["output_features"],
            "norm_map": config["normalization_mapping"],
        }
        return steps
