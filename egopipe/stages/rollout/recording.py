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
from egopipe.data.lerobot_files.layout import CAMERA, has_episodes
from egopipe.data.lerobot_files.videos import LOSSLESS, VideoEncoder
from egopipe.data.lerobot_files.writer import DatasetWriter, Episode
from egopipe.policy import Policy
from egopipe.policy.observations import CheckedObservation
from egopipe.sim.simulator import Start
from egopipe.sim.wiring import Wiring
from egopipe.stages.rollout.attempts import Attempt, Recorder
from egopipe.stages.rollout.destination import Destination

_STATE = "observation.state"


class _DatasetRecorder(Recorder):
    def __init__(self, writer: DatasetWriter, policy: Policy, wiring: Wiring, expert: bool) -> None:
        super().__init__(policy, wiring, expert)
        self.writer = writer
        self.finished: dict[Start, Episode] = {}

    def begin(self, start: Start) -> Attempt:
        return _VideoAttempt(self, start)

    def save(self, starts: Sequence[Start]) -> None:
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


class _VideoAttempt(Attempt):
    def __init__(self, recorder: _DatasetRecorder, start: Start) -> None:
        super().__init__(recorder, start)
        self._dataset = recorder
        self._encoders: dict[str, VideoEncoder] = {}
        self._states: list[np.ndarray] = []

    def keep(self, seen: CheckedObservation | None) -> None:
        assert seen
        self._states.append(seen.state)
        for camera, frame in seen.frames.items():
            if camera not in self._encoders:
                self._encoders[camera] = self._dataset.writer.encoder(
                    frame.shape[0], frame.shape[1], LOSSLESS
                )
            self._encoders[camera].add(frame)

    def finish(self, success: bool | None) -> None:
        length, states = len(self.rewards), np.stack(self._states)
        columns = ({_STATE: states} if states.size else {}) | {
            "action": np.concatenate(self.actions, dtype=np.float32),
            "intervention": np.array(self.interventions),
            "next.reward": np.array(self.rewards, np.float32),
            "next.success": np.array(self.successes),
            "next.done": np.arange(length) == length - 1,
        }
        videos = {CAMERA + camera: encoder.close() for camera, encoder in self._encoders.items()}
        listed = {
            "success": success,
            "intervention": any(self.interventions),
            "seed": self.start.seed,
            "sim_task": self.start.task,
        }
        self._dataset.finished[self.start] = Episode(columns, [self.prompt] * length, videos, listed)


@contextmanager
def recording(
    to: Destination, policy: Policy, settings: RolloutSettings, wiring: Wiring
) -> Iterator[Recorder]:
    """Open the folder for one rollout. Until `Recorder.save` has finished, it lists no episode."""
    robot = policy.robot

    def refuse() -> None:
        raise InputError(f"Another rollout is recording into {to.folder}. Wait, or name another folder.")

    about = to.identity | {"env": settings.env}
    edits = {name: (*robot.view(name), robot.crop(name)) for name in policy.cameras}
    about["frame_edits"] = {  # so that `convert` does not repeat them
        CAMERA + name: {"turn": turn, "flip": flip, "crop": crop}
        for name, (turn, flip, crop) in edits.items()
        if turn or flip or crop
    }
    about["seeds"] = [settings.seed, settings.seed + settings.episodes - 1]
    names = {_STATE: robot.state_names, "action": robot.action_names}
    with (
        DatasetWriter(to.folder, robot.rate, names, about, error=InputError) as writer,
        exclusive(to.folder / ".rollout.lock", refuse),
        writing(to.folder),
    ):
        if has_episodes(to.folder):
            refuse()
        yield _DatasetRecorder(writer, policy, wiring, to.expert)
