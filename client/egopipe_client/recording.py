"""Recording what the robot saw and did, in the background, with the cameras side by side."""

import os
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

from egopipe_client.dataset import CAMERA, Dataset, Take
from egopipe_client.errors import ClientError
from egopipe_client.observations import as_picture

_MOST_SECONDS_BEHIND = 10
_ENCODING = {"crf": "15", "preset": "ultrafast", "g": "10", "threads": "1"}


class Recording:
    def __init__(
        self, folder: str | os.PathLike[str], metadata: Mapping[str, Any], fps: float, arm: str
    ) -> None:
        self._dataset = Dataset(Path(folder).expanduser().absolute(), metadata, fps)
        self._fps, self._arm, self._default_task = fps, arm, metadata["default_prompt"] or ""
        self._worker = ThreadPoolExecutor(1, "egopipe-recording")
        self._encoders = ThreadPoolExecutor(thread_name_prefix="egopipe-encoding")
        self._unwritten: deque[Future[None]] = deque()
        self._take: Take | None = None
        self._videos: dict[str, tuple[Any, Any]] = {}

    def add(self, observation: Mapping[str, Any], action: np.ndarray) -> None:
        while self._unwritten and self._unwritten[0].done():
            self._unwritten.popleft().result()
        if len(self._unwritten) > _MOST_SECONDS_BEHIND * self._fps:
            raise ClientError(
                f"The recording is {_MOST_SECONDS_BEHIND} s behind the robot, and would fill the memory. "
                "Give the client smaller frames, or a faster processor or disk."
            )
        self._unwritten.append(self._worker.submit(self._explained, self._write, observation, action))

    def finish(self, success: bool | None, held: int) -> None:
        """Save the frames that could be written, and then raise the error of any other."""
        unwritten, self._unwritten = self._unwritten, deque()
        self._worker.submit(self._explained, self._save, success, held).result()
        for each in unwritten:
            each.result()

    def _explained(self, work: Any, *arguments: Any) -> None:
        try:
            work(*arguments)
        except (OSError, av.FFmpegError) as error:
            raise ClientError(f"Cannot record to {self._dataset.root}: {error}. Check its disk.") from error

    def _write(self, observation: Mapping[str, Any], action: np.ndarray) -> None:
        state = np.asarray([] if observation.get("state") is None else observation["state"], np.float32)
        pictures = {CAMERA + name: as_picture(image) for name, image in observation["images"].items()}
        shapes = {key: getattr(picture, "shape", None) for key, picture in pictures.items()}
        shapes |= {"action": action.shape} | ({"observation.state": state.shape} if state.size else {})
        if self._take is None:
            self._dataset.check_shapes(shapes)
            self._take = Take(Path(tempfile.mkdtemp(prefix=".partial-", dir=self._dataset.root)), shapes)
            self._videos = {key: self._opened(self._take, key) for key in pictures}
        take = self._take
        if take.is_cut or shapes != take.shapes:
            take.is_cut = True
            raise ClientError(
                f"The recording ends after {len(take.actions)} ticks, where the observation changed from "
                f"{take.shapes}. Give the same cameras and sizes throughout an episode."
            )
        encode = partial(self._encode, len(take.actions))
        for done in wait([self._encoders.submit(encode, *each) for each in pictures.items()]).done:
            done.result()
        take.states.append(state)
        take.actions.append(action)
        take.tasks.append(str(observation.get("prompt") or self._default_task))

    def _encode(self, tick: int, key: str, picture: Any) -> None:
        file, stream = self._videos[key]
        frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
        frame.pts = tick
        file.mux(stream.encode(frame))

    def _opened(self, take: Take, key: str) -> tuple[Any, Any]:
        file = av.open(str(take.video(key)), "w")
        stream: Any = file.add_stream("libx264", Fraction(self._fps).limit_denominator(1001), _ENCODING)
        stream.height, stream.width, _ = take.shapes[key]
        stream.pix_fmt = "yuv444p"  # it takes odd sizes, and keeps the colours of small frames
        return file, stream

    def _save(self, success: bool | None, held: int) -> None:
        take, self._take = self._take, None
        videos, self._videos = self._videos, {}
        for file, stream in videos.values():
            with file:
                file.mux(stream.encode())
        if take and take.actions:
            self._dataset.add(take, self._arm, success, held)
