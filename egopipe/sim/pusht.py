"""Push-T: push a T-shaped block onto its outline."""

import os
from functools import lru_cache
from importlib.metadata import version
from typing import Any, ClassVar

from egopipe.base.errors import InputError
from egopipe.sim.gym import GymEnvironment
from egopipe.sim.suite import RENDER, Suite, Task, imported


class PushT(GymEnvironment):
    """gym-pusht as `obs_type="pixels_agent_pos"` shows it. Its reward is min(coverage / 0.95, 1)."""

    score, score_range, uses_global_generators = "max_reward", (0, 1), False
    options: ClassVar = {"obs_type": "state", "visualization_width": 256, "visualization_height": 256}

    def make(self, gym_id: str) -> Any:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        imported("gym_pusht.envs", gym_id, "sim")
        if not hasattr(imported("pymunk", gym_id, "sim").Space, "add_collision_handler"):
            raise InputError(
                f"gym-pusht needs pymunk below 7, and this is {version('pymunk')}. Install the tested one "
                "with `pip install 'egopipe[sim]'`."
            )
        env = super().make("gym_pusht/PushT-v0")
        # Coverage is half the cost of a step, and in many steps the block does not move.
        inner, coverage = env.unwrapped, env.unwrapped._get_coverage
        coverage_at = lru_cache(1)(lambda *_pose: coverage())
        inner._get_coverage = lambda: coverage_at(inner.block.position, inner.block.angle)
        return env

    def keys(self) -> list[str]:
        return ["agent_pos", "pixels"]

    def read(self, key: str) -> Any:
        import cv2
        import numpy as np

        env = self.env.unwrapped
        if key == "agent_pos":
            return np.array(env.agent.position)
        size = (env.observation_width, env.observation_height)
        if key == RENDER:
            size = (env.visualization_width, env.visualization_height)
        # This gives the same pixels as gym-pusht, which spends most of a frame on reordering the large one.
        screen = env._draw()
        whole = np.asarray(screen.get_view("2")).T.view(np.uint8).reshape(*screen.get_size()[::-1], 4)
        return cv2.resize(whole, size).take([shift // 8 for shift in screen.get_shifts()[:3]], axis=2)


PUSHT = Suite([Task("pusht", PushT)], package="gym-pusht")
