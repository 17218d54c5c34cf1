"""Join the batches that several datasets give for one embodiment, so that batch norm treats them alike."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from egopipe.models.interface import Example, Observation


def joined(examples: Sequence[Example]) -> Example:
    """Return one example with the samples of all, in their order."""
    first, *others = examples
    if not others:
        return first
    observations = [each.observation for each in examples]
    starts = [0, *accumulate(len(each.state) for each in observations)]
    images, context = {}, {"task": torch.cat([each.context["task"] for each in observations])}
    for camera in dict.fromkeys(name for each in observations for name in each.images):
        key, like = (
            f"rows/{camera}",
            next(each.images[camera] for each in observations if camera in each.images),
        )
        images[camera] = torch.cat(
            [
                each.images[camera]
                if camera in each.images
                else like.new_zeros(len(each.state), *like.shape[1:])
                for each in observations
            ]
        )
        if any(camera not in each.images or key in each.context for each in observations):
            context[key] = torch.cat(
                [
                    start + _rows(each, key)
                    for start, each in zip(starts, observations, strict=False)
                    if camera in each.images
                ]
            )
    state = torch.cat([each.state for each in observations])
    return Example(
        Observation(first.observation.embodiment, images, state, context),
        torch.cat([each.actions for each in examples]),
        torch.cat([each.action_is_pad for each in examples]),
        {name: torch.cat([each.draws[name] for each in examples]) for name in first.draws},
    )


def _rows(observation: Observation, key: str) -> Tensor:
    """Return the samples that have a camera's frames."""
    rows = observation.context.get(key)
    return torch.arange(len(observation.state), device=observation.state.device) if rows is None else rows
