"""The full-size models with random weights, on generated data, so that nothing is downloaded."""

import gc
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from egopipe.commands.doctor.cases import standalone_set
from egopipe.config.runs import RunConfig
from egopipe.data.store import Store
from egopipe.models.prompts import pack_prompts
from egopipe.training.datasets import TrainingSet
from egopipe.training.trainer import Trainer
from egopipe.training.world import World
from tests.support.stores import random_episodes, write_store

CAMERAS = ("cam_high", "cam_left_wrist", "cam_right_wrist")
QWEN_TOKENS_AND_WIDTH = (20, 1024)
FULL_YAML = yaml.safe_load((Path(__file__).parents[1] / "config/full.yaml").read_text())


@dataclass(frozen=True)
class Case:
    model: dict[str, Any]
    train: dict[str, Any]
    cameras: int
    frame_shape: tuple[int, int] = (168, 224)
    width: int = 14  # of state and action. With bytes for tokens, 14 dimensions make a prompt of about 90.
    horizon: int = 100
    augment: dict[str, Any] = field(default_factory=dict)

    def run(self, model: dict[str, Any] | None = None, **train: Any) -> RunConfig:
        """Return the case's run config. The arguments override the case's own settings."""
        sections = {"model": self.model | (model or {}), "train": self.train | train, "augment": self.augment}
        return RunConfig.model_validate({"datasets": "robot", **sections})

    def dataset(self, scratch: Path, store: Store | None = None) -> TrainingSet:
        return standalone_set(
            "robot", store or self._generated_store(scratch / "store"), scratch, self.horizon
        )

    def _generated_store(self, folder: Path) -> Store:
        """Write a store of noisy colour blocks, which decode about as slowly as a camera's frames."""
        height, width = self.frame_shape
        episodes = random_episodes([120] * 3, CAMERAS[: self.cameras], self.width, (height // 8, width // 8))
        grain = np.random.default_rng(0).integers(0, 8, (height, width, 3), np.uint8)
        for episode in episodes:
            episode.tasks = ("uncap the pen",)
            for camera, frames in episode.images.items():
                episode.images[camera] = frames.repeat(8, axis=1).repeat(8, axis=2) // 2 + grain
        return write_store(folder, episodes, "jpeg")


_PI05 = {"name": "pi05", "size": "base", "weights": "random"}
_HPT = {"name": "hpt", "size": "300m", "pretrained": False}
_COMPILED = {"compile": {"enabled": True}}
_RECIPE = FULL_YAML["runs"]["pi05"]
CASES = {
    "hpt": Case(_HPT, {"batch_size": 64, "ema": None, **_COMPILED}, 1, (360, 640), 20),
    "pi05-one-camera": Case(_PI05, {"batch_size": 16, "ema": None, **_COMPILED}, 1),
    "pi05-three-cameras": Case(_PI05, {"batch_size": 16, "micro_batch": 4, "ema": 0.99, **_COMPILED}, 3),
    "pi05-float8": Case(_PI05, {"batch_size": 16, "ema": None, "precision": "float8"}, 1),
    "pi05-three-cameras-float8": Case(
        _PI05, {"batch_size": 16, "micro_batch": 4, "ema": 0.99, "precision": "float8"}, 3
    ),
    "pi05-24gb": Case(
        _PI05 | {"activation_checkpointing": True},
        {"batch_size": 16, "micro_batch": 4, "ema": None, "optimizer": "adamw8bit"},
        3,
    ),
    "full.yaml": Case(
        _RECIPE["model"] | {"weights": "random"},
        _RECIPE["train"],
        3,
        horizon=FULL_YAML["datasets"]["aloha_pen"]["actions"]["horizon"],
        augment=_RECIPE["augment"],
    ),
}


def assets_for(run: RunConfig, dataset: TrainingSet) -> dict[str, bytes]:
    """Return random prompt embeddings if the model has a text encoder.

    A frozen encoder's states are read from a cache, so random ones cost the same.
    """
    prompts = {task: torch.randn(QWEN_TOKENS_AND_WIDTH) for task in dataset.robot.tasks}
    return pack_prompts(prompts) if getattr(run.model, "text_encoder", None) else {}


def trainer_for(run: RunConfig, dataset: TrainingSet, world: World) -> Trainer:
    return Trainer(run, [dataset], world, load_weights=False, assets=assets_for(run, dataset))


def release_device() -> None:
    """Free one case's compiled code and GPU memory before the next."""
    torch.compiler.reset()
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
