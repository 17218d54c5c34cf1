"""The models whose steps are bound by the host, at their default sizes, with random weights."""

from pathlib import Path
from typing import Any

from benchmarks import full_size
from benchmarks.full_size import Case
from egopipe.commands.doctor.cases import standalone_set
from egopipe.config.runs import RunConfig
from egopipe.data.store import Store
from egopipe.training.datasets import TrainingSet
from egopipe.training.trainer import Trainer
from egopipe.training.world import World

SIDE, WIDTH, HORIZON = 128, 4, 16


class WindowedCase(Case):
    """A case whose model may read past frames and actions."""

    def dataset(self, scratch: Path, store: Store | None = None) -> TrainingSet:
        store = store or self._generated_store(scratch / "store")
        return standalone_set("robot", store, scratch, self.horizon, self.run())


def trainer_for(run: RunConfig, dataset: TrainingSet, world: World) -> Trainer:
    """Return a trainer for a small or a full-size case. The small ones make their own assets offline."""
    if run.model.name in ("compact", "lerobot"):
        return Trainer(run, [dataset], world, load_weights=False)
    return full_size.trainer_for(run, dataset, world)


def settling_steps(trainer: Trainer) -> int:
    """Return the steps after which graphs are recorded, and frames that stay on the device are all there."""
    frames = sum(len(episode) for dataset in trainer.sets for episode in dataset.training_episodes)
    return 10 + 2 * frames // trainer.run.train.batch_size if trainer.fast_paths.resident_frames else 4


def lerobot(policy: str, batch_size: int, side: int = SIDE, horizon: int = HORIZON, **settings: Any) -> Case:
    model = {"name": "lerobot", "policy": policy, "settings": settings}
    return WindowedCase(model, {"batch_size": batch_size}, 1, (side, side), WIDTH, horizon)


SMALL_CASES = {
    "compact": WindowedCase({"name": "compact"}, {"batch_size": 128}, 1, (SIDE, SIDE), WIDTH, 32),
    **{
        f"{policy}-{batch_size}": lerobot(policy, batch_size, pretrained_backbone_weights=None)
        for policy in ("act", "diffusion")
        for batch_size in (8, 64)
    },
}
