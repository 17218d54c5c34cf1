"""ALOHA's two simulated tasks, each a suite of its own."""

from typing import Any, ClassVar

from egopipe.sim.gym import GymEnvironment
from egopipe.sim.opengl import choose_backend, starting_renderer
from egopipe.sim.suite import Suite, Task, imported

_GYM_IDS = {"aloha_transfer_cube": "AlohaTransferCube-v0", "aloha_insertion": "AlohaInsertion-v0"}
_ARM = ("waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate", "gripper")
_JOINTS = [f"{side}_{joint}" for side in ("left", "right") for joint in _ARM]


class Aloha(GymEnvironment):
    """gym-aloha as `obs_type="pixels_agent_pos"` shows it. Its reward counts the stages of a task, to 4."""

    score, score_range, uses_global_generators = "max_reward", (0, 4), False
    dimension_names = dict.fromkeys(("agent_pos", "action"), _JOINTS)
    options: ClassVar = {
        "obs_type": "pixels_agent_pos",
        "visualization_width": 320,
        "visualization_height": 240,
    }

    def make(self, gym_id: str) -> Any:
        import numpy as np

        choose_backend()
        imported("gym_aloha", gym_id, "sim")
        with starting_renderer(gym_id):
            env = super().make(f"gym_aloha/{_GYM_IDS[gym_id]}")
            simulation = env.unwrapped._env
            simulation.physics.contexts  # noqa: B018 (the first use starts the renderer)
        # The task's own observation renders three cameras at every step.
        task, unseen = simulation.task, {"top": np.zeros(0)}
        task.get_observation = lambda physics: {"qpos": task.get_qpos(physics), "images": unseen}
        return env

    def read(self, key: str) -> Any:
        return self.env.unwrapped._render() if key == "pixels/top" else super().read(key)

    def close(self) -> None:
        self.env.unwrapped._env.physics.free()


TRANSFER_CUBE, INSERTION = (Suite([Task(name, Aloha)], package="gym-aloha") for name in _GYM_IDS)
