"""Real-time chunking: validate the rest of the running chunk, and encode it for a new observation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from egopipe.base.errors import InputError, suggest
from egopipe.config.rollout import CHUNKINGS, chunking_fault
from egopipe.models.interface import ActionPrefix
from egopipe.policy.observations import finite_array
from egopipe.policy.robot import Robot


@dataclass(frozen=True)
class PlannedActions:
    """For each observation, the actions already planned from its tick on.

    The first `delay` of them will run.
    """

    actions: Sequence[np.ndarray]  # float32 (up to ticks, action_dim), in the units of the recordings
    delay: int
    chunking: str

    @classmethod
    def checked(
        cls, previous: Sequence[Any], delay: Any, chunking: Any, robot: Robot, max_delay: int | None
    ) -> Self:
        """Validate a request's arguments.

        The default `chunking` is `trained` if that covers the delay, else `guided`.
        """
        horizon = robot.actions.ticks
        if isinstance(delay, bool) or not isinstance(delay, int | np.integer) or not 0 <= delay < horizon:
            raise InputError(
                f"delay is {delay!r:.40}. Give the number of steps that pass until the new chunk arrives, "
                f"from 0 to {horizon - 1}."
            )
        if chunking is None:
            chunking = "trained" if max_delay and 0 < delay <= max_delay else "guided"
        if not isinstance(chunking, str) or chunking not in CHUNKINGS:
            raise InputError(f"There is no chunking {chunking!r:.40}. {suggest(str(chunking), CHUNKINGS)}")
        if fault := chunking_fault(chunking, int(delay), max_delay):
            raise InputError(fault)
        return cls([_checked_actions(each, int(delay), robot) for each in previous], int(delay), chunking)

    def encoded(self, state: np.ndarray, robot: Robot) -> ActionPrefix | None:
        """Encode and normalize the actions for the model, or return None for plain chunking.

        Relative actions are recomputed from `state`, which has moved since they were predicted.
        """
        if self.chunking == "plain":
            return None
        ticks, lengths = robot.actions.ticks, np.array([[len(each)] for each in self.actions])
        steps = np.linspace(0, ticks - 1, robot.actions.horizon)  # the tick of each of the model's steps
        is_given = steps <= lengths - 1
        windows = np.zeros((len(state), ticks, robot.action_dim), np.float32)
        for window, actions in zip(windows, self.actions, strict=True):
            if len(actions):
                window[:] = actions.take(range(ticks), axis=0, mode="clip")
        normalized = robot.normalizer.actions(robot.space.encode_ticks(state, windows)) * is_given[:, :, None]
        weights = (is_given * _guidance_weights(steps, self.delay, lengths))[:, :, None] * np.ones_like(
            normalized
        )
        return ActionPrefix(
            torch.from_numpy(normalized),
            torch.from_numpy(is_given & (steps < self.delay)),
            torch.from_numpy(weights) if self.chunking == "guided" else None,
        )

    def write_into(self, chunks: np.ndarray) -> None:
        """Overwrite each chunk's first `delay` steps with the actions that run meanwhile.

        The chunk is then also right if it arrives early.
        """
        for chunk, actions in zip(chunks, self.actions, strict=True):
            if len(actions) and self.chunking != "plain":
                chunk[: self.delay] = actions[: self.delay]


def _checked_actions(given: Any, delay: int, robot: Robot) -> np.ndarray:
    actions = finite_array(given, "previous").astype(np.float32)
    if not actions.size:  # an episode's first chunk
        return actions.reshape(0, robot.action_dim)
    horizon = robot.actions.ticks
    if actions.shape[1:] != (robot.action_dim,) or not delay <= len(actions) <= horizon:
        raise InputError(
            f"previous has the shape {actions.shape}. Give the actions that are planned from this "
            f"observation's step on: {max(1, delay)} to {horizon} rows of {robot.action_dim} values."
        )
    return actions


def _guidance_weights(steps: np.ndarray, delay: int, lengths: np.ndarray) -> np.ndarray:
    """Return the weight of each step in guidance.

    It is 1 for those that will run, then decays to 0 at the previous chunk's end.
    """
    fraction = np.clip((lengths - steps) / np.maximum(1, lengths - delay + 1), 0, 1)
    return (fraction * np.expm1(fraction) / np.expm1(1)).astype(np.float32)
