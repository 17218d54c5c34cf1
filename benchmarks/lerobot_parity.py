"""Measure how far a LeRobot policy in egopipe differs from stock LeRobot, with equal weights and draws.

The policies are at full size. SmolVLA takes its VLM from the hub.
"""

import copy
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from lerobot.datasets.factory import IMAGENET_STATS, resolve_delta_timestamps
from lerobot.datasets.lerobot_dataset import LeRobotDataset, LeRobotDatasetMetadata
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from torch import Tensor
from torch.utils.data import default_collate

from benchmarks.feeding import argument_parser
from benchmarks.loaders import lerobot_source
from benchmarks.timing import print_table
from egopipe.config.layers import Layer
from egopipe.config.loading import load_config
from egopipe.models.lerobot.diffusion import later_noise
from egopipe.models.lerobot.presets import PRESETS
from egopipe.plan.steps import ensure_needs
from egopipe.policy import Policy
from egopipe.stages.table import open_dag
from egopipe.stages.train.run import training_sets
from egopipe.training.feed import MicroBatch
from egopipe.training.trainer import Trainer
from egopipe.training.world import World

_EPSILON = 1e-6  # which egopipe adds to each spread


def differences(trainer: Trainer, source: Path) -> dict[str, float]:
    """Compare one batch of a store with raw frames of full size, which LeRobot reads from `source` itself.

    Each result is the largest difference, as a fraction of the largest value. The loss and the gradients are
    taken on egopipe's batch, whose last bits differ.
    """
    (dataset,), model = trainer.sets, trainer.model
    config: Any = copy.deepcopy(model.config)
    stock = get_policy_class(config.type)(config).float()
    stock.load_state_dict(model.policy.state_dict())
    before, after = make_pre_post_processors(config, dataset_stats=_statistics(trainer))

    size = trainer.run.train.batch_size
    (loaded,) = dataset.training_loader(dataset.training_ids, batch_size=size, steps=1)
    (ours,) = trainer.feed._with_draws(trainer.feed._split(dataset, size, 1, 0, loaded), 0, 0)
    deltas = resolve_delta_timestamps(config, LeRobotDatasetMetadata("local/source", source))
    recordings = LeRobotDataset("local/source", source, delta_timestamps=deltas, video_backend="pyav")
    firsts = np.cumsum([0, *map(len, dataset.store.episodes)])
    items = [recordings[int(index)] for index in firsts[loaded["episode"]] + loaded["frame"]]
    batch = before(default_collate(items))

    example = ours.example(None)
    own = {"observation.state": example.observation.state, "action": example.actions}
    own |= model.images(example.observation)
    own = {key: values.reshape(batch[key].shape) for key, values in own.items()}
    inputs = max(_distance(values, batch[key]) for key, values in own.items())

    torch.manual_seed(0)
    loss = model([example])[0][0].mean()
    torch.manual_seed(0)
    stock_loss = _stock_loss(stock.train(), batch | own, ours)
    gradients = [_gradients(*each) for each in ((loss, model), (stock_loss, stock))]

    policy = Policy(model.eval(), dataset.robot, torch.device("cpu"), False, 0)
    noise = torch.randn(size, *policy.noise_shape)
    actions = policy.infer_batch([_observation(policy, item) for item in items], noise.numpy())
    stock_actions = after(_stock_chunk(stock.eval(), batch, noise, actions.shape[1]))
    return {
        "batch": inputs,
        "loss": _distance(loss, stock_loss),
        "gradients": _distance(*gradients),
        "actions": _distance(torch.from_numpy(actions), stock_actions),
    }


def _statistics(trainer: Trainer) -> dict[str, Any]:
    """Return egopipe's statistics in LeRobot's layout, so that both sides use the same.

    LeRobot would compute those of the actions over frames, and not over chunks.
    """
    robot = trainer.sets[0].robot
    summaries, spread = robot.normalizer.guarded(), {"std": _EPSILON, "max": _EPSILON}
    statistics = {
        key: {name: values + spread.get(name, 0) for name, values in summary.statistics.items()}
        for key, summary in (("observation.state", summaries.state), ("action", summaries.actions))
        if summary
    }
    return statistics | {f"observation.images.{name}": IMAGENET_STATS for name in robot.cameras}


def _stock_loss(stock: Any, batch: dict[str, Any], ours: MicroBatch) -> Tensor:
    if stock.name == "smolvla":
        return stock(batch, ours.draws["noise"], ours.draws["time"])[0]
    if stock.name == "act":
        return stock(batch)[0]
    with (
        patch("torch.randn", return_value=ours.draws["noise"]),
        patch("torch.randint", return_value=ours.draws["time"]),
    ):
        return stock(batch)[0]


def _stock_chunk(stock: Any, batch: dict[str, Any], noise: Tensor, steps: int) -> Tensor:
    seen = {key: value for key, value in batch.items() if key.startswith("observation")}
    if stock.name == "act":
        return stock.predict_action_chunk(seen)
    if stock.name == "smolvla":
        return stock.predict_action_chunk(seen, noise=noise)
    stock.config.n_action_steps = steps
    if stock.config.n_obs_steps == 1:
        seen["observation.state"] = seen["observation.state"].reshape(len(noise), 1, -1)
    scheduler, generators = stock.diffusion.noise_scheduler, later_noise(noise)
    step = scheduler.step
    with patch.object(scheduler, "step", lambda *given, generator: step(*given, generator=generators)):
        return stock.predict_action_chunk(seen, noise=noise)


def _observation(policy: Policy, item: dict[str, Any]) -> dict[str, Any]:
    frames = len(policy.history)
    states = item["observation.state"].reshape(frames, -1)
    images = {name: item[f"observation.images.{name}"] for name in policy.cameras}
    seen = [
        {
            "state": states[frame].numpy(),
            "images": {
                name: each.reshape(frames, *each.shape[-3:])[frame].numpy() for name, each in images.items()
            },
            "prompt": item["task"],
        }
        for frame in range(frames)
    ]
    return policy.with_past(seen)


def _gradients(loss: Tensor, model: torch.nn.Module) -> Tensor:
    found = torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])
    return torch.cat([each.flatten() for each in found])


def _distance(ours: Tensor, theirs: Tensor) -> float:
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("source", type=Path, nargs="?", help="a LeRobot v3.0 dataset; generated if absent")
    arguments = parser.parse_args()
    source, rows = lerobot_source(arguments.source, arguments.results), []
    dataset = {"source": str(source), "images": {"size": None, "codec": "raw"}}
    for policy, preset in PRESETS.items():
        settings = {"load_vlm_weights": True} if policy == "smolvla" else {}
        model = {"name": "lerobot", "policy": policy, "settings": settings}
        run = {"datasets": "raw", "model": model, "train": {"batch_size": 2}}
        config = {"results": str(arguments.results), "datasets": {"raw": dataset}, "runs": {policy: run}}
        dag = open_dag(load_config([Layer(__name__, config)]))
        ensure_needs(dag.step("train", policy))
        found = differences(
            Trainer(dag.run(policy), training_sets(dag, policy), World(torch.device("cpu"))), source
        )
        rows.append([preset.LABEL, *(f"{each:.0e}" for each in found.values())])
    print_table(["Policy", "Batch", "Loss", "Gradients", "Actions"], rows)


if __name__ == "__main__":
    main()
