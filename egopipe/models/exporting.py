"""Helpers that all exporters share: safetensors files, statistics, and LeRobot's processor steps."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from egopipe.actions.norm_stats import Summary
from egopipe.base.errors import EgopipeError
from egopipe.base.files import write_json

if TYPE_CHECKING:
    from egopipe.policy.robot import Robot

EPSILON = 1e-6  # what training and openpi add to each spread, and LeRobot does not
LEROBOT_MODES = {"quantile": "QUANTILES", "zscore": "MEAN_STD", "minmax": "MIN_MAX"}
_LEROBOT_FEATURES = {"state": "observation.state", "actions": "action"}

Steps = dict[str, dict[str, Any]]  # each step's settings, in order, under its name in LeRobot's registry


def write_tensors(file: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a safetensors file with the permissions of an ordinary new file."""
    file.touch()
    usual_mode = file.stat().st_mode
    try:
        save_file({name: each.contiguous() for name, each in tensors.items()}, file, {"format": "pt"})
    except SafetensorError as error:
        size = sum(each.nbytes for each in tensors.values()) / 1e9
        raise EgopipeError(f"Cannot write {file.name}: {error}. It needs {size:.2g} GB of disk.") from error
    file.chmod(usual_mode)  # safetensors leaves it readable by its owner alone


def statistics_in_use(robot: "Robot") -> dict[str, Summary]:
    """Return the statistics that training normalized with, under `state` (if any) and `actions`."""
    summaries = robot.normalizer.guarded().summaries
    return {key: each.map_statistics(_without_single_step) for key, each in summaries.items()}


def lerobot_statistics(robot: "Robot") -> dict[str, Tensor]:
    """Return the statistics under LeRobot's names, with training's epsilon added to each upper end."""
    tensors = {}
    for key, summary in statistics_in_use(robot).items():
        for name in ("mean", "std", "q01", "q99", "min", "max"):
            if name in summary.statistics:
                values = summary.statistics[name] + (EPSILON if name in ("std", "q99", "max") else 0)
                tensors[f"{_LEROBOT_FEATURES[key]}.{name}"] = torch.tensor(values, dtype=torch.float32)
    return tensors


def write_processors(folder: Path, before: Steps, after: Steps, statistics: Mapping[str, Tensor]) -> None:
    """Write the steps that LeRobot runs before and after a policy."""
    for name, steps in (("policy_preprocessor", before), ("policy_postprocessor", after)):
        entries = []
        for position, (step, settings) in enumerate(steps.items()):
            entry: dict[str, Any] = {"registry_name": step, "config": settings}
            if "norm_map" in settings:
                entry["state_file"] = f"{name}_step_{position}_{step}.safetensors"
                write_tensors(folder / entry["state_file"], statistics)
            entries.append(entry)
        write_json(folder / f"{name}.json", {"name": name, "steps": entries})


def _without_single_step(values: np.ndarray) -> np.ndarray:
    return values[0] if values.shape[:-1] == (1,) else values
