"""Record observations and actions in the background, encoding the cameras in parallel."""

import os
import re
import tempfile
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np

from egopipe_client.dataset import CAMERA, DatasetWriter, PartialEpisode
from egopipe_client.errors import ClientError
from egopipe_client.observations import as_rgb

_MOST_SECONDS_BEHIND = 10
_ENCODING = {"crf": "15", "preset": "ultrafast", "g": "10", "threads": "1"}


class EpisodeRecorder:
    """Record one episode after another into a dataset folder."""

    def __init__(
        self, folder: str | os.PathLike[str], metadata: Mapping[str, Any], fps: float, arm: str
    ) -> None:
        if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(folder)):
            raise ClientError(f"record is the address {folder}. Give a local folder, and copy it afterwards.")
        self._dataset = DatasetWriter(Path(folder).expanduser().absolute(), metadata, fps)
        self._fps, self._arm, self._default_task = fps, arm, metadata["default_prompt"] or ""
        self._worker = ThreadPoolExecutor(1, "egopipe-recording")
        self._encoders = ThreadPoolExecutor(thread_name_prefix="egopipe-encoding")
        self._unwritten: deque[Future[None]] = deque()
        self._episode: PartialEpisode | None = None
        self._videos: dict[str, tuple[Any, Any]] = {}

    def add(self, observation: Mapping[str, Any], action: np.ndarray) -> None:
        """Queue one tick for writing, and raise any error from an earlier tick."""
        while self._unwritten and self._unwritten[0].done():
            self._unwritten.popleft().result()
        if len(self._unwritten) > _MOST_SECONDS_BEHIND * self._fps:
            raise ClientError(
                f"The recording is {_MOST_SECONDS_BEHIND} s behind the robot, and would fill the memory. "
                "Give the client smaller frames, or a faster processor or disk."
            )
        self._unwritten.append(
            self._worker.submit(self._run_with_client_errors, self._write, observation, action)
        )

    def finish(self, success: bool | None, held: int) -> None:
        """Save the frames that could be written, then raise the error of any that could not."""
        unwritten, self._unwritten = self._unwritten, deque()
        self._worker.submit(self._run_with_client_errors, self._save, success, held).result()
        for each in unwritten:
            each.result()

    def _run_with_client_errors(self, work: Any, *arguments: Any) -> None:
        try:
            work(*arguments)
        except (OSError, av.FFmpegError) as error:
            raise ClientError(f"Cannot record to {self._dataset.root}: {error}. Check its disk.") from error

    def _write(self, observation: Mapping[str, Any], action: np.ndarray) -> None:
        """Append one tick to the episode. The first tick opens the videos."""
        state = np.asarray([] if observation.get("state") is None else observation["state"], np.float32)
        images = {CAMERA + name: as_rgb(image) for name, image in observation["images"].items()}
        shapes = {key: getattr(rgb, "shape", None) for key, rgb in images.items()}
        shapes |= {"action": action.shape} | ({"observation.state": state.shape} if state.size else {})
        if self._episode is None:
            self._dataset.check_shapes(shapes)
            self._episode = PartialEpisode(
                Path(tempfile.mkdtemp(prefix=".partial-", dir=self._dataset.root)), shapes
            )
            self._videos = {key: self._open_video(self._episode, key) for key in images}
        episode = self._episode
        if episode.is_truncated or shapes != episode.shapes:
            episode.is_truncated = True
            raise ClientError(
                f"The recording ends after {len(episode.actions)} ticks, where the observation changed from "
                f"{episode.shapes}. Give the same cameras and sizes throughout an episode."
            )
        encode = partial(self._encode, len(episode.actions))
        for done in wait([self._encoders.submit(encode, *each) for each in images.items()]).done:
            done.result()
        episode.states.append(state)
        episode.actions.append(action)
        episode.tasks.append(str(observation.get("prompt") or self._default_task))

    def _encode(self, tick: int, key: str, rgb: Any) -> None:
        file, stream = self._videos[key]
        frame = av.VideoFrame.from_ndarray(rgb, format="rgb24")
        frame.pts = tick
        file.mux(stream.encode(frame))

    def _open_video(self, episode: PartialEpisode, key: str) -> tuple[Any, Any]:
        file = av.open(str(episode.video(key)), "w")
        stream: Any = file.add_stream("libx264", Fraction(self._fps).limit_denominator(1001), _ENCODING)
        stream.height, stream.width, _ = episode.shapes[key]
        stream.pix_fmt = "yuv444p"  # allows odd sizes, and keeps the colours of small frames
        return file, stream

    def _save(self, success: bool | None, held: int) -> None:
        """Flush the videos, and add the episode to the dataset."""
        episode, self._episode = self._episode, None
        videos, self._videos = self._videos, {}
        for file, stream in videos.values():
            with file:
                file.mux(stream.encode())
        if episode and episode.actions:
            self._dataset.add(episode, self._arm, success, held)
