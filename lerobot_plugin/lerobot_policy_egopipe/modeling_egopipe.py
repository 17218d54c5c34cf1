"""An egopipe model behind LeRobot's policy interface."""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from threading import Event
from typing import Any, NoReturn, Self

import numpy as np
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.pretrained import PreTrainedPolicy
from torch import Tensor

from egopipe.base.errors import EgopipeError, InputError, suggest
from egopipe.base.replanning import default_execute
from egopipe.config.rollout import CHUNKINGS, chunking_fault
from egopipe.policy.guards.observation import checked_state
from egopipe.policy.inference import policy_of
from egopipe.policy.motion import motion_metadata
from egopipe.policy.safety import FrozenCameraDetector
from egopipe_client import ClientError
from egopipe_client.motion import ActionLimiter
from lerobot_policy_egopipe.configuration_egopipe import NOT_TRAINED_HERE, EgopipeConfig
from lerobot_policy_egopipe.wiring import JointOrder, camera_keys, introduce_robots

_RATE_TOLERANCE = 0.02

logger = logging.getLogger(__name__)


class EgopipePolicy(PreTrainedPolicy):
    """A LeRobot policy that takes observations as the robot gives them, and returns actions in its units.

    Until `meet_robot` is called, states and actions are in the order of the recordings, as in a simulator.
    """

    config_class = EgopipeConfig
    name = "egopipe"

    def __init__(self, config: EgopipeConfig, **_: Any) -> None:
        super().__init__(config)
        self._trained = config.trained()
        self._policy = policy_of(self._trained, config.device, config.seed)
        self._joints: JointOrder | None = None
        self._limiter: ActionLimiter | None = None
        self._stop = Event()
        self._warned: set[str] = set()
        self._execute = config.n_action_steps or default_execute(self._policy.robot.actions.ticks)
        config.n_action_steps, config.n_obs_steps = self._execute, len(self._policy.history)
        self._check_settings()
        self.reset()
        introduce_robots()

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: Any, *, config: Any = None, revision: str | None = None, **_: Any
    ) -> Self:
        """Load the model in an exported folder or a hub repository, or else the one that `config` names."""
        if pretrained_name_or_path is not None:
            config = config or PreTrainedConfig.from_pretrained(pretrained_name_or_path, revision=revision)
            config.pretrained_path, config.pretrained_revision = Path(pretrained_name_or_path), revision
        return cls(config)

    def to(self, device: Any, *_: Any, **__: Any) -> Self:
        if torch.device(device).type != self._policy.device.type or torch.device(device).index:
            self._policy = policy_of(self._trained, str(device), self.config.seed)
        return self

    def meet_robot(
        self, state_names: Sequence[str], action_names: Sequence[str], fps: float, stop: Event | None = None
    ) -> None:
        """Switch states and actions to this robot's joint order, and start limiting each tick's step.

        `lerobot-rollout` calls it.

        Args:
            state_names: The robot's name for each dimension of its state.
            action_names: The same for its action.
            fps: The control loop's rate, which must be the model's.
            stop: Set if `predict_action_chunk` fails, since LeRobot's background engine would otherwise keep
                playing and retry.
        """
        self._stop = stop or Event()
        robot, given = (
            self._policy.robot,
            {"state": self.config.state_names, "action": self.config.action_names},
        )
        self._joints = JointOrder.by_name(robot, given, list(state_names), list(action_names))
        try:  # LeRobot sends nothing when it has no action, so `hold` is never used
            self._limiter = ActionLimiter(motion_metadata(robot), self.config.max_step, "last")
        except ClientError as error:
            raise InputError(f"{error} The option is --policy.max_step='[a, b]'.") from None
        if robot.recorded.get("fps_is_guessed") and not self.config.fps:
            raise InputError(
                f"The model's recordings state no frame rate, and {robot.rate:g} Hz is only a guess. Give "
                "the rate at which they were recorded, divided by any `actions.stride`, in both --fps and "
                "--policy.fps."
            )
        rate = self.config.fps or robot.rate
        if abs(fps / rate - 1) > _RATE_TOLERANCE:
            self._report([f"The loop runs at {fps:g} Hz, and the model at {rate:g}. Give --fps={rate:g}."])

    def reset(self) -> None:
        self._window: deque[Mapping[str, Any]] = deque(maxlen=1 - self._policy.history[0])
        self._planned: deque[Tensor] = deque()
        self._frozen = FrozenCameraDetector(self._policy.guard)
        self._last: np.ndarray | None = None  # the action of the previous tick, in the model's order

    def limit(self, action: Tensor, state: Any) -> Tensor:
        """Return what a robot may play of this tick's action. An episode starts from `state`.

        `select_action` applies it. Call it on each action that you take from `predict_action_chunk`.
        """
        joints, limiter = self._joints, self._limiter
        if joints is None or limiter is None:  # a simulator
            return action
        planned = action.cpu().numpy().ravel()[np.argsort(joints.actions)]
        if self._last is None:
            limiter.begin_episode()
            measured = None if state is None else torch.as_tensor(state).cpu().numpy().ravel()[joints.state]
            self._last = limiter.standstill(measured, planned)
        self._last = limiter.play(planned, self._last)
        return torch.from_numpy(self._last[joints.actions]).reshape(action.shape).to(action)

    def supports_rtc(self) -> bool:
        """Return whether LeRobot's real-time chunking works for this model.

        It passes one observation for each chunk, which cannot fill an observation window.
        """
        return len(self._policy.history) == 1

    def validate_chunk_input_features(self, features: Any) -> NoReturn:
        """Refuse LeRobot's policy server, its only caller, which would skip `meet_robot` and `limit`."""
        raise InputError(
            "LeRobot's remote inference would neither match the robot's joints nor limit its steps. Use "
            "`egopipe serve` and its client."
        )

    def select_action(self, batch: Mapping[str, Any], **_: Any) -> Tensor:
        """Return this tick's action, and predict a new chunk once `n_action_steps` have been played."""
        self._window.append(batch)
        if not self._planned:
            self._planned.extend(self._chunks(self._window).unbind(dim=1)[: self._execute])
        return self.limit(self._planned.popleft(), batch.get("observation.state"))

    def predict_action_chunk(
        self,
        batch: Mapping[str, Any],
        inference_delay: int | None = None,
        prev_chunk_left_over: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """Return a whole chunk, joined to the rest of the previous one if real-time chunking is on."""
        if len(self._policy.history) > 1:
            raise InputError("This model also reads earlier frames, so call select_action in each tick.")
        try:
            return self._chunks(
                [batch], **self._chunking_arguments(prev_chunk_left_over, inference_delay or 0)
            )
        except EgopipeError:
            self._stop.set()
            raise

    def forward(self, batch: Mapping[str, Any]) -> NoReturn:
        raise NotImplementedError(NOT_TRAINED_HERE)

    def get_optim_params(self) -> NoReturn:
        raise NotImplementedError(NOT_TRAINED_HERE)

    def _check_settings(self) -> None:
        config, policy = self.config, self._policy
        actions = policy.robot.actions
        if not 1 <= self._execute <= actions.ticks:
            raise InputError(
                f"--policy.n_action_steps is {self._execute}. Give 1 to {actions.ticks}, a chunk's length."
            )
        for key, choices in (("on_warning", ("stop", "log")), ("chunking", CHUNKINGS)):
            if (given := getattr(config, key)) not in (None, *choices):
                raise InputError(f"--policy.{key} cannot be {given!r}. {suggest(given, choices)}")
        if fault := chunking_fault(config.chunking or "plain", 0, policy.max_delay):
            raise InputError(f"--policy.chunking: {fault}")

    def _chunking_arguments(self, left_over: Tensor | None, delay: int) -> dict[str, Any]:
        """Convert the rest of LeRobot's previous chunk into the arguments of `Policy.infer`."""
        policy = self._policy
        chunking = self.config.chunking or ("trained" if policy.max_delay else "plain")
        if left_over is None or chunking == "plain":
            return {}
        rows = left_over.cpu().numpy()[: policy.robot.actions.ticks]
        while len(rows) > max(1, delay) and (rows[-1] == rows[-2]).all():  # LeRobot pads with the last action
            rows = rows[:-1]
        most = policy.max_delay if chunking == "trained" else policy.robot.actions.ticks - 1
        previous = rows[:, np.argsort(self._joints.actions)] if self._joints else rows
        return {"previous": previous, "delay": min(delay, len(rows), most or 0), "chunking": chunking}

    def _chunks(self, batches: Sequence[Mapping[str, Any]], **chunking_arguments: Any) -> Tensor:
        """Predict a chunk for each row, from the batches of the observation window."""
        policy = self._policy
        # Guidance needs gradients, which LeRobot's inference mode would forbid.
        with torch.inference_mode(False):
            observations = [
                policy.with_past(episode) for episode in zip(*map(self._observations, batches), strict=True)
            ]
            if len(observations) == 1:
                reply = policy.infer(observations[0], **chunking_arguments)
                frozen = self._frozen.warnings(observations[0]) if self._joints else ()
                self._report([*reply["warnings"], *frozen])
                if self._joints and self._last is None:
                    state = checked_state(observations[0]["state"], policy.guard.expected)
                    self._report(policy.guard.start_warnings(state))
                chunks = reply["actions"][None]
            else:
                chunks = policy.infer_batch(observations)
        return torch.from_numpy(chunks[:, :, self._joints.actions] if self._joints else chunks)

    def _observations(self, batch: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Split one of LeRobot's batches into egopipe's observations."""
        policy = self._policy
        keys = camera_keys(policy.robot, policy.cameras, batch, is_simulated=not self._joints)
        images = {camera: batch[key].cpu().numpy() for camera, key in keys.items()}
        state = batch["observation.state"].cpu().numpy() if "observation.state" in batch else None
        if state is None and not images:
            raise InputError(
                f"The observation has neither a state nor a camera of the model: {', '.join(batch)}."
            )
        count = len(next(iter(images.values())) if state is None else state)
        if state is not None and self._joints:
            state, intake = state[:, self._joints.state], policy.robot.intake or {}
            if intake.get("state_width") == policy.robot.state_dim:  # `infer` takes the recorded order
                state = state[:, np.argsort(intake["state_kept"])]
        tasks = self.config.prompt or batch.get("task") or ""
        return [
            {
                "state": state[row] if state is not None and policy.robot.state_dim else None,
                "images": {camera: frames[row] for camera, frames in images.items()},
                "prompt": (tasks if isinstance(tasks, str) else tasks[row]) or None,
            }
            for row in range(count)
        ]

    def _report(self, warnings: Sequence[str]) -> None:
        """Raise or log the warnings, as `on_warning` says. Each kind is logged once."""
        if warnings and (self.config.on_warning or ("stop" if self._joints else "log")) == "stop":
            raise EgopipeError(
                f"{' '.join(warnings)} To continue despite this, give --policy.on_warning=log."
            )
        for warning in warnings:
            if (opening := warning.partition(":")[0]) not in self._warned:
                self._warned.add(opening)
                logger.warning(warning)
