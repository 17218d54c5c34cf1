"""Datasets with a split, and a stand-in for a policy whose actions a test chooses."""

import numpy as np

from egopipe.config.runs import RunConfig
from egopipe.training.datasets import TrainingSet
from tests.support.models import make_robot
from tests.support.stores import write_store


def split_set(folder, episodes, held_out, name="arm", **actions):
    first = episodes[0]
    robot = make_robot(
        name,
        actions,
        0 if first.state is None else first.state.shape[1],
        first.action.shape[1],
        cameras={camera: frames.shape[1:3] for each in episodes for camera, frames in each.images.items()},
        fps=first.fps,
    )
    ids = {episode.id for episode in episodes}
    return TrainingSet(write_store(folder, episodes), robot, 1.0, ids - set(held_out), set(held_out))


def run_with(**evaluate):
    return RunConfig(datasets="arm", model={"name": "hpt"}, train={"batch_size": 5}, evaluate=evaluate)


class ScriptedPolicy:
    """A policy whose `act` maps a state and its noise to anything that broadcasts to a chunk."""

    def __init__(self, robot, act):
        self.robot, self.cameras, self._act = robot, tuple(robot.cameras), act
        self.noise_shape = (robot.space.ticks, robot.action_dim)
        self.seen = []

    def infer_batch(self, observations, noise):
        self.seen += [
            each | {"images": {name: frame.copy() for name, frame in each["images"].items()}, "noise": own}
            for each, own in zip(observations, noise, strict=True)
        ]
        chunks = [self._act(each["state"], own) for each, own in zip(observations, noise, strict=True)]
        return np.stack([np.broadcast_to(chunk, self.noise_shape) for chunk in chunks]).astype(np.float32)
