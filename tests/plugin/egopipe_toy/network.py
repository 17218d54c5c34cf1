"""The toy model's network. It draws no random numbers, and samples without noise."""

import torch
from torch import nn

from egopipe import PolicyModel


class Toy(PolicyModel):
    def __init__(self, embodiments):
        super().__init__()
        (self.robot,) = embodiments
        inputs = 2 * (self.robot.state_dim + 3 * len(self.robot.cameras))
        self.linear = nn.Linear(inputs, self.robot.horizon * self.robot.action_dim)

    def cameras(self, embodiment):
        return self.robot.cameras

    def forward(self, examples):
        errors = (self.predict(each.observation) - each.actions for each in examples)
        return [error.float().square().mean(dim=(1, 2)) for error in errors], None

    def sample_actions(self, observation, noise):
        return self.predict(observation)

    def predict(self, observation):
        colours = [observation.images[camera].mean(dim=(3, 4)) for camera in self.robot.cameras]
        features = torch.cat([observation.state, *colours], dim=2).flatten(1)
        return self.linear(features).unflatten(1, (self.robot.horizon, -1))
