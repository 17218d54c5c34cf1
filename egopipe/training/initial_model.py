"""The model that a run starts from."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path

import torch

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.config.runs import RunConfig
from egopipe.models.interface import PolicyModel
from egopipe.models.registry import build_model
from egopipe.policy.model_file import read_model_file
from egopipe.policy.robot import Robot
from egopipe.training.streams import Stream, seed_global_generators, stream_seed

_NAMES_SHOWN = 4


def fetch_assets(run: RunConfig, robots: Sequence[Robot]) -> Mapping[str, bytes]:
    prompts = sorted({task for robot in robots for task in robot.tasks or [""]})
    return import_module(f"egopipe.models.{run.model.name}.weights").fetch_assets(run.model, prompts)


def random_model(
    run: RunConfig, robots: Sequence[Robot], assets: Mapping[str, bytes], device: torch.device
) -> PolicyModel:
    seed_global_generators(stream_seed(run.train.seed, Stream.WEIGHTS), device)
    with device:
        return build_model(run.model, [robot.embodiment for robot in robots], assets)


def load_starting_weights(run: RunConfig, model: PolicyModel) -> None:
    if run.init_from is None:
        import_module(f"egopipe.models.{run.model.name}.weights").load_weights(run.model, model)
        return
    path = Path(run.init_from).expanduser()
    given, own = read_model_file(path).weights(), model.state_dict()
    # Fresh adapters on top of a full model are what LoRA fine-tuning starts from.
    lacking = [name for name in own if name not in given and not model.is_adapter(name)]
    misfits = [name for name in given if name not in own or given[name].shape != own[name].shape]
    if lacking or misfits:
        names = ", ".join([*misfits, *lacking][:_NAMES_SHOWN])
        raise InputError(
            f"{path} does not fit this run's model: {len(lacking)} tensors are missing and {len(misfits)} "
            f"are unexpected or of another shape, such as {names}. Give the run the same `model` settings "
            "and the same kind of robot, or remove init_from."
        )
    model.load_state_dict(given, strict=False)
    console.notice(f"Starting from the weights of {path}.")


def freeze_in_bfloat16(model: PolicyModel) -> None:
    """Frozen weights need no float32 master copy."""
    for weight in model.parameters():
        if not weight.requires_grad:
            weight.data = weight.data.bfloat16()


def describe(model: PolicyModel, run: RunConfig, bfloat16: bool, shards: int) -> str:
    """Parameter counts, and the memory that the weights and their optimizer take on each device."""
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    frozen = sum(weight.numel() for weight in model.parameters()) - trainable
    float32_copies = 5 if run.train.ema else 4  # weight, gradient, two moments and the moving average
    gigabytes = (trainable * 4 * float32_copies + frozen * (2 if bfloat16 else 4)) / shards / 1e9
    return (
        f"{run.model.name} {run.model.size}: {trainable:,} of {trainable + frozen:,} parameters train. "
        f"Weights, gradients and optimizer take about {gigabytes:.2f} GB a device, before activations."
    )
