"""Any Gymnasium environment, as an `Environment`."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from egopipe.base.errors import InputError
from egopipe.sim.suite import RENDER, WHOLE, Environment, Setup, Transition, imported

if TYPE_CHECKING:
    import numpy as np

_SUCCESS_KEYS = ("is_success", "success")
# What LeRobot's environments, LIBERO, ManiSkill and MiniGrid call it, among others.
_INSTRUCTION_KEYS = (
    "instruction",
    "task_description",
    "language_instruction",
    "get_language_instruction",
    "mission",
    "prompt",
)


class UnknownEnvironment(InputError):
    """Gymnasium has no environment of this id."""


class GymEnvironment(Environment):
    """Runs `gymnasium.make(setup.task)`. A preset overrides `make`, and `read` to render only on demand."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        gymnasium = imported("gymnasium", setup.task, "sim")
        self.env = env = self.make(setup.task)
        if not isinstance(env.action_space, gymnasium.spaces.Box):
            raise InputError(
                f"{setup.task} takes actions from {env.action_space}, and a policy gives vectors. Register "
                "it with a wrapper whose action space is a Box."
            )
        self.action_dim = math.prod(env.action_space.shape)
        self.fps = env.metadata.get("render_fps")
        self.dimension_names = env.metadata.get("dimension_names", self.dimension_names)
        self.max_steps = env.spec.max_episode_steps
        self.can_render = "rgb_array" in env.metadata.get("render_modes", ())
        self._observation: Any = None
        self._first_info: Mapping[str, Any] = {}

    def make(self, gym_id: str) -> Any:
        """Return the Gymnasium environment."""
        import gymnasium

        setup = self.setup
        arguments: dict[str, Any] = {"disable_env_checker": True, "max_episode_steps": setup.max_steps}
        if setup.renders:
            arguments["render_mode"] = "rgb_array"
        try:
            return gymnasium.make(gym_id, **{**arguments, **self.options, **setup.options})
        except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
            cause = error.__cause__ or error
            raise InputError(f"{setup.task} needs a package that is missing: {cause}. Install it.") from None
        except gymnasium.error.Error as error:
            raise UnknownEnvironment(f"There is no environment {setup.task!r}: {error}") from None

    def reset(self, seed: int) -> None:
        self._observation, self._first_info = self.env.reset(seed=seed)

    def step(self, action: "np.ndarray") -> Transition:
        # It is not clipped, since a declared range may be wrong: gym-aloha's joints lie outside theirs.
        shaped = action.reshape(self.env.action_space.shape)
        self._observation, reward, terminated, truncated, info = self.env.step(shaped)
        keys = (self.setup.success_key,) if self.setup.success_key else _SUCCESS_KEYS
        success = next((bool(info[key]) for key in keys if key in info), None)
        return Transition(float(reward), success, bool(terminated or truncated))

    def keys(self) -> list[str]:
        return list(dict(_flattened(self._observation)))

    def read(self, key: str) -> Any:
        return self.env.render() if key == RENDER else dict(_flattened(self._observation))[key]

    def instruction(self) -> str | None:
        """Look for a text in the observation, in the info of `reset`, and among the attributes."""
        given = {**self._first_info, **dict(_flattened(self._observation))}
        for key in _INSTRUCTION_KEYS:
            found = given.get(key)
            if found is None and self.env.has_wrapper_attr(key):
                found = self.env.get_wrapper_attr(key)
            if callable(found):
                found = found()
            if isinstance(found, list | tuple) and len(found) == 1:  # a batch of one environment
                (found,) = found
            if isinstance(found, str) and found:
                return found
        return None

    def close(self) -> None:
        self.env.close()


def _flattened(observation: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each array of an observation, with its keys joined by slashes."""
    if isinstance(observation, Mapping | tuple):
        for key, part in observation.items() if isinstance(observation, Mapping) else enumerate(observation):
            yield from _flattened(part, f"{prefix}{key}/")
    else:
        yield prefix.removesuffix("/") or WHOLE, observation
