"""One episode of a Gymnasium environment, and the presets. Only the worker processes import this."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import Any, ClassVar

import numpy as np

from egopipe.base.errors import InputError, suggest
from egopipe.config.rollout import RolloutSettings
from egopipe.sim.wiring import RENDER, WHOLE, EnvSpec

_SUCCESS_KEYS = ("is_success", "success")
_INSTALL = "Install the simulators with `pip install 'egopipe[sim]'`."


@dataclass(frozen=True)
class Transition:
    reward: float
    success: bool | None  # None if the environment does not say
    is_last: bool


class Environment:
    """Any Gymnasium environment. A preset overrides `read` to render only when it is asked to."""

    score = "return"
    score_range: tuple[float, float] | None = None
    draws_globally = True  # whether it may use the global generators of Python and NumPy
    options: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, settings: RolloutSettings, renders: bool = False) -> None:
        self.settings = settings
        renders = renders or RENDER in settings.cameras.values()
        self.env = self._make(settings.env, {"render_mode": "rgb_array"} if renders else {})
        self._observation: Any = None

    def reset(self, seed: int) -> None:
        self._observation, _ = self.env.reset(seed=seed)

    def step(self, action: np.ndarray) -> Transition:
        # It is not clipped, since a declared range may be wrong: gym-aloha's joints lie outside theirs.
        shaped = np.array(action).reshape(self.env.action_space.shape)
        self._observation, reward, terminated, truncated, info = self.env.step(shaped)
        keys = (self.settings.success,) if self.settings.success else _SUCCESS_KEYS
        success = next((bool(info[key]) for key in keys if key in info), None)
        return Transition(float(reward), success, bool(terminated or truncated))

    def keys(self) -> list[str]:
        return list(dict(_flattened(self._observation)))

    def read(self, key: str) -> np.ndarray:
        """Copy one part of the present observation, since the environment may write into it again."""
        return np.array(self.env.render() if key == RENDER else dict(_flattened(self._observation))[key])

    def offer(self) -> EnvSpec:
        from gymnasium.spaces import Box

        env, name = self.env, self.settings.env
        if not isinstance(env.action_space, Box):
            raise InputError(
                f"{name} takes actions from {env.action_space}, and a policy gives vectors. Register it with "
                "a wrapper whose action space is a Box."
            )
        keys = self.keys() + [RENDER] * (RENDER in self.settings.cameras.values())
        parts = {key: self.read(key) for key in keys}
        packages = {}
        with suppress(PackageNotFoundError):  # a module of the project has no version
            for package in "gymnasium", type(env.unwrapped).__module__.partition(".")[0]:
                packages[package] = version(package)
        return EnvSpec(
            shapes={key: part.shape for key, part in parts.items() if part.dtype.kind in "fiub"},
            action_dim=int(np.prod(env.action_space.shape)),
            fps=self.settings.fps or env.metadata.get("render_fps"),
            max_steps=env.spec.max_episode_steps,
            score=self.settings.score or self.score,
            renders="rgb_array" in env.metadata.get("render_modes", ()),
            packages=packages,
            score_range=self.score_range,
        )

    def close(self) -> None:
        self.env.close()

    def _make(self, name: str, options: Mapping[str, Any]) -> Any:
        gymnasium, settings = _imported("gymnasium", self.settings.env), self.settings
        arguments = {"max_episode_steps": settings.max_steps, **options, **self.options, **settings.options}
        try:
            return gymnasium.make(name, **{"disable_env_checker": True, **arguments})
        except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
            cause = error.__cause__ or error
            raise InputError(
                f"{settings.env} needs a package that is missing: {cause}. Install it."
            ) from None
        except gymnasium.error.Error as error:
            raise InputError(
                f"There is no environment {settings.env!r}: {error} Write a Gymnasium id as MODULE:ID, with "
                f"the module that registers it, or name a preset. {suggest(settings.env, PRESETS)}"
            ) from None


class PushT(Environment):
    """gym-pusht as `obs_type="pixels_agent_pos"` shows it. Its reward is min(coverage / 0.95, 1)."""

    score, score_range, draws_globally = "max_reward", (0, 1), False
    options: ClassVar = {"obs_type": "state", "visualization_width": 256, "visualization_height": 256}

    def keys(self) -> list[str]:
        return ["agent_pos", "pixels"]

    def read(self, key: str) -> np.ndarray:
        import cv2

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

    def _make(self, name: str, options: Mapping[str, Any]) -> Any:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        _imported("gym_pusht.envs", name)
        if not hasattr(import_module("pymunk").Space, "add_collision_handler"):
            raise InputError(f"gym-pusht needs pymunk below 7, and this is {version('pymunk')}. {_INSTALL}")
        env = super()._make("gym_pusht/PushT-v0", options)
        # Coverage is half the cost of a step, and in many steps the block does not move.
        inner, coverage = env.unwrapped, env.unwrapped._get_coverage
        coverage_at = lru_cache(1)(lambda *_pose: coverage())
        inner._get_coverage = lambda: coverage_at(inner.block.position, inner.block.angle)
        return env


class Aloha(Environment):
    """gym-aloha as `obs_type="pixels_agent_pos"` shows it. Its reward counts the stages of a task, to 4."""

    score, score_range, draws_globally = "max_reward", (0, 4), False
    options: ClassVar = {
        "obs_type": "pixels_agent_pos",
        "visualization_width": 320,
        "visualization_height": 240,
    }
    IDS: ClassVar = {"aloha_transfer_cube": "AlohaTransferCube-v0", "aloha_insertion": "AlohaInsertion-v0"}

    def read(self, key: str) -> np.ndarray:
        return np.array(self.env.unwrapped._render()) if key == "pixels/top" else super().read(key)

    def _make(self, name: str, options: Mapping[str, Any]) -> Any:
        renderer = os.environ.setdefault("MUJOCO_GL", "egl" if sys.platform == "linux" else "glfw")
        _imported("gym_aloha", name)
        try:
            env = super()._make(f"gym_aloha/{self.IDS[name]}", options)
            simulation = env.unwrapped._env
            simulation.physics.contexts  # noqa: B018 (the first use starts the renderer)
        except TypeError:  # a mistake in the options
            raise
        except Exception as error:  # each of MuJoCo's renderers fails in its own way
            raise InputError(
                f"{name} cannot render with MUJOCO_GL={renderer}: {error} Install an EGL driver (libegl1 and "
                "libegl-mesa0 on Debian), or install libosmesa6 and set MUJOCO_GL=osmesa."
            ) from None
        # The task's own observation renders three cameras at every step.
        task, unseen = simulation.task, {"top": np.zeros(0)}
        task.get_observation = lambda physics: {"qpos": task.get_qpos(physics), "images": unseen}
        return env

    def close(self) -> None:
        self.env.unwrapped._env.physics.free()


PRESETS: dict[str, type[Environment]] = {"pusht": PushT, **dict.fromkeys(Aloha.IDS, Aloha)}


def _imported(module: str, env: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"{env} needs the package {error.name}, which is missing. {_INSTALL}") from None
    except ImportError as error:
        raise InputError(
            f"{env} cannot load {module}: {error}. Install the library that this names."
        ) from None


def _flattened(observation: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each array of an observation, with its keys joined by slashes."""
    if isinstance(observation, Mapping | tuple):
        for key, part in observation.items() if isinstance(observation, Mapping) else enumerate(observation):
            yield from _flattened(part, f"{prefix}{key}/")
    else:
        yield prefix.removesuffix("/") or WHOLE, observation
