"""Exports pi0.5 as an openpi PyTorch checkpoint folder."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from egopipe.actions.norm_stats import Summary
from egopipe.actions.normalize import Mode
from egopipe.base.files import write_json
from egopipe.models.exporting import EPSILON, write_tensors
from egopipe.models.pi05.export.exported_model import (
    STOCK_PROMPT_TOKENS,
    ExportedModel,
)
from egopipe.models.pi05.sizes import PUBLISHED_ACTION_WIDTH

# openpi's config `pi05_aloha_pen_uncap`, in the terms of `_description`.
_STOCK_ALOHA = {
    "paligemma_variant": "gemma_2b",
    "tokenizer": "paligemma",
    "action_horizon": 50,
    "max_token_len": STOCK_PROMPT_TOKENS,
    "discrete_state_input": True,
    "num_steps": 10,
    "adapt_to_pi": True,
    "delta_action_mask": [True] * 6 + [False] + [True] * 6,
    "cameras": {
        "base_0_rgb": "cam_high",
        "left_wrist_0_rgb": "cam_left_wrist",
        "right_wrist_0_rgb": "cam_right_wrist",
    },
}
_STOCK_ALOHA_ASSETS = "trossen"


class OpenpiExport(ExportedModel):
    TARGET = "openpi"

    def unsupported(self) -> list[str]:
        reasons = super().unsupported()
        if self.model.action_width > PUBLISHED_ACTION_WIDTH:
            return [
                *reasons,
                f"Its actions have {self.model.action_width} dimensions, and openpi's PyTorch model has "
                f"{PUBLISHED_ACTION_WIDTH}. Export it for LeRobot.",
            ]
        return reasons

    def write(self, folder: Path) -> list[str]:
        self.write_tokenizer(folder)
        description = _description(self)
        is_stock = _STOCK_ALOHA.items() <= description.items()
        # Any other model's statistics lie where no built-in config looks, so none loads it by mistake.
        asset_id = _STOCK_ALOHA_ASSETS if is_stock else f"egopipe_{self.robot.name}"
        mode = self.robot.normalization
        statistics = {key: _as_quantiles(summary, mode) for key, summary in self.statistics().items()}

        write_tensors(folder / "model.safetensors", self.tensors())
        write_json(folder / "config.json", description | {"asset_id": asset_id})
        write_json(folder / "assets" / asset_id / "norm_stats.json", {"norm_stats": statistics})

        notes = [
            f"Serve it in an openpi checkout with: {_command(self.robot.tasks)}"
            if is_stock
            else "No config built into openpi fits it. config.json lists what your TrainConfig must say."
        ]
        if is_stock and len(self.robot.tasks) > 1:
            notes.append(
                f"That prompt is the first of its {len(self.robot.tasks)} tasks. Put in the one to do."
            )
        if mode != "quantile":
            notes.append(f"q01 and q99 make openpi's quantile formula give training's {mode} values.")
        return notes


def _command(tasks: Sequence[str]) -> str:
    """Return the openpi command that serves the export.

    It sets a default prompt, since openpi's ALOHA client sends none. It avoids the config `pi05_aloha`,
    which would reset the robot to another pose.
    """
    prompt = shlex.quote(f"--default-prompt={tasks[0] if tasks else ''}")
    return (
        f"uv run scripts/serve_policy.py {prompt} policy:checkpoint --policy.config=pi05_aloha_pen_uncap "
        "--policy.dir=DIR"
    )


def _description(exported: ExportedModel) -> dict[str, Any]:
    """Describe the model for whoever writes its config, in openpi's names. openpi does not read this."""
    robot, settings = exported.robot, exported.model.settings
    is_base, delta = settings.size == "base", robot.actions.delta_dimensions
    return {
        "pi05": True,
        "paligemma_variant": "gemma_2b" if is_base else f"egopipe_{settings.size}",
        "action_expert_variant": "gemma_300m" if is_base else f"egopipe_{settings.size}",
        "tokenizer": "paligemma" if exported.has_published_tokenizer else "nonstandard",
        "precision": "float32",
        "action_dim": exported.model.action_width,
        "action_horizon": robot.actions.horizon,
        "max_token_len": exported.prompt_tokens(),
        "discrete_state_input": exported.state_in_prompt,
        "num_steps": settings.sampling_steps,
        "adapt_to_pi": robot.space.convention.uses_pi_joints,
        "robot_action_dim": robot.action_dim,
        "delta_action_mask": [each in delta for each in range(delta[-1] + 1)] if delta else None,
        "cameras": {f"{slot}_0_rgb": camera for slot, camera in exported.slots.items()},
    }


def _as_quantiles(summary: Summary, mode: Mode) -> dict[str, list[float]]:
    """Express any normalization as q01 and q99, which are all that openpi reads for pi0.5."""
    statistics = summary.statistics
    if mode == "zscore":
        low, high = summary.mean - summary.std - EPSILON, summary.mean + summary.std
    elif mode == "minmax":
        low, high = statistics["min"], statistics["max"]
    else:
        low, high = statistics["q01"], statistics["q99"]
    written = {"mean": summary.mean, "std": summary.std, "q01": low, "q99": high}
    return {name: values.tolist() for name, values in written.items()}
