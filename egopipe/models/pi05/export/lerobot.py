"""Exports pi0.5 as a LeRobot `pretrained_model` folder, with the processor steps before and after it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from egopipe.base.files import write_json
from egopipe.base.replanning import default_execute
from egopipe.images import stored_size
from egopipe.models.exporting import LEROBOT_MODES, Steps, lerobot_statistics, write_processors, write_tensors
from egopipe.models.pi05.export.exported_model import ExportedModel
from egopipe.models.pi05.published_layout import TABLE_AS_EMBEDDING, TABLE_AS_HEAD
from egopipe.models.pi05.settings import PUBLISHED_TOKENIZER
from egopipe.models.pi05.sizes import PUBLISHED_ACTION_WIDTH

if TYPE_CHECKING:
    from egopipe.policy.robot import Robot


class LeRobotExport(ExportedModel):
    TARGET = "lerobot"

    def unsupported(self) -> list[str]:
        reasons = super().unsupported()
        robot = self.robot
        if len(_frame_sizes(self)) > 1:
            reasons.append(
                "Its cameras differ in size, and LeRobot has no step that scales each. Use --format "
                "lerobot-plugin."
            )
        if not robot.state_dim:
            return [*reasons, "It has no state, and LeRobot's pi0.5 needs one. Export it for openpi."]
        if robot.actions.delta and robot.state_dim < robot.action_dim:
            return [
                *reasons,
                f"It has delta actions with {robot.action_dim} dimensions and a state with "
                f"{robot.state_dim}, and LeRobot needs a state at least as wide. Export it for openpi.",
            ]
        return reasons

    def write(self, folder: Path) -> list[str]:
        self.write_tokenizer(folder)
        config, statistics = _config(self), lerobot_statistics(self.robot)
        tensors = self.tensors()
        # LeRobot holds the token table twice, and fills both from whichever copy it reads last.
        tensors[TABLE_AS_EMBEDDING] = tensors[TABLE_AS_HEAD].clone()
        write_tensors(folder / "model.safetensors", {f"model.{name}": each for name, each in tensors.items()})
        write_json(folder / "config.json", config)
        write_processors(folder, _steps_before(self, config), _steps_after(config), statistics)

        notes = []
        if self.robot.actions.delta:
            notes.append(
                "Its actions are relative, so select_action predicts a chunk for every tick. To be faster, "
                "postprocess whole chunks (predict_action_chunk, or --inference.type=rtc)."
            )
        if self.model.max_delay:
            notes.append(
                "It has a max_delay, so it needs LeRobot 0.7, and takes --inference.rtc.mode=trained."
            )
        return notes


def _frame_sizes(exported: ExportedModel) -> set[tuple[int, int]]:
    """Return the sizes to which training shrank the cameras' frames."""
    cameras, side = exported.robot.cameras, exported.model.image_size
    return {stored_size(*cameras[camera], side) for camera in exported.slots.values()}


def _config(exported: ExportedModel) -> dict[str, Any]:
    robot, model = exported.robot, exported.model
    # Stock LeRobot refuses an unknown variant. Given a known one, it would continue with random weights.
    is_base, small = model.settings.size == "base", f"egopipe_{model.settings.size}"
    mode = LEROBOT_MODES[robot.normalization]
    names, absolute = _action_names(robot)
    cameras = {
        f"observation.images.{camera}": {"type": "VISUAL", "shape": [3, *robot.cameras[camera]]}
        for camera in exported.slots.values()
    }
    # LeRobot 0.6 refuses this key, so it is written only where it matters.
    delay = {"rtc_training_max_delay": model.max_delay} if model.max_delay else {}
    return {
        "type": "pi05",
        "paligemma_variant": "gemma_2b" if is_base else small,
        "action_expert_variant": "gemma_300m" if is_base else small,
        "dtype": "float32",
        # LeRobot feeds the cameras in this order, which is that of the slots.
        "input_features": cameras | {"observation.state": {"type": "STATE", "shape": [robot.state_dim]}},
        "output_features": {"action": {"type": "ACTION", "shape": [robot.action_dim]}},
        "normalization_mapping": {"VISUAL": "IDENTITY", "STATE": mode, "ACTION": mode},
        "image_resolution": [model.image_size, model.image_size],
        "chunk_size": robot.actions.horizon,
        # `select_action` adds each relative step to the latest state, which is right only for the first.
        "n_action_steps": 1 if robot.actions.delta else default_execute(robot.actions.horizon),
        "max_state_dim": max(PUBLISHED_ACTION_WIDTH, robot.state_dim),
        "max_action_dim": model.action_width,
        "num_inference_steps": model.settings.sampling_steps,
        "tokenizer_max_length": exported.prompt_tokens(),
        "use_relative_actions": bool(robot.actions.delta),
        "action_feature_names": names,
        "relative_exclude_joints": absolute,
        "push_to_hub": False,
        **delay,
    }


def _action_names(robot: "Robot") -> tuple[list[str], list[str]]:
    """Return the names of all action dimensions, and of those that LeRobot must keep absolute.

    LeRobot matches excluded names as case-insensitive substrings, so `joint_1` would also exclude
    `joint_10`. Where that would happen, the dimensions get numbered names.
    """
    delta = robot.actions.delta_dimensions
    names = list(robot.space.names(None, tuple(robot.action_names or ()))[1])
    absolute = [each for each in range(robot.action_dim) if delta and each not in delta]
    misleading = any(names[kept].lower() in names[each].lower() for kept in absolute for each in delta)
    if misleading:
        names = [f"action_{each:04}" for each in range(robot.action_dim)]
    return names, [names[each] for each in absolute]


def _steps_before(exported: ExportedModel, config: dict[str, Any]) -> Steps:
    (size,) = _frame_sizes(exported)
    return {
        "rename_observations_processor": {"rename_map": {}},
        "to_batch_processor": {},
        "relative_actions_processor": {
            "enabled": config["use_relative_actions"],
            "exclude_joints": config["relative_exclude_joints"],
            "action_names": config["action_feature_names"],
        },
        "normalizer_processor": {
            "features": config["input_features"] | config["output_features"],
            "norm_map": config["normalization_mapping"],
        },
        "pi05_prepare_state_tokenizer_processor_step": {},
        "tokenizer_processor": {
            # Without a name LeRobot asks for a tokenizer, and does not take the wrong one.
            "tokenizer_name": PUBLISHED_TOKENIZER if exported.has_published_tokenizer else None,
            "max_length": config["tokenizer_max_length"],
            "padding_side": "right",
            "padding": "max_length",
        },
        "device_processor": {"device": "cpu"},  # LeRobot's scripts put their own device here
        # This step antialiases, as training did. LeRobot's pi0.5 would shrink the frames without that.
        "image_crop_resize_processor": {"resize_size": size},
    }


def _steps_after(config: dict[str, Any]) -> Steps:
    return {
        "unnormalizer_processor": {
            "features": config["output_features"],
            "norm_map": config["normalization_mapping"],
        },
        "absolute_actions_processor": {"enabled": config["use_relative_actions"]},
        "device_processor": {"device": "cpu"},
    }
