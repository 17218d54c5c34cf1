"""A small value model: from what the policy saw, how soon and how surely it went on to succeed.

It learns from outcomes alone. A network can recognize an episode and recall how it ended, so each attempt is
scored by a network that trained only on the others.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from egopipe.base import console
from egopipe.base.devices import cpu_has_bfloat16, has_bfloat16
from egopipe.config.training import TrainSettings
from egopipe.data.loaders.windows import WindowLoader
from egopipe.data.store import StoredEpisode
from egopipe.images import letterbox, to_unit_float
from egopipe.models.compact.model import GatedBlock
from egopipe.models.compact.settings import TRAIN, CompactSettings
from egopipe.models.compact.vision import KeypointEncoder, encoded_width
from egopipe.models.interface import PolicyModel
from egopipe.training.credit import Segment, discount_for, segments_of
from egopipe.training.datasets import TrainingSet
from egopipe.training.optimizer import Optimizer
from egopipe.training.world import World, seed_global_generators

LEAST_ATTEMPTS = 10  # with fewer, a network would tell nothing of the attempts that it has not seen
_FOLDS = 2
_SIDE, _WIDTH, _BATCH = 96, 64, 64
_EPOCHS, _MOST_STEPS = 4, 600


class ValueModel(nn.Module):
    """Maps a batch of a `WindowLoader` to the logit of its discounted success."""

    def __init__(self, dataset: TrainingSet, cameras: Sequence[str], tasks: Sequence[str]) -> None:
        super().__init__()
        self._dataset, self._cameras = dataset, cameras
        self._tasks = {task: row for row, task in enumerate(tasks)}
        self._settings = settings = CompactSettings(channels=24, keypoints=16, vision_depth=1)
        self._side = min(_SIDE, settings.side_for([dataset.robot.embodiment]))
        inputs = dataset.robot.space.model_state_dim + len(cameras) * encoded_width(settings)
        self.encoders = nn.ModuleList(KeypointEncoder(settings, len(tasks)) for _ in cameras)
        self.first, self.last = nn.Linear(inputs, _WIDTH), nn.Linear(_WIDTH, 1)
        self.task_table = nn.Parameter(torch.zeros(len(tasks), _WIDTH))
        self.trunk = nn.Sequential(GatedBlock(_WIDTH, 0), GatedBlock(_WIDTH, 0))
        nn.init.normal_(self.first.weight, std=3 / max(1, inputs) ** 0.5)
        nn.init.zeros_(self.last.weight)

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        device, robot, most = self.task_table.device, self._dataset.robot, self._settings.shift
        task = torch.tensor([self._tasks[each] for each in batch["task"]], device=device)
        state = batch.get("state", np.zeros((len(task), 0), np.float32))
        parts = [torch.from_numpy(robot.normalizer.state(robot.space.encode_state(state))).to(device)]
        shift = torch.randint(-most, most + 1, (2,)).to(device) if self.training else None
        with torch.autocast(device.type, torch.bfloat16, has_bfloat16(device) or cpu_has_bfloat16(device)):
            for camera, encoder in zip(self._cameras, self.encoders, strict=True):
                images = to_unit_float(torch.from_numpy(batch["images"][camera]).to(device))
                parts.append(encoder(letterbox(images.permute(0, 3, 1, 2), self._side), task, shift).float())
        inputs = torch.cat(parts, dim=1)
        if self.training:
            inputs = inputs + self._settings.input_noise * torch.randn_like(inputs)
        return self.last(self.trunk(self.first(inputs) + functional.embedding(task, self.task_table)))[:, 0]

    def outer_layers(self) -> list[nn.Module]:
        return [layer for name, layer in self.named_modules() if name.endswith(("patches", "scores", "last"))]

    def lr_overrides(self) -> dict[str, float]:
        return {}


def estimate_values(dataset: TrainingSet, device: torch.device) -> dict[str, np.ndarray]:
    """Return the value of each frame of the training attempts, or nothing if they are too few to tell."""
    segments = [
        each for episode in dataset.training_episodes if episode.is_attempt for each in segments_of(episode)
    ]
    episodes = {each.episode.id: each.episode for each in segments}
    scored = {id_: _frames_to_score(dataset, each) for id_, each in episodes.items()}
    scored = {id_: mask for id_, mask in scored.items() if mask.any()}
    if len(scored) < LEAST_ATTEMPTS or not any(each.succeeded for each in segments):
        return {}
    returns = _returns(segments)
    values = {id_: np.full(len(each), np.nan, np.float32) for id_, each in episodes.items()}
    # Dealt in this order, the folds have equal parts of each task's successes and failures.
    ranked = sorted(scored, key=lambda id_: (episodes[id_].tasks, bool(episodes[id_].succeeded)))
    cameras = sorted({camera for each in episodes.values() for camera in each.cameras})
    tasks = sorted({task for each in episodes.values() for task in each.tasks or [""]})

    def loader(ids: Sequence[str], **options: Any) -> WindowLoader:
        return WindowLoader(
            dataset.store, episodes=ids, cameras=cameras, keep=lambda each: scored[each.id], **options
        )

    def places(batch: Mapping[str, Any]) -> list[tuple[str, int]]:
        ids = (dataset.store.episodes[number].id for number in batch["episode"])
        return list(zip(ids, batch["frame"].tolist(), strict=True))

    frames = sum(int(mask.sum()) for mask in scored.values())
    steps = min(_MOST_STEPS, 1 + _EPOCHS * frames // (_FOLDS * _BATCH))
    settings = TrainSettings(**TRAIN | {"steps": steps, "warmup_steps": min(20, steps // 2)})
    threads = None if device.type == "cuda" else 1
    with console.progress(f"value model of {dataset.robot.name}", _FOLDS * steps, "steps") as advance:
        for fold in range(_FOLDS):
            seed_global_generators(fold, device)
            model = ValueModel(dataset, cameras, tasks).to(device)
            optimizer = Optimizer(cast(PolicyModel, model), settings, World(device), {})
            others = [id_ for number, id_ in enumerate(ranked) if number % _FOLDS != fold]
            with closing(iter(loader(others, batch_size=_BATCH, steps=steps, threads=threads))) as batches:
                for step, batch in enumerate(batches):
                    targets = torch.tensor(
                        [returns[id_][frame] for id_, frame in places(batch)], device=device
                    )
                    functional.binary_cross_entropy_with_logits(model(batch), targets).backward()
                    optimizer.update(step)
                    advance()
            model.eval()
            with torch.no_grad():
                for batch in loader(ranked[fold::_FOLDS], batch_size=2 * _BATCH, threads=threads):
                    for (id_, frame), value in zip(
                        places(batch), model(batch).sigmoid().tolist(), strict=True
                    ):
                        values[id_][frame] = value
    return _calibrated(values, returns, dataset.robot.name)


def _returns(segments: Sequence[Segment]) -> dict[str, np.ndarray]:
    """Return each episode's discounted success by frame."""
    discount = discount_for(segments)
    returns = {each.episode.id: np.zeros(len(each.episode), np.float32) for each in segments}
    for each in segments:
        returns[each.episode.id][each.frames] = each.returns(discount)
    return returns


def _frames_to_score(dataset: TrainingSet, episode: StoredEpisode) -> np.ndarray:
    """Mark the frames that the value model sees: the policy's, and at most four for each chunk's length."""
    is_seen = np.zeros(len(episode), bool)
    for segment in segments_of(episode):
        is_seen[segment.frames] = True
    if (usable := dataset.usable_frames(episode)) is not None:
        is_seen &= usable
    frames = np.flatnonzero(is_seen)
    _, firsts = np.unique(frames // max(1, dataset.robot.actions.frames // 4), return_index=True)
    return np.isin(np.arange(len(episode)), frames[firsts])


def _calibrated(
    values: Mapping[str, np.ndarray], returns: Mapping[str, np.ndarray], name: str
) -> dict[str, np.ndarray]:
    """Shrink the estimates to what they tell of the returns, and fill in the frames between them.

    So a network that has learned nothing gives a constant, and not noise that would pass for advantages.
    """
    estimates, real = (np.concatenate([each[id_] for id_ in values]) for each in (values, returns))
    estimates, real = estimates[np.isfinite(estimates)], real[np.isfinite(estimates)]
    centred = estimates - estimates.mean()
    slope = np.clip(np.mean(centred * real) / max(1e-12, centred.var()), 0, 1)
    explained = 1 - (real - slope * centred).var() / max(1e-12, real.var())
    console.notice(
        f"{name}: on attempts that it has not seen, the value model explains {explained:.0%} of the returns."
    )
    calibrated = {}
    for id_, own in values.items():
        known = np.flatnonzero(np.isfinite(own))
        filled = (
            np.interp(np.arange(len(own)), known, own[known])
            if len(known)
            else np.full(len(own), estimates.mean())
        )
        calibrated[id_] = (real.mean() + slope * (filled - estimates.mean())).astype(np.float32)
    return calibrated
