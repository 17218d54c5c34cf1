"""Meta-World's 50 tasks for a Sawyer arm, with their scripted experts, under LeRobot's protocol."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from egopipe.base.errors import InputError
from egopipe.sim.metaworld_tasks import TASKS
from egopipe.sim.opengl import choose_backend, starting_renderer
from egopipe.sim.suite import Environment, Setup, Suite, Task, Transition, View, imported

if TYPE_CHECKING:
    import numpy as np

    from egopipe.sim.mujoco_camera import CameraRenderer

_SIDE = 480
_WHOLE_FRAME = View(0, 0, _SIDE, _SIDE, _SIDE, _SIDE)
_STATE = "agent_pos"
_UPSIDE_DOWN = ("corner", "corner2", "corner3")
_CAMERAS = (*_UPSIDE_DOWN, "topview", "behindGripper", "gripperPOV")
_CORNER2_POSITION = (0.75, 0.075, 0.7)  # nearer than Meta-World's own, as in LeRobot's recordings
_RENDERINGS = ("fast", "stock")


class MetaWorld(Environment):
    """A task whose objects each seed places anew. It ends at its first success, and its rewards run to 10.

    The one option is `rendering`. `stock` is LeRobot's, and `fast` has no shadows or reflections.
    """

    action_dim, fps, max_steps = 4, 80, 500
    score, score_range, uses_global_generators = "max_reward", (0, 10), False
    main_camera = "corner2"
    options: ClassVar = {"rendering": "fast"}
    dimension_names: Mapping[str, Sequence[str]] = {
        _STATE: ("hand_x", "hand_y", "hand_z", "gripper_opening"),
        "action": ("delta_x", "delta_y", "delta_z", "gripper_effort"),
    }

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._rendering = {**self.options, **setup.options}["rendering"]
        if self._rendering not in _RENDERINGS or setup.options.keys() - {"rendering"}:
            raise InputError(
                f"metaworld cannot take the options {dict(setup.options)}. Its only one is `rendering`, "
                "which is fast or stock. A camera is chosen with `cameras`."
            )
        choose_backend()
        with starting_renderer("metaworld"):  # MuJoCo loads its backend on import
            environments = imported("metaworld.env_dict", "metaworld", "metaworld").ALL_V3_ENVIRONMENTS
        self._id = f"{setup.task}-v3"
        self.env = env = environments[self._id]()
        env.max_path_length = setup.max_steps or self.max_steps
        env.model.camera("corner2").pos = _CORNER2_POSITION
        # `set_task` would fix one placement. Without it, each reset draws one from the seed.
        env._set_task_called, env._freeze_rand_vec, env.seeded_rand_vec = True, False, True
        # The expert needs the goal, which the cached observation space would clip to zero.
        env._partially_observable = False
        del env.sawyer_observation_space

    def reset(self, seed: int) -> None:
        self.env.seed(seed)
        self._observation, _ = self.env.reset()
        if self._rendering == "fast":
            import mujoco

            # Until the first step, Meta-World would show the goal where an earlier draw put it.
            mujoco.mj_kinematics(self.env.model, self.env.data)

    def step(self, action: "np.ndarray") -> Transition:
        self._observation, reward, _, truncated, info = self.env.step(action.clip(-1, 1))
        success = bool(info["success"])
        return Transition(float(reward), success, success or bool(truncated))

    def keys(self) -> list[str]:
        return [_STATE, *_CAMERAS]

    def read(self, key: str) -> Any:
        # The rest of Meta-World's observation is the objects' and the goal's places, for the expert alone.
        return self._observation[:4] if key == _STATE else self.render_view(key, _WHOLE_FRAME)

    def render_view(self, key: str, view: View) -> "np.ndarray":
        return self._renderer.render(self.env.data, key, view, upside_down=key in _UPSIDE_DOWN)

    def expert_action(self) -> "np.ndarray":
        with warnings.catch_warnings(action="ignore"):  # it warns of each action that needs clipping
            return self._expert.get_action(self._observation.copy()).clip(-1, 1)

    def close(self) -> None:
        # The environment is part of a cycle, so its model and its textures would wait for the collector.
        vars(self).pop("_renderer", None)
        vars(self.env).clear()

    @cached_property
    def _expert(self) -> Any:
        from metaworld.policies import ENV_POLICY_MAP

        expert: Any = ENV_POLICY_MAP[self._id]
        return expert()

    @cached_property
    def _renderer(self) -> "CameraRenderer":
        from egopipe.sim.mujoco_camera import CameraRenderer

        return CameraRenderer(self.env.model, self._id, _SIDE, stock=self._rendering == "stock")


METAWORLD = Suite(
    [
        Task(name, MetaWorld, instruction, tier, MetaWorld.expert_action, other_wordings=(public_wording,))
        for tier, tasks in TASKS.items()
        for name, (instruction, public_wording) in tasks.items()
    ],
    package="metaworld",
    options_for_recordings={"rendering": "stock"},
    stand_in="egopipe.sim.metaworld_people:record",
)
