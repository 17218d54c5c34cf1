"""A small chaotic Gymnasium environment. Tests copy this file into a project, as a user would write one."""

import os
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

STEPS = 23


class Swirl(gymnasium.Env):
    """An environment whose course depends on the last bit of every action.

    It reuses its arrays, and draws global random numbers.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(
        self, render_mode=None, width=8, says="is_success", fault=None, renders_log=None, marked=False
    ):
        self.marked = marked  # whether an image shows which way up it is
        self.render_mode, self.says, self.fault, self.renders_log = render_mode, says, fault, renders_log
        self.action_space = Box(-0.01, 0.01, (2,))
        self.image = np.zeros((8, width, 3), np.uint8)
        views = Dict(front=Box(0, 255, self.image.shape, np.uint8), side=Box(0, 255, (3, 8, 8), np.uint8))
        self.observation_space = Dict(x=Box(0, 1, (1,)), y=Box(0, 1, (1,)), pixels=views)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        np.random.seed(seed)
        self.place, self.steps, self.length = self.np_random.random(2), 0, self.np_random.integers(5, 30)
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        if self.fault == "raises":
            raise RuntimeError("the arm fell off")
        if self.fault == "dies":
            os._exit(7)
        jolt = np.random.default_rng().random() if self.fault == "unseeded" else np.random.random()
        self.place[:] = (7 * self.place + 1e4 * action.astype(float) + jolt) % 1
        reward = np.nan if self.fault == "nan" else self.place[0] - 0.2
        info = {self.says: self.place[1] > 0.95}
        return self.observe(), reward, self.steps == self.length, False, info

    def observe(self):
        self.image[:] = 55 + 200 * self.place[[0, 1, 0]]  # never black, which a client refuses
        if self.marked:
            self.image[1, -2] = 0
        side = np.full((3, 8, 8), 255 * self.place[1], np.uint8)
        return {"x": self.place[:1], "y": self.place[1:], "pixels": {"front": self.image, "side": side}}

    def render(self):
        if self.renders_log:
            with open(self.renders_log, "a") as log:  # noqa: PTH123
                print(self.steps, file=log)
        return 255 - self.image if self.render_mode == "rgb_array" else None


class NamedSwirl(Swirl):
    metadata: ClassVar = Swirl.metadata | {"dimension_names": {"action": ["push_x", "push_y"]}}


gymnasium.register("NamedSwirl-v0", NamedSwirl, max_episode_steps=STEPS)
gymnasium.register("Swirl-v0", Swirl, max_episode_steps=STEPS)
gymnasium.register("Endless-v0", Swirl)
