"""Load a model, and sample actions from it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from egopipe.base.devices import has_bfloat16, usable_device
from egopipe.base.errors import InputError, NotFinite
from egopipe.base.machine import allows_fast_paths
from egopipe.models.interface import ActionPrefix, PolicyModel
from egopipe.models.low_precision import require_float8
from egopipe.policy.chunking import PlannedActions
from egopipe.policy.guards.observation import checked_noise
from egopipe.policy.model_file import TrainedModel, open_model
from egopipe.policy.observations import CheckedObservation, check_observation
from egopipe.policy.robot import Robot, pack_observation
from egopipe.policy.safety import Guard
from egopipe.policy.sampling import CapturedSampling, EagerSampling


class Policy:
    """A trained model that resizes, normalizes and converts with the same code as training.

    Get one from `load_policy`. It keeps no observation, so one policy can serve any number of episodes at
    once. `history` is its observation window, as offsets from the present: (0,) for most models, and (-1, 0)
    for the last two frames.
    """

    def __init__(
        self,
        model: PolicyModel,
        robot: Robot,
        device: torch.device,
        bfloat16: bool,
        seed: int,
        fast_paths: bool = True,
    ) -> None:
        self.robot = robot
        self.cameras = model.cameras(robot.name)
        self.image_size = model.image_size
        self.history = tuple(robot.history or (0,))
        self.noise_shape = model.noise_shape(robot.name)
        self.guard = Guard(robot, self.cameras)
        self.max_delay = robot.actions.ticks_within(getattr(model, "max_delay", None))
        self.default_prompt = None if len(robot.tasks) > 1 else "".join(robot.tasks)
        self.device, self._bfloat16 = device, bfloat16
        if bfloat16:
            model.store_in_bfloat16()
        self._model = (model if bfloat16 else model.float()).to(device)
        captures = fast_paths and device.type == "cuda" and model.TAKES_FAST_PATHS
        self.sampling = (CapturedSampling if captures else EagerSampling)(self._model, device, bfloat16)
        self._noise = np.random.default_rng(seed)

    @property
    def model(self) -> PolicyModel:
        """The network, which takes normalized observations."""
        return self._model

    def infer(
        self,
        observation: Mapping[str, Any],
        noise: np.ndarray | None = None,
        *,
        previous: np.ndarray | None = None,
        delay: int = 0,
        chunking: str | None = None,
    ) -> dict[str, Any]:
        """Predict one chunk of actions.

        The result has `actions`, float32 (ticks, D), absolute and in the units of the recordings. It also
        has `warnings`, which say what in the observation or the actions is unlike the recordings.

        Args:
            observation: Has `state` as recorded, `images` by camera, and a `prompt`, which may be left out if
                there was one task. A model that reads earlier frames also needs `past`, which `with_past`
                adds.
            noise: An array of `noise_shape`, to use instead of the policy's own seeded draw.
            previous: For real-time chunking, the actions already planned from this observation's tick on.
            delay: How many of those will run before the new chunk arrives.
            chunking: `guided` or `trained`. The default is `trained` if the model's `max_delay` covers the
                delay.
        """
        (checked,), (actions,) = self._infer(
            [observation],
            None if noise is None else [noise],
            None if previous is None else [previous],
            delay,
            chunking,
        )
        return {"actions": actions, "warnings": self.guard.warnings(checked, actions)}

    def compile(self, float8: bool = False) -> bool:
        """Fuse the GPU kernels of the shapes of request that it has answered, and return whether that worked.

        It takes minutes at first, and seconds once the kernels are cached. A policy that fails its check
        against the plain sampler goes on as it was, with a warning.

        Args:
            float8: Also multiply pi0.5's largest matrices in float8, which changes the actions slightly.
        """
        if float8:
            self.require_float8("float8")
        if not isinstance(self.sampling, CapturedSampling) or self.sampling.fell_back:
            return False
        if not self.sampling.graphs:
            raise InputError("compile needs the shape of a request. Call infer once before it.")
        return self.sampling.compile(float8)

    def require_float8(self, needed_by: str) -> None:
        """Raise if this policy cannot answer in float8. `needed_by` names the option in the message."""
        if not (isinstance(self.sampling, CapturedSampling) and self._bfloat16):
            raise InputError(
                f"{needed_by} needs a GPU, the fast paths, and a model that was trained in bfloat16 or "
                "float8. Remove it."
            )
        require_float8(self._model, self.device, needed_by)

    def with_past(self, episode: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Build the observation for `infer` from an episode's observations so far, one for each frame.

        Only the last `1 - history[0]` are read, so a deque of that length is enough.
        """
        if not len(episode):
            raise InputError("with_past needs at least the present observation, and the episode is empty.")
        *past, present = (episode[max(0, len(episode) - 1 + offset)] for offset in self.history)
        return {**present, "past": past} if past else dict(present)

    def infer_batch(
        self,
        observations: Sequence[Mapping[str, Any]],
        noise: Any = None,
        *,
        previous: Sequence[np.ndarray] | None = None,
        delay: int = 0,
        chunking: str | None = None,
        anchors: np.ndarray | None = None,
    ) -> np.ndarray:
        """Predict a chunk for each observation in one pass, and return float32 (B, ticks, D).

        The arguments are those of `infer`, with one entry for each observation. An observation that has no
        previous chunk gets an empty array in `previous`. No warnings are returned. `anchors`, (B, state_dim),
        are the states to which relative actions are added, if not the observed ones.
        """
        return self._infer(observations, noise, previous, delay, chunking, anchors)[1]

    def _infer(
        self,
        observations: Sequence[Mapping[str, Any]],
        noise: Any,
        previous: Any,
        delay: Any,
        chunking: Any,
        anchors: np.ndarray | None = None,
    ) -> tuple[list[CheckedObservation], np.ndarray]:
        robot = self.robot
        checked = [check_observation(each, robot, self.cameras, self.default_prompt) for each in observations]
        state = np.stack([each.state for each in checked])
        planned = self._checked_planned(previous, delay, chunking, len(checked))
        encoded = planned.encoded(robot.present_state(state), robot) if planned else None
        normalized = self._sample(checked, state, self._checked_noise(noise, len(checked)), encoded)
        actions = robot.recorded_actions(
            robot.present_state(state) if anchors is None else anchors, normalized
        )
        if not np.isfinite(actions).all():
            raise NotFinite(
                "The model gave actions that are not finite, so none are returned. Check that the state is "
                "in the units of the recordings."
            )
        if planned:
            planned.write_into(actions)
        return checked, actions

    def _checked_planned(self, previous: Any, delay: Any, chunking: Any, count: int) -> PlannedActions | None:
        if previous is None:
            if np.any(delay):
                raise InputError(
                    "delay needs `previous`, the actions that run meanwhile. Give both or neither."
                )
            return None
        if len(previous) != count:
            raise InputError(
                f"There are {count} observations and {len(previous)} previous chunks. Give one each."
            )
        return PlannedActions.checked(previous, delay, chunking, self.robot, self.max_delay)

    def _checked_noise(self, noise: Any, count: int) -> np.ndarray:
        if noise is None:
            return self._noise.standard_normal((count, *self.noise_shape), np.float32)
        return checked_noise(noise, count, self.noise_shape)

    def _sample(
        self,
        checked: Sequence[CheckedObservation],
        state: np.ndarray,
        noise: np.ndarray,
        previous: ActionPrefix | None,
    ) -> np.ndarray:
        """Batch the observations, with black images for absent cameras, and sample normalized actions."""
        frames, present = {}, {}
        for name in self.cameras:
            black = np.zeros((*state.shape[1:-1], *self.robot.cameras[name], 3), np.uint8)
            frames[name] = np.stack([each.frames.get(name, black) for each in checked])
            present[name] = np.array([name in each.frames for each in checked])
        normalized, prompts = self.robot.model_state(state), [each.prompt for each in checked]
        packed = pack_observation(self._model, self.robot, frames, present, normalized, prompts)
        return self.sampling((packed, torch.from_numpy(noise), previous))


def load_policy(
    path: str | Path,
    *,
    dataset: str | None = None,
    device: str | None = None,
    ema: bool = True,
    seed: int = 0,
) -> Policy:
    """Load a trained model for inference.

    Args:
        path: A `model.ckpt`, or an address such as `hf://owner/name`.
        dataset: The dataset whose robot to act as, if the model was trained on several.
        device: The default is a GPU if there is one.
        ema: Whether to use the moving average of the weights, if the run kept one.
        seed: Decides the sampling noise.
    """
    return policy_of(open_model(path, dataset=dataset, ema=None if ema else False), device, seed)


def policy_of(trained: TrainedModel, device: str | None, seed: int) -> Policy:
    """Build a policy from an opened model file.

    It uses bfloat16 if the training did and the GPU supports it.
    """
    chosen = usable_device(device or "auto")
    if chosen.type == "meta":
        raise InputError("The meta device computes nothing. Use 'cpu', 'cuda' or 'cuda:N'.")
    model, settings = trained.model(), trained.content.settings.model
    model.prepare_for_inference()
    bfloat16 = has_bfloat16(chosen) and trained.content.provenance.get("precision") in ("bfloat16", "float8")
    fast_paths = trained.content.settings.train.fast_paths and allows_fast_paths()
    policy = Policy(model, trained.robot, chosen, bfloat16, seed, fast_paths)
    if policy.default_prompt is None and not settings.capabilities.reads_prompt:
        policy.default_prompt = ""
    return policy
