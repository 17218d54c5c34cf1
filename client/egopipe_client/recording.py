"""Record what a robot saw and did in the background, encoding the cameras in parallel."""

import os
import re
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import av
import numpy as np
from filelock import FileLock

from egopipe_client.dataset import TrialWriter
from egopipe_client.errors import ClientError
from egopipe_client.lerobot_files.layout import CAMERA
from egopipe_client.lerobot_files.videos import COMPACT, VideoEncoder
from egopipe_client.lerobot_files.writer import Episode
from egopipe_client.observations import as_rgb
from egopipe_client.trials import TrialsFile

_MOST_SECONDS_BEHIND = 10
_STATE = "observation.state"


@dataclass
class _Seen:
    """The observations of an episode that is being recorded."""

    shapes: dict[str, Any]  # by LeRobot's key
    encoders: dict[str, VideoEncoder]
    states: list[np.ndarray] = field(default_factory=list)
    tasks: list[str] = field(default_factory=list)
    is_truncated: bool = False


class EpisodeRecorder:
    """Record one episode after another into a dataset folder, with their outcomes in `trials.csv`."""

    def __init__(
        self, folder: str | os.PathLike[str], metadata: Mapping[str, Any], fps: float, arm: str
    ) -> None:
        if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(folder)):
            raise ClientError(f"record is the address {folder}. Give a local folder, and copy it afterwards.")
        self._root = root = Path(folder).expanduser().absolute()
        self._run_with_client_errors(self._trials)
        names = {_STATE: metadata["state_names"], "action": metadata["action_names"]}
        self._dataset = TrialWriter(root, fps, names, error=ClientError)
        self._keeps_takeovers = self._dataset.keeps("intervention")
        self._fps, self._arm, self._default_task = fps, arm, metadata["default_prompt"] or ""
        self._model = metadata.get("model_id") or ""
        self._worker = ThreadPoolExecutor(1, "egopipe-recording")
        self._encoders = ThreadPoolExecutor(thread_name_prefix="egopipe-encoding")
        self._unwritten: deque[Future[None]] = deque()
        self._seen: _Seen | None = None  # only the worker uses it
        self._actions: list[np.ndarray] = []
        self._interventions: list[bool] = []
        self._holds: list[bool] = []
        self._is_cut = False  # at a takeover that the folder has no place for

    def add(
        self, observation: Mapping[str, Any], action: np.ndarray, intervention: bool, holding: bool
    ) -> None:
        """Queue one tick for writing, and raise any error from an earlier tick."""
        while self._unwritten and self._unwritten[0].done():
            self._unwritten.popleft().result()
        if len(self._unwritten) > _MOST_SECONDS_BEHIND * self._fps:
            raise ClientError(
                f"The recording is {_MOST_SECONDS_BEHIND} s behind the robot, and would fill the memory. "
                "Give the client smaller frames, or a faster processor or disk."
            )
        if self._is_cut or (intervention and not self._keeps_takeovers):
            self._is_cut = True  # an error now would take the robot out of the person's hands
            return
        self._actions.append(action)
        self._interventions.append(intervention)
        self._holds.append(holding)
        self._unwritten.append(
            self._worker.submit(self._run_with_client_errors, self._write, observation, action.shape)
        )

    def replace_last_action(self, action: np.ndarray) -> None:
        if not self._is_cut:
            self._actions[-1] = action

    def finish(self, success: bool | None) -> None:
        """Save the frames that could be written, then raise the error of any that could not."""
        unwritten, self._unwritten = self._unwritten, deque()
        acted = np.array(self._actions, np.float32), np.array(self._interventions), np.array(self._holds)
        self._actions, self._interventions, self._holds = [], [], []
        was_cut, self._is_cut = self._is_cut, False
        if was_cut:
            success = False  # what is kept is the policy's part
        self._worker.submit(self._run_with_client_errors, self._save, *acted, success).result()
        for each in unwritten:
            each.result()
        if was_cut:
            raise ClientError(
                f"Release 0.2 began {self._root}, so it has no place for takeovers. This episode is kept as "
                "a failure, up to its takeover. Record to a new folder."
            )

    def close(self) -> None:
        self._worker.shutdown()
        self._encoders.shutdown()
        self._dataset.close()

    def _trials(self) -> TrialsFile:
        return TrialsFile(self._root / "trials.csv")

    def _run_with_client_errors(self, work: Any, *arguments: Any) -> None:
        try:
            work(*arguments)
        except (OSError, av.FFmpegError) as error:
            raise ClientError(f"Cannot record to {self._root}: {error}. Check its disk.") from error

    def _write(self, observation: Mapping[str, Any], action_shape: tuple[int, ...]) -> None:
        """Append one observation to the episode. The first opens the videos."""
        state = np.asarray([] if observation.get("state") is None else observation["state"], np.float32)
        images: dict[str, Any] = {CAMERA + name: as_rgb(each) for name, each in observation["images"].items()}
        shapes: dict[str, Any] = {key: getattr(rgb, "shape", None) for key, rgb in images.items()}
        shapes |= {"action": action_shape} | ({_STATE: state.shape} if state.size else {})
        seen = self._seen = self._seen or self._begin(shapes)
        if seen.is_truncated or shapes != seen.shapes:
            seen.is_truncated = True
            raise ClientError(
                f"The recording ends after {len(seen.tasks)} ticks, where the observation changed from "
                f"{seen.shapes}. Give the same cameras and sizes throughout an episode."
            )
        seen.is_truncated = True  # if a frame fails, later ones would be paired with the wrong actions
        for done in wait([self._encoders.submit(seen.encoders[key].add, images[key]) for key in images]).done:
            done.result()
        seen.is_truncated = False
        seen.states.append(state)
        seen.tasks.append(str(observation.get("prompt") or self._default_task))

    def _begin(self, shapes: dict[str, Any]) -> _Seen:
        seen = self._seen = _Seen(shapes, {}, is_truncated=True)  # until the videos are open
        for key, shape in shapes.items():
            if shape is None:
                raise ClientError(
                    f"The camera {key.removeprefix(CAMERA)!r} cannot be recorded. It needs RGB frames."
                )
        self._trials()
        self._dataset.check(shapes)
        for key, shape in shapes.items():
            if key.startswith(CAMERA):
                seen.encoders[key] = self._dataset.encoder(shape[0], shape[1], COMPACT)
        seen.is_truncated = False
        return seen

    def _save(
        self, actions: np.ndarray, interventions: np.ndarray, holds: np.ndarray, success: bool | None
    ) -> None:
        """Flush the videos, and add the episode to the dataset and to the trials."""
        seen, self._seen = self._seen, None
        if not (seen and (length := len(seen.tasks))):
            return
        is_last = np.arange(length) == length - 1
        succeeds = is_last & bool(success)
        columns = ({_STATE: np.stack(seen.states)} if _STATE in seen.shapes else {}) | {
            "action": actions[:length],
            "intervention": interventions[:length],
            "awaiting_policy": holds[:length],
            "next.reward": succeeds.astype(np.float32),
            "next.success": succeeds,
            "next.done": is_last,
        }
        videos = {key: encoder.close() for key, encoder in seen.encoders.items()}
        takeovers = int(np.diff(interventions.astype(int), prepend=0).clip(0).sum())
        listed = {"success": success, "intervention": bool(takeovers)}
        number = self._dataset.add([Episode(columns, seen.tasks, videos, listed)])
        if success is not None:
            trial = {"episode": number, "arm": self._arm, "ticks": length, "held_ticks": holds[:length].sum()}
            # A trial judges the policy, so one in which a person helped is a failure.
            trial |= {"success": int(success and not takeovers), "takeovers": takeovers, "model": self._model}
            with FileLock(self._root / ".trials.lock"):  # several clients may share the folder
                self._trials().add(trial)
