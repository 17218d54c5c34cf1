"""Measure whether a policy uses its images, its state and its instruction, by swapping each for another's."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from typing import Any

import numpy as np

from egopipe.config.runs import RunConfig
from egopipe.policy import Policy
from egopipe.stages.evaluate.chunks import Sample, held_out_samples, spread_start_frames
from egopipe.stages.evaluate.scores import absolute_errors
from egopipe.training.datasets import TrainingSet

_MAX_SAMPLES = 128  # their images are all in memory at once
_USED = 1.1  # an input counts as ignored if swapping it raises the error by less than this factor


def reliance(policy: Policy, dataset: TrainingSet, run: RunConfig) -> dict[str, Any]:
    """Return how the error changes for each input that is swapped, with the same frames and noise.

    In `ratio`, each joint's error is divided by that joint's spread, so that units do not matter.
    """
    starts = spread_start_frames([dataset], dataset.held_out_ids, min(run.evaluate.samples, _MAX_SAMPLES))
    with closing(held_out_samples(policy, dataset, starts, run)) as batches:
        # The loader reuses its buffers.
        samples = sorted((deepcopy(each) for batch in batches for each in batch), key=lambda each: each.place)
    if len(samples) < 2:
        return {}
    robot, size = policy.robot, run.train.batch_size // run.train.passes(1)
    recorded, valid = (np.stack([getattr(each, key) for each in samples]) for key in ("recorded", "valid"))

    def joint_errors(observations: Sequence[Mapping[str, Any]]) -> np.ndarray:
        predicted = []
        for start in range(0, len(samples), size):
            own = samples[start : start + size]
            noise, anchors = [each.noise for each in own], np.stack([each.state for each in own])
            predicted.append(policy.infer_batch(observations[start : start + size], noise, anchors=anchors))
        return absolute_errors(np.concatenate(predicted), recorded, robot.space.arms)[valid].mean(axis=0)

    own, donors = [each.observation for each in samples], _donors(samples)
    swaps = {}
    for key, is_read in ("images", policy.cameras), ("state", robot.state_dim):
        if is_read:
            swaps[key] = [_swapped(each, own[donor], key) for each, donor in zip(own, donors, strict=True)]
    if run.model.capabilities.reads_prompt and len(robot.tasks) > 1:
        random = np.random.default_rng(run.evaluate.seed)
        others = ([task for task in robot.tasks if task != each["prompt"]] for each in own)
        prompts = [tasks[random.integers(len(tasks))] for tasks in others]
        swaps["instruction"] = [each | {"prompt": prompt} for each, prompt in zip(own, prompts, strict=True)]

    spreads = absolute_errors(recorded[donors], recorded, robot.space.arms)[valid].mean(axis=0)
    weights = np.divide(1, spreads, out=np.zeros_like(spreads), where=spreads > 0)
    if not weights.any():  # the recorded action never changes, so no input is needed
        return {}
    before, found = joint_errors(own), {}
    for key, observations in swaps.items():
        after = joint_errors(observations)
        ratio = float((after @ weights + 1e-6) / (before @ weights + 1e-6))
        found[key] = {
            "error": float(before.mean()),
            "swapped_error": float(after.mean()),
            "ratio": ratio,
            "ignored": ratio < _USED,
        }
    return found


def _donors(samples: Sequence[Sample]) -> list[int]:
    """Pair each sample with another, which has the same task if possible."""
    by_task: dict[str, list[int]] = {}
    for number, each in enumerate(samples):
        by_task.setdefault(each.observation["prompt"], []).append(number)
    donors, random = list(np.roll(range(len(samples)), len(samples) // 2)), np.random.default_rng(0)
    for numbers in by_task.values():
        # A random cycle, since a fixed shift could pair the same moment of two episodes.
        cycle = random.permutation(numbers)
        for number, donor in zip(cycle, np.roll(cycle, 1), strict=True):
            if number != donor:
                donors[number] = donor
    return [int(each) for each in donors]


def _swapped(observation: Mapping[str, Any], donor: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Return an observation with the donor's `key`, throughout its window."""
    swapped = {**observation, key: donor[key]}
    if "past" in observation:
        swapped["past"] = [
            _swapped(*pair, key) for pair in zip(observation["past"], donor["past"], strict=True)
        ]
    return swapped
