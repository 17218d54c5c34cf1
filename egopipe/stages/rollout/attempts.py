"""What every recording of a rollout shares: the rows of each episode, and who plays its next steps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from egopipe.base.errors import InputError
from egopipe.policy import Policy
from egopipe.policy.observations import AS_STORED, CheckedObservation, check_observation
from egopipe.sim.simulator import RawObservation, Start, Stretch
from egopipe.sim.wiring import Wiring
from egopipe.stages.rollout.takeovers import Supervisor


class Recorder(ABC):
    """Keeps the episodes that the lanes play. With `expert`, the suite's expert takes over in them."""

    def __init__(self, policy: Policy, wiring: Wiring, expert: bool) -> None:
        if expert and "action_range" not in policy.robot.recorded:
            raise InputError(
                "The model file does not hold the range of its actions, by which the expert tells that a "
                "policy has gone astray. Train it again, on joints or velocities, or do without the expert."
            )
        self.policy, self.expert = policy, expert
        self._is_stored = bool(wiring.views)
        self._robot = replace(policy.robot, history=None)  # a row holds only the present

    def steps_kept(self, execute: int) -> list[bool]:
        """Mark those of the steps between two chunks after which to observe. It covers the policy's own."""
        return [True] * execute

    def has(self, start: Start) -> bool:
        """Return whether an earlier process has recorded this episode, which is then not played."""
        return False

    @abstractmethod
    def begin(self, start: Start) -> "Attempt":
        """Return the recording of a new episode."""

    @abstractmethod
    def save(self, starts: Sequence[Start]) -> None:
        """Finish the recording, in an order that does not depend on which episode ended first."""

    def as_stored(self, observation: RawObservation, prompt: str | None) -> CheckedObservation:
        given = observation | {"prompt": prompt, AS_STORED: self._is_stored}
        return check_observation(given, self._robot, self.policy.cameras, self.policy.default_prompt)


class Attempt(ABC):
    """The recording of one episode. Row i has the observation from which action i was taken."""

    def __init__(self, recorder: Recorder, start: Start) -> None:
        self.start, self.prompt, self._recorder = start, "", recorder
        recorded = recorder.policy.robot.recorded
        self._supervisor = Supervisor(recorded["action_range"]) if recorder.expert else None
        self.actions: list[np.ndarray] = []  # by stretch
        self.rewards: list[float] = []
        self.successes: list[bool] = []
        self.interventions: list[bool] = []

    @abstractmethod
    def keep(self, seen: CheckedObservation | None) -> None:
        """Append a row's observation. It is None if it was not rendered."""

    @abstractmethod
    def finish(self, success: bool | None) -> None:
        """Hand the whole episode to the recorder."""

    @property
    def by_expert(self) -> bool:
        """Whether the expert plays the next steps."""
        return bool(self._supervisor and self._supervisor.has_control)

    def open(self, first: RawObservation, prompt: str | None) -> None:
        seen = self._recorder.as_stored(first, prompt)
        self.prompt = seen.prompt
        self.keep(seen)

    def add(self, stretch: Stretch, planned: np.ndarray) -> None:
        """Append the steps that ran. `planned` are the policy's actions for them."""
        self.actions.append(stretch.actions)
        self.rewards += [each.reward for each in stretch.transitions]
        self.successes += [bool(each.success) for each in stretch.transitions]
        self.interventions += [self.by_expert] * len(stretch.actions)
        for observation in stretch.observations:
            self.keep(None if observation is None else self._recorder.as_stored(observation, self.prompt))
        if stretch.outcome:
            self.finish(stretch.outcome.success)
        elif self._supervisor and stretch.advice is not None:
            self._supervisor.watch(planned, stretch.advice)
