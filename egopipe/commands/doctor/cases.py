"""Define the small trainings that `doctor --gpu` compares, and generate their data."""

import json
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from egopipe.config.datasets import DatasetConfig
from egopipe.config.models import BUILT_IN, model_class
from egopipe.config.runs import RunConfig
from egopipe.data.split import held_out_of
from egopipe.data.store import Store, open_store
from egopipe.data.store.manifest import Manifest, write_manifest
from egopipe.data.store.writing import EpisodeWriter, episode_path
from egopipe.training.datasets import TrainingSet, training_set

_FRAMES, _HEIGHT, _WIDTH, _JOINTS = 24, 48, 64, 4
# Dropout is off, since each kind of device draws different random numbers.
_MODELS = {name: small for name in BUILT_IN if (small := model_class(name).DOCTOR_SETTINGS) is not None}
_AUGMENT = {"brightness": 0.3, "contrast": 0.3, "hue": 0.1, "crop_scale": (0.8, 1), "rotation": 5, "shift": 2}
_LEROBOT: dict[str, dict[str, Any]] = {
    "act": {
        "dim_model": 64,
        "dim_feedforward": 128,
        "n_heads": 4,
        "n_encoder_layers": 1,
        "n_vae_encoder_layers": 1,
    },
    "diffusion": {"down_dims": [32, 64], "crop_shape": [40, 56], "drop_n_last_frames": 1},
}


@dataclass(frozen=True)
class Case:
    """One small training: a model, and the settings whose code paths it tests."""

    model: str
    way: str
    train: dict[str, Any]
    model_settings: dict[str, Any] = field(default_factory=dict)
    augment: dict[str, Any] = field(default_factory=dict)
    draws_on_device: bool = (
        False  # as dropout does. Then only that device's plain steps can be the reference.
    )

    def run(self, is_reference: bool = False) -> RunConfig:
        """Return the case's run config. The reference runs in float32, uncompiled."""
        train = {
            "batch_size": 8,
            "lr": 1e-3,
            "warmup_steps": 0,
            "clip": 0.1,
            "optimizer": "adamw",
            "threads": 1,
        }
        train |= {"ema": 0.9, "weight_decay": 1e-10} | self.train
        if is_reference:
            train |= {"precision": "float32", "compile": {"enabled": False}}
            train |= {"optimizer": "adamw"} if train["optimizer"] == "adamw8bit" else {}
        model = {"name": self.model, **_MODELS.get(self.model, {}), **self.model_settings}
        sections = {"model": model, "train": train} | ({"augment": self.augment} if self.augment else {})
        return RunConfig.model_validate({"datasets": "generated", **sections})


def cases(
    has_bfloat16: bool, can_compile: bool, has_torchao: bool = False, has_float8: bool = False
) -> list[Case]:
    """Return the cases to compare. Together they use every fast path that the device has."""
    fast = "bfloat16" if has_bfloat16 else "float32"
    chosen = [
        Case(model, "plain float32", {"precision": "float32", "fast_paths": False}) for model in _MODELS
    ]
    chosen += [Case(model, "float32", {"precision": "float32", "weight_decay": 0.1}) for model in _MODELS]
    chosen += [Case(model, "bfloat16", {"precision": "bfloat16"}) for model in _MODELS if has_bfloat16]
    chosen += [
        Case("pi05", f"{fast}, LoRA", {"precision": fast}, {"mode": "lora"}),
        Case("hpt", "float16", {"precision": "float16"}),
        Case("compact", f"{fast}, Muon", {"precision": fast, "optimizer": "muon"}),
        Case("compact", "dropout and augmentation", {"optimizer": "muon"}, {"dropout": 0.1}, _AUGMENT, True),
    ]
    chosen += [lerobot_case(policy) for policy in _LEROBOT if find_spec("lerobot") and find_spec("diffusers")]
    if has_torchao and has_bfloat16:
        chosen.append(Case("pi05", "bfloat16, 8-bit AdamW", {"precision": fast, "optimizer": "adamw8bit"}))
    if has_torchao and has_float8 and can_compile:
        chosen.append(Case("pi05", "float8, two passes, compiled", {"precision": "float8", "accumulate": 2}))
    split = {"precision": fast, "accumulate": 2, "compile": {"enabled": can_compile}}
    way = f"{fast}, two passes, compiled" if can_compile else f"{fast}, two passes"
    return [
        *chosen,
        Case("pi05", f"{way}, recomputed", split, {"activation_checkpointing": True}),
        Case("hpt", way, split),
    ]


def lerobot_case(policy: str, **settings: Any) -> Case:
    """Return a small ACT or Diffusion Policy, which needs no download."""
    settings = _LEROBOT[policy] | {"pretrained_backbone_weights": None} | settings
    train = {"optimizer": "adam" if policy == "diffusion" else "adamw"}
    return Case("lerobot", policy, train, {"policy": policy, "settings": settings}, draws_on_device=True)


def generated_set(folder: Path, run: RunConfig | None = None) -> TrainingSet:
    """Write a store of random blocks of colour, from two cameras."""
    generator, records = np.random.default_rng(0), []
    for number in map(str, range(3)):
        with EpisodeWriter(folder, episode_path(number, "0"), _FRAMES) as writer:
            for camera in "top", "wrist":
                blocks = generator.integers(0, 256, (_FRAMES, _HEIGHT // 8, _WIDTH // 8, 3), np.uint8)
                frames = blocks.repeat(8, axis=1).repeat(8, axis=2)
                writer.add_camera(camera, (frame.tobytes() for frame in frames), _HEIGHT, _WIDTH, "raw")
            state, action = generator.normal(size=(2, _FRAMES, _JOINTS)).astype(np.float32)
            records.append(writer.commit(number, 10.0, state, action, ("lift the block",), None, None))
    write_manifest(folder / "manifest.json", Manifest(episodes=records, generated=True))
    return standalone_set("generated", open_store(folder), folder, 8, run)


def standalone_set(
    name: str, store: Store, scratch: Path, horizon: int, run: RunConfig | None = None
) -> TrainingSet:
    """Make a training set without the pipeline, normalized by NumPy's statistics of single frames.

    Without a `run`, it suits any model that sees one frame and predicts `horizon` steps.
    """
    by_key = {}
    for key, column in ("state", "state"), ("actions", "action"):
        rows = np.concatenate([getattr(episode, column) for episode in store.episodes])
        low, high = np.quantile(rows, [0.01, 0.99], axis=0).tolist()
        by_key[key] = {"mean": rows.mean(0).tolist(), "std": rows.std(0).tolist(), "q01": low, "q99": high}
        by_key[key] |= {"min": rows.min(0).tolist(), "max": rows.max(0).tolist()}
    statistics = scratch / "norm_stats.json"
    statistics.write_text(json.dumps({"norm_stats": by_key}))
    settings = DatasetConfig.model_validate({"source": str(store.path), "actions": {"horizon": horizon}})
    run = run or RunConfig.model_validate({"datasets": name, "model": {"name": "hpt"}})
    held_out = held_out_of([episode.id for episode in store.episodes], settings)
    return training_set(name, settings, store, statistics, run, held_out)
