"""The control loop's client. Only the first tick of an episode waits for the server."""

import itertools
import logging
import math
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from egopipe_client.errors import ClientError, ServerLost, Unsafe
from egopipe_client.guards.ranges import start_warnings
from egopipe_client.motion import ActionLimiter, Hold, state_as_read
from egopipe_client.observations import copy_observation
from egopipe_client.playback import EpisodeLog, Playback, Tick
from egopipe_client.replanning import default_execute
from egopipe_client.requester import Requester

if TYPE_CHECKING:
    from egopipe_client.recording import EpisodeRecorder

log = logging.getLogger("egopipe_client")

_DELAYS_KEPT = 10
_SPARE_TICKS = 2  # a margin for a reply that is slower than any before it
# The loop's rate is measured over this many ticks, and may be off by this fraction.
_TICKS_FOR_A_RATE, _SAME_RATE = 50, 0.2


@dataclass
class _Episode:
    """The client's state within one episode."""

    observations: deque[dict[str, Any]]  # the model's observation window
    began: float
    last: np.ndarray  # the previous tick's action
    playback: Playback
    log: EpisodeLog
    asked: Tick
    due: float = 0  # the time of the next tick, at `fps`
    tick: int = 0
    pending: Future[dict[str, Any] | None] | None = None
    is_stale: bool = False  # whether a person has acted since the pending request was made
    error: ClientError | None = None


class Client:
    """Return an action for each tick, while the next chunk is requested in the background.

    Args:
        url: The address that `egopipe serve` prints, or the folder of an ONNX export to run here.
        api_key: The server's key. The default is the environment variable EGOPIPE_API_KEY.
        execute: The number of ticks between two requests. The default is that of `egopipe rollout`: 8, and
            at most a quarter of a chunk with real-time chunking. The client asks sooner if the chunk would
            otherwise run out before the reply.
        chunking: How a chunk joins the previous one. The default is `trained` if the model supports it, and
            otherwise `plain`.
        fade: With `guided`, the ticks past the delay over which the previous chunk's pull fades out.
        on_warning: Whether a warning from the server raises `Unsafe` or is only logged.
        max_step: The most that an action may change in one tick: one number, or one for each dimension. The
            default is twice the largest recorded step.
        hold: What to play when there is no chunk: "last", or a function of the previous action.
        fps: The loop's rate. The default is that of the training data.
        pace: Whether `step` waits when the loop runs faster than `fps`. Only a simulator needs False.
        max_lag: How many seconds late, at `fps`, an action may be before its chunk is dropped.
        timeout: How many seconds to wait for a connection or a reply.
        copy_frames: Whether to copy camera frames. If False, nothing may write into a frame once the client
            has it.
        record: A folder in which to record the episodes.
        arm: The side of an A/B test that the recorded trials belong to.
    """

    def __init__(
        self,
        url: str | os.PathLike[str] = "ws://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        execute: int | None = None,
        chunking: Literal["plain", "guided", "trained"] | None = None,
        fade: int = 0,
        on_warning: Literal["stop", "log"] = "stop",
        max_step: ArrayLike | None = None,
        hold: Hold | None = None,
        fps: float | None = None,
        pace: bool = True,
        max_lag: float = 0.5,
        timeout: float = 10.0,
        copy_frames: bool = True,
        record: str | os.PathLike[str] | None = None,
        arm: Literal["a", "b"] = "a",
    ) -> None:
        _check_choice("on_warning", on_warning, ("stop", "log"))
        _check_choice("arm", arm, ("a", "b"))
        for name, value in {"execute": execute, "fps": fps, "max_lag": max_lag, "timeout": timeout}.items():
            if value is not None and not (
                isinstance(value, int | float | np.number) and 0 < value < math.inf
            ):
                raise ClientError(f"{name} is {value!r}. Give a number above 0.")
        if not isinstance(fade, int) or fade < 0:
            raise ClientError(f"fade is {fade!r}. Give a number of ticks, from 0.")
        self._on_warning, self._max_lag = on_warning, max_lag
        self._copy_frames, self._fade, self._pace = copy_frames, fade, pace
        self._episode: _Episode | None = None
        self._delays: deque[int] = deque(maxlen=_DELAYS_KEPT)
        self._recording: EpisodeRecorder | None = None
        self._worker = ThreadPoolExecutor(1, "egopipe-client")
        self._requester = Requester(url, api_key, timeout, on_warning)
        try:
            metadata = self.metadata
            if chunking is not None:
                _check_choice("chunking, for this model,", chunking, metadata["chunkings"])
            if fps is None and metadata.get("fps_is_guessed"):
                raise ClientError(
                    f"The model's recordings state no frame rate, and {metadata['fps']:g} Hz is only a "
                    "guess, so the robot could move too fast or too slowly. Pass `fps`, the rate at which "
                    "they were recorded, divided by any `actions.stride`."
                )
            self.fps: float = fps or metadata["fps"]
            self.chunking: str = chunking or ("trained" if "trained" in metadata["chunkings"] else "plain")
            self._execute = execute or default_execute(metadata["horizon"], self.chunking)
            self._motion = ActionLimiter(metadata, max_step, hold)
            if record is not None:
                self._recording = _recording(record, metadata, self.fps, arm)
        except BaseException:
            self._requester.close()
            raise

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def metadata(self) -> dict[str, Any]:
        """The server's description of its model."""
        return self._requester.metadata

    @property
    def holding(self) -> bool:
        """Whether the last action was a hold, for lack of a chunk."""
        return self._episode is not None and self._episode.playback.holding

    @property
    def delay(self) -> int:
        """The longest time, in ticks, that any of the last few chunks took to arrive."""
        return max(self._delays, default=0)

    @property
    def limiting(self) -> bool:
        """Whether `max_step` cut the last action short."""
        return self._motion.is_binding and not self.holding

    def ticks(self, count: int | None = None) -> Iterator[int]:
        """Yield tick numbers at `fps`, `count` times or forever.

        After a late tick it keeps that rate, and does not hurry to catch up.
        """
        due = time.monotonic()
        for tick in itertools.count() if count is None else range(count):
            time.sleep(max(0, due - time.monotonic()))
            yield tick
            # The first tick waits for the server, so the second is timed from its end.
            earliest = time.monotonic() + (1 / self.fps if tick == 0 else 0)
            due = max(due + 1 / self.fps, earliest)

    def step(self, observation: Mapping[str, Any], takeover: ArrayLike | None = None) -> np.ndarray:
        """Return this tick's action. Always play that one, since it is what is recorded.

        After an error, every call raises it again until `end_episode`. A takeover also ends `Unsafe`.

        Args:
            observation: A dict with `state`, `images` by camera name, and optionally `prompt`.
            takeover: A person's action, while the person has control. It is returned in place of the
                policy's, limited by `max_step`. Once it is None again, the robot holds until the policy has
                planned from there.
        """
        persons = None if takeover is None else self._checked_action("takeover", takeover)
        episode = self._episode or self._begin(copy_observation(observation, self._copy_frames), persons)
        if persons is not None and isinstance(episode.error, Unsafe):
            episode.error = None  # only the policy is out of its depth
        if episode.error:
            raise episode.error
        try:
            return self._step(episode, observation, persons)
        except ClientError as error:
            episode.error = error
            raise

    def executed(self, action: ArrayLike) -> None:
        """Report what the robot's driver made of the last `step`'s action, if it may change it.

        That action is recorded instead, and the next is limited from it. A person's action belongs in
        `step(observation, takeover=action)`: here it would be recorded as the policy's.
        """
        if not (episode := self._episode) or episode.error:
            raise ClientError("executed reports on the action that `step` returned, so call it after that.")
        episode.last = self._checked_action("The executed action", action)
        if self._recording:
            self._recording.replace_last_action(episode.last)

    def end_episode(self, success: bool | None = None) -> None:
        """Discard the current chunk, and save the episode if it is being recorded.

        Args:
            success: Whether the task was done, by anyone. If it is given, the episode also gets a row in
                `trials.csv`, where one with a takeover counts as the policy's failure.
        """
        if success not in (None, True, False):
            raise ClientError(f"success is {success!r}. Give True or False, or None if it is not known.")
        episode, self._episode = self._episode, None
        if episode and self._recording:
            self._recording.finish(None if success is None else bool(success))
        elif self._recording and success is not None:
            log.warning("No tick of this episode ran, so trials.csv gets no row. Add one if it should count.")

    def close(self) -> None:
        """End the episode, and close the connection."""
        try:
            self.end_episode()
        finally:
            self._requester.close()
            self._worker.shutdown()
            self._requester.close()  # the worker may have been reconnecting
            if recording := self._recording:
                self._recording = None
                recording.close()

    def _checked_action(self, what: str, given: ArrayLike) -> np.ndarray:
        width = self.metadata["action_dim"]
        with suppress(TypeError, ValueError):
            if (action := np.array(given, np.float32)).shape == (width,) and np.isfinite(action).all():
                return action
        raise ClientError(
            f"{what} is {given!r:.80}. Give {width} finite numbers, in the order and units of the policy's."
        )

    def _step(
        self, episode: _Episode, observation: Mapping[str, Any], persons: np.ndarray | None
    ) -> np.ndarray:
        """Take in any reply, choose this tick's action, and start the next request if one is due."""
        # A faster loop would speed the robot up. One tick of slack leaves a jittery loop alone.
        if self._pace and (early := episode.due - 1 / self.fps - time.monotonic()) > 0:
            time.sleep(early)
        now = Tick(episode.tick, time.monotonic())
        episode.due = max(episode.due, now.time) + 1 / self.fps
        episode.playback.change_hands(by_person=persons is not None)
        if persons is not None:
            episode.is_stale = episode.pending is not None
        self._collect(episode, now)
        planned, before = episode.playback.planned(now), episode.last
        may_ask = episode.pending is None and persons is None
        is_due = may_ask and (
            now.tick - episode.asked.tick >= self._execute or len(planned) <= self.delay + _SPARE_TICKS
        )
        if now.tick == 0 and self.holding:
            is_due = False  # the first chunk was dropped as outdated, and this observation is just as old
        if is_due or self._recording or len(self.metadata["history"]) > 1:
            episode.observations.append(copy_observation(observation, self._copy_frames))
        if persons is not None:
            episode.last = self._motion.taken_over(persons, before)
        elif len(planned):
            episode.last = self._motion.play(planned[0], before)
        else:
            episode.last = self._motion.held(before)
        episode.tick += 1
        if now.tick == _TICKS_FOR_A_RATE:
            _check_rate(now.tick / (now.time - episode.began), self.fps)
        action = episode.last.copy()
        # Wake the other threads last, since they compete for the GIL.
        if self._recording:
            self._recording.add(episode.observations[-1], episode.last, persons is not None, self.holding)
        if is_due and self._requester.link.is_open:
            episode.asked = now
            episode.pending = self._worker.submit(
                self._ask, list(episode.observations), planned, before, self.delay
            )
        elif is_due:
            episode.pending = self._worker.submit(self._requester.reconnect)
        return action

    def _begin(self, first: dict[str, Any], persons: np.ndarray | None) -> _Episode:
        """Start an episode, and wait for its first chunk.

        The robot stands still meanwhile, so the chunk starts when it arrives.
        """
        called = connected = time.monotonic()

        def ask() -> tuple[dict[str, Any], float]:
            nonlocal connected
            if not self._requester.link.is_open:
                self._requester.reconnect()
                connected = time.monotonic()
            started = time.monotonic()
            # It is the same kind of request as the later ones, so that its time predicts theirs.
            nothing = np.zeros((0, self.metadata["action_dim"]), np.float32)
            return self._ask([first], nothing, nothing, 0), time.monotonic() - started

        reply, seconds = self._worker.submit(self._requester.retry, ask).result()
        episode_log = EpisodeLog()
        if not reply.get("warnings") and self.metadata["state_dim"]:
            state = state_as_read(self.metadata, first["state"])
            reply = {**reply, "warnings": start_warnings(self.metadata, state)}
        # A person who acts from the start drops the policy's chunk, so a warning about it stops nothing.
        chunk = self._accepted(reply, episode_log) if persons is None else persons[None]
        now = Tick(0, time.monotonic())
        if not self._delays:
            self._delays.append(math.ceil(seconds * self.fps))
        observations: deque[dict[str, Any]] = deque(maxlen=1 - self.metadata["history"][0])
        self._motion.begin_episode()
        last = self._motion.standstill(first.get("state"), chunk[0])
        playback = Playback(chunk, now, self.fps, self._max_lag, episode_log)
        if connected - called > self._max_lag:
            playback.hold("away", "The robot holds for a fresh observation, since the server was away.")
        self._episode = _Episode(observations, now.time, last, playback, episode_log, now)
        return self._episode

    def _collect(self, episode: _Episode, now: Tick) -> None:
        """Switch to the requested chunk if it has arrived, or hold if the connection was lost."""
        if episode.pending is None or not episode.pending.done():
            return
        answer, episode.pending = episode.pending, None
        if episode.is_stale:  # a lost connection shows again at the next request
            episode.is_stale = False
            return
        try:
            reply = answer.result()
        except ServerLost as error:
            episode.playback.hold("lost", f"{error} The robot holds while the client reconnects.")
            return
        if reply is None:  # it only reconnected
            return
        chunk = self._accepted(reply, episode.log)
        if episode.playback.driver == "nobody":
            self._motion.pace_parked_joints(episode.last, chunk[0])
        episode.playback.switch(chunk, episode.asked, now, is_plain=self.chunking == "plain")
        if (ticks := now.tick - episode.asked.tick) < len(chunk):  # a later chunk is never played
            self._delays.append(ticks)
        if self.chunking == "trained" and self.delay > self.metadata["max_delay"]:
            episode.log.once(
                "delay",
                f"Chunks take {self.delay} ticks, and the model was trained for "
                f"{self.metadata['max_delay']}, so they may not join smoothly. Raise model.max_delay, or "
                'pass chunking="guided".',
            )

    def _accepted(self, reply: Mapping[str, Any], episode_log: EpisodeLog) -> np.ndarray:
        """Return a reply's actions, after raising or logging its warnings."""
        warnings = reply.get("warnings", [])
        if warnings and self._on_warning == "stop":
            raise Unsafe(warnings)
        for text in warnings:  # logged once for each opening, since the numbers after it vary
            episode_log.once(text.partition(":")[0], text)
        return self._requester.actions_in(reply)

    def _ask(
        self, observations: Sequence[dict[str, Any]], planned: np.ndarray, last: np.ndarray, delay: int
    ) -> dict[str, Any]:
        """Request a chunk. With real-time chunking, also send the actions that play until it arrives."""
        if self.chunking == "plain":
            return self._requester.ask(observations, {})
        # Past half a chunk, the robot would run out of actions anyway.
        delay = min(delay, self.metadata["horizon"] // 2)
        if self.chunking == "trained":
            delay = min(delay, self.metadata["max_delay"])
        previous = self._motion.simulate(planned[: delay + self._fade], last, delay)
        joining = {"previous": previous, "delay": delay, "chunking": self.chunking}
        return self._requester.ask(observations, joining)


def _check_rate(rate: float, fps: float) -> None:
    """Warn if the loop's measured rate is far below `fps`."""
    if rate < (1 - _SAME_RATE) * fps:
        log.warning(
            "The loop runs at %.3g Hz, and the actions are meant for %g. Make it faster, or pass `fps` if "
            "that is intended.",
            *(rate, fps),
        )


def _check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ClientError(f"{name} cannot be {value!r}. Choose from: {', '.join(choices)}.")


def _recording(
    folder: str | os.PathLike[str], metadata: Mapping[str, Any], fps: float, arm: str
) -> "EpisodeRecorder":
    try:
        from egopipe_client.recording import EpisodeRecorder
    except ImportError as error:
        raise ClientError(
            f"Recording needs pyarrow and filelock ({error}). Install the client's extra `record`."
        ) from None
    return EpisodeRecorder(folder, metadata, fps, arm)
