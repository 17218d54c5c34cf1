"""The models whose steps are bound by the host, at their default sizes, with random weights."""

from pathlib import Path
from typing import Any

from benchmarks.full_size import Case
from egopipe.commands.doctor.cases import standalone_set
from egopipe.data.store import Store
from egopipe.training.datasets import TrainingSet

SIDE, WIDTH, HORIZON = 128, 4, 16


class WindowedCase(Case):
    """A case whose model may read past frames and actions."""

    def dataset(self, scratch: Path, store: Store | None = None) -> TrainingSet:
        store = store or self._generated_store(scratch / "store")
        return standalone_set("robot", store, scratch, self.horizon, self.run())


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
