"""Recording a rollout's episodes as a LeRobot dataset.

Frames and state are kept as the model's own dataset stores them, and the frames losslessly, so training on
them shows a model what it sees when it acts.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.files import exclusive, writing
from egopipe.config.rollout import RolloutSettings
from egopipe.data.lerobot_writer import CAMERA, LOSSLESS, DatasetWriter, Episode, VideoEncoder, has_episodes
from egopipe.policy import Policy
from egopipe.policy.observations import AS_STORED, CheckedObservation, check_observation
from egopipe.sim.simulator import RawObservation, Start, Stretch
from egopipe.sim.wiring import Wiring
from egopipe.stages.rollout.destination import Destination
from egopipe.stages.rollout.takeovers import Supervisor

_STATE = "observation.state"


class Recorder:
    """Keeps the episodes that the lanes play, and saves them together."""

    def __init__(self, writer: DatasetWriter, policy: Policy, wiring: Wiring, expert: bool) -> None:
        self.writer, self.expert = writer, expert
        self.finished: dict[Start, Episode] = {}
        self._policy, self._is_stored = policy, bool(wiring.views)
        self._robot = replace(policy.robot, history=None)  # a row holds only the present

    def begin(self, start: Start, first: RawObservation, prompt: str | None) -> "Attempt":
        supervisor = Supervisor(self._robot.recorded["action_range"]) if self.expert else None
        return Attempt(self, start, first, prompt, supervisor)

    def as_stored(self, observation: RawObservation, prompt: str | None) -> CheckedObservation:
        given = observation | {"prompt": prompt, AS_STORED: self._is_stored}
        return check_observation(given, self._robot, self._policy.cameras, self._policy.default_prompt)

    def save(self, starts: Sequence[Start]) -> None:
        """Write the dataset, in an order that does not depend on which episode ended first."""
        episodes = [self.finished[start] for start in starts]
        if all(episode.listed["success"] is None for episode in episodes):  # the environment never says
            columns = [dict(episode.columns) for episode in episodes]
            for own in columns:
                del own["next.success"]
            episodes = [replace(each, columns=own) for each, own in zip(episodes, columns, strict=True)]
        else:
            episodes = [
                replace(each, listed={**each.listed, "success": bool(each.listed["success"])})
                for each in episodes
            ]
        self.writer.add(episodes)


class Attempt:
    """The recording of one episode. Row i has the observation from which action i was taken."""

    def __init__(
        self,
        recorder: Recorder,
        start: Start,
        first: RawObservation,
        prompt: str | None,
        supervisor: Supervisor | None,
    ) -> None:
        self._recorder, self._start, self._supervisor = recorder, start, supervisor
        seen = recorder.as_stored(first, prompt)
        self._prompt = seen.prompt
        self._encoders: dict[str, VideoEncoder] = {
            camera: recorder.writer.encoder(frame.shape[0], frame.shape[1], LOSSLESS)
            for camera, frame in seen.frames.items()
        }
        self._states: list[np.ndarray] = []
        self._actions: list[np.ndarray] = []
        self._rewards: list[float] = []
        self._successes: list[bool] = []
        self._interventions: list[bool] = []
        self._see(seen)

    @property
    def by_expert(self) -> bool:
        """Whether the expert plays the next steps."""
        return bool(self._supervisor and self._supervisor.has_control)

    def add(self, stretch: Stretch, planned: np.ndarray) -> None:
        """Append the steps that ran. `planned` are the policy's actions for them."""
        self._actions.append(stretch.actions)
        self._rewards += [each.reward for each in stretch.transitions]
        self._successes += [bool(each.success) for each in stretch.transitions]
        self._interventions += [self.by_expert] * len(stretch.actions)
        for observation in stretch.observations:
            self._see(self._recorder.as_stored(observation, self._prompt))
        if stretch.outcome:
            self._finish(stretch.outcome.success)
        elif self._supervisor and stretch.advice is not None:
            self._supervisor.watch(planned, stretch.advice)

    def _see(self, seen: CheckedObservation) -> None:
        self._states.append(seen.state)
        for camera, frame in seen.frames.items():
            self._encoders[camera].add(frame)

    def _finish(self, success: bool | None) -> None:
        length, states = len(self._rewards), np.stack(self._states)
        columns = ({_STATE: states} if states.size else {}) | {
            "action": np.concatenate(self._actions, dtype=np.float32),
            "intervention": np.array(self._interventions),
            "next.reward": np.array(self._rewards, np.float32),
            "next.success": np.array(self._successes),
            "next.done": np.arange(length) == length - 1,
        }
        videos = {CAMERA + camera: encoder.close() for camera, encoder in self._encoders.items()}
        listed = {
            "success": success,
            "intervention": any(self._interventions),
            "seed": self._start.seed,
            "sim_task": self._start.task,
        }
        self._recorder.finished[self._start] = Episode(columns, [self._prompt] * length, videos, listed)


@contextmanager
def recording(
    to: Destination, policy: Policy, settings: RolloutSettings, wiring: Wiring
) -> Iterator[Recorder]:
    """Open the folder for one rollout. Until `Recorder.save` has finished, it lists no episode."""
    robot = policy.robot
    if to.expert and "action_range" not in robot.recorded:
        raise InputError(
            "The model file does not hold the range of its actions, by which the expert tells that a policy "
            "has gone astray. Train it again, on joints or velocities, or leave out --expert."
        )

    def refuse() -> None:
        raise InputError(f"Another rollout is recording into {to.folder}. Wait, or name another folder.")

    about = to.identity | {"env": settings.env, "as_stored": True}
    about["seeds"] = [settings.seed, settings.seed + settings.episodes - 1]
    names = {_STATE: robot.state_names, "action": robot.action_names}
    with (
        DatasetWriter(to.folder, robot.rate, names, about, error=InputError) as writer,
        exclusive(to.folder / ".rollout.lock", refuse),
        writing(to.folder),
    ):
        if has_episodes(to.folder):
            refuse()
        yield Recorder(writer, policy, wiring, to.expert)
