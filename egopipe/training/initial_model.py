"""Build the model that a run starts from, and load its starting weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.config.cameras import Cameras
from egopipe.config.runs import RunConfig
from egopipe.models.interface import PolicyModel
from egopipe.policy.model_file import ModelFile, read_model_file
from egopipe.policy.robot import Robot
from egopipe.training import transfer
from egopipe.training.datasets import TrainingSet
from egopipe.training.feed import RandomStream, stream_seed
from egopipe.training.world import seed_global_generators

_NAMES_SHOWN = 4


def prompts_of(sets: Sequence[TrainingSet]) -> list[str]:
    """Return the distinct tasks of the datasets, with "" for an episode that has none."""
    episodes = (episode for dataset in sets for episode in dataset.store.episodes)
    return sorted({task for episode in episodes for task in episode.tasks or [""]})


def fetch_assets(run: RunConfig, sets: Sequence[TrainingSet]) -> Mapping[str, bytes]:
    """Return the files that the model needs besides its weights, such as a tokenizer."""
    return run.model.pretrained_parts().fetch_assets(prompts_of(sets))


def random_model(
    run: RunConfig, robots: Sequence[Robot], assets: Mapping[str, bytes], device: torch.device
) -> PolicyModel:
    """Build the model on `device`, with initial weights that follow from the run's seed."""
    seed_global_generators(stream_seed(run.train.seed, RandomStream.WEIGHTS), device)
    with device:
        return run.model.build([robot.embodiment for robot in robots], assets)


def load_starting_weights(run: RunConfig, model: PolicyModel, robots: Sequence[Robot]) -> None:
    """Load the weights of the model file in `init_from`, or else the model's own pretrained ones."""
    if run.init_from is None:
        run.model.pretrained_parts().load_weights(model)
        return
    path = Path(run.init_from).expanduser()
    source = read_model_file(path)
    given, own = model.remap_state_dict(source.weights(), source.assets), model.state_dict()
    pairs, accounts = transfer.pairs_of(robots, source.robots), []
    is_one_model = source.settings.model.name == run.model.name
    if is_one_model and model.body_parts() and transfer.are_other_bodies(pairs, source.robots):
        if any(pair.robot.cameras and not pair.start.cameras for pair in pairs):
            run.model.pretrained_parts().load_weights(model)  # for the encoders that start anew
        with torch.device("meta"):
            earlier = source.settings.model.build([each.embodiment for each in source.robots], source.assets)
        given = transfer.carried_over(given, earlier, model, pairs)
        accounts = [transfer.account(earlier, model, pair) for pair in pairs]
    lacking = [name for name in own if name not in given and not model.is_adapter(name)]
    misfits = [name for name in given if name not in own or given[name].shape != own[name].shape]
    if lacking or misfits:
        names = ", ".join([*misfits, *lacking][:_NAMES_SHOWN])
        raise InputError(
            f"{path} does not fit this run's model: {len(lacking)} tensors are missing and {len(misfits)} "
            f"are unexpected or of another shape, such as {names}. Give the run the same `model` settings"
            f"{'' if model.body_parts() else ' and the same kind of robot'}, or remove init_from."
        )
    run.model.check_start(source.settings.model, path)
    model.load_state_dict(given, strict=False)
    console.notice("\n  ".join([f"Starting from the weights of {path}.", *accounts]))
    if not accounts:
        _warn_of_moved_cameras(run, robots, source, path)


def _warn_of_moved_cameras(run: RunConfig, robots: Sequence[Robot], source: ModelFile, path: Path) -> None:
    before, now = _camera_places(source.settings, source.robots), _camera_places(run, robots)
    for (dataset, camera), place in now.items():
        # If the dataset was renamed, match by the camera's name alone.
        earlier = before.get((dataset, camera)) or next(
            (was for (_, name), was in before.items() if name == camera), place
        )
        if earlier != place:
            console.warn(
                f"{camera} fed {earlier} in {path}, and feeds {place} in this run, so it starts from another "
                "camera's weights. Set the dataset's camera_roles to keep it in its place."
            )


def _camera_places(run: RunConfig, robots: Sequence[Robot]) -> dict[tuple[str, str], str]:
    """Return the model input that each (dataset, camera) feeds."""
    places = run.model.camera_places([Cameras(list(robot.cameras), robot.roles) for robot in robots])
    return {
        (robot.name, camera): place
        for robot, own in zip(robots, places, strict=True)
        for camera, place in own.items()
    }


@torch.no_grad()
def randomize_zero_layers(model: PolicyModel) -> None:
    """Give zero-initialized layers small random weights, for checks that compare gradients.

    A layer of zeros passes no gradient back, which would leave all layers before it unchecked.
    """
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad and weight.ndim > 1 and not weight.any():
            weight.copy_(0.02 * torch.randn(weight.shape, generator=generator))


def freeze_in_bfloat16(model: PolicyModel) -> None:
    """Cast frozen weights to bfloat16. They need no float32 master copy, so this halves their memory."""
    for weight in model.parameters():
        if not weight.requires_grad:
            weight.data = weight.data.bfloat16()


def announce(model: PolicyModel, run: RunConfig, robots: Sequence[Robot], state_bytes: int) -> None:
    """Tell the user what trains, the memory that it takes on each device, and which cameras it reads."""
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    total = sum(weight.numel() for weight in model.parameters())
    console.notice(
        f"{run.model.label}: {trainable:,} of {total:,} parameters train. Weights, gradients and "
        f"optimizer take about {state_bytes / 1e9:.2f} GB a device, before activations."
    )
    for robot in robots:
        if roles := [f"{name} ({robot.role(name)})" for name in robot.cameras]:
            console.notice(f"Cameras of {robot.name}: {', '.join(roles)}. camera_roles sets their roles.")
        if robot.hides_state:
            console.notice(
                f"The state of {robot.name} is hidden from the model, so that it learns to look. If the "
                "cameras miss something that the state tells, such as a force, set train.state: shown."
            )
        if unused := sorted(set(robot.cameras) - set(model.cameras(robot.name))):
            console.warn(f"The model does not read these cameras of {robot.name}: {', '.join(unused)}.")
