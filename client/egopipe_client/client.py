"""The control loop's client. Only the first tick of an episode waits for the server."""

import itertools
import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from egopipe_client.errors import ClientError, ServerLost, Unsafe
from egopipe_client.link import Link
from egopipe_client.local import LocalLink, is_folder
from egopipe_client.motion import ActionLimiter, Hold
from egopipe_client.observations import Shrinker, copy_observation

if TYPE_CHECKING:
    from egopipe_client.recording import EpisodeRecorder

log = logging.getLogger("egopipe_client")

_MODEL_KEYS = (  # the metadata that must be the same after a reconnection
    *("state_dim", "action_dim", "state_names", "action_names", "state_kept", "targets"),
    *("horizon", "fps", "history", "image_sizes", "chunkings", "max_delay", "stretching"),
    *("rotations", "turns", "convention", "action_range", "default_prompt"),
    *("model_date", "model_step", "ema"),
)
_SECONDS_BETWEEN_ATTEMPTS = 0.1
_DELAYS_KEPT = 10
_SPARE_TICKS = 2  # a margin for a reply that is slower than any before it
# The loop's rate is measured over this many ticks, and may be off by this fraction.
_TICKS_FOR_A_RATE, _SAME_RATE = 50, 0.2


@dataclass(frozen=True)
class _Tick:
    """A tick's number and time. A chunk's first action belongs to the tick of its observation."""

    tick: int
    time: float


@dataclass
class _Episode:
    """The client's state within one episode."""

    observations: deque[dict[str, Any]]  # the model's observation window
    began: float
    last: np.ndarray  # the previous tick's action
    chunk: np.ndarray
    chunk_from: _Tick
    asked: _Tick
    due: float = 0  # the time of the next tick, at `fps`
    tick: int = 0
    held: int = 0
    pending: Future[dict[str, Any] | None] | None = None
    is_stale: bool = False  # whether a person has acted since the pending request was made
    driver: Literal["policy", "person", "nobody"] = "policy"  # nobody from a takeover's end to the next chunk
    error: ClientError | None = None
    logged: set[str] = field(default_factory=set)


class Client:
    """Return an action for each tick, while the next chunk is requested in the background.

    Args:
        url: The address that `egopipe serve` prints, or the folder of an ONNX export to run here.
        api_key: The server's key. The default is the environment variable EGOPIPE_API_KEY.
        execute: The number of ticks between two requests. The default is half a chunk, or a quarter with
            real-time chunking, which ties each chunk to the one before and so needs fresher plans.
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
        self.holding = self._is_closed = False
        self._on_warning, self._max_lag, self._timeout = on_warning, max_lag, timeout
        self._copy_frames, self._fade, self._pace = copy_frames, fade, pace
        self._episode: _Episode | None = None
        self._delays: deque[int] = deque(maxlen=_DELAYS_KEPT)
        self._recording: EpisodeRecorder | None = None
        self._worker = ThreadPoolExecutor(1, "egopipe-client")
        key = api_key or os.environ.get("EGOPIPE_API_KEY")
        self._link = LocalLink(url) if is_folder(url) else Link(os.fspath(url), key, timeout)
        try:
            self.metadata = metadata = self._retry(self._link.open)
            self._check_server(chunking)
            if fps is None and metadata.get("fps_is_guessed"):
                raise ClientError(
                    f"The model's recordings state no frame rate, and {metadata['fps']:g} Hz is only a "
                    "guess, so the robot could move too fast or too slowly. Pass `fps`, the rate at which "
                    "they were recorded, divided by any `actions.stride`."
                )
            self.fps: float = fps or metadata["fps"]
            self.chunking: str = chunking or ("trained" if "trained" in metadata["chunkings"] else "plain")
            self._execute = execute or max(1, metadata["horizon"] // (2 if self.chunking == "plain" else 4))
            self._motion, self._shrink = (
                ActionLimiter(metadata, max_step, hold),
                Shrinker(metadata["image_sizes"]),
            )
            if record is not None:
                self._recording = _recording(record, metadata, self.fps, arm)
        except BaseException:
            self._link.close()
            raise

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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
        episode, self._episode, self.holding = self._episode, None, False
        if episode and self._recording:
            self._recording.finish(None if success is None else bool(success), episode.held)
        elif self._recording and success is not None:
            log.warning("No tick of this episode ran, so trials.csv gets no row. Add one if it should count.")

    def close(self) -> None:
        """End the episode, and close the connection."""
        self._is_closed = True
        try:
            self.end_episode()
        finally:
            self._link.close()  # this also ends a request in flight
            self._worker.shutdown()
            self._link.close()  # the worker may have been reconnecting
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
        now = _Tick(episode.tick, time.monotonic())
        episode.due = max(episode.due, now.time) + 1 / self.fps
        self._change_hands(episode, by_person=persons is not None)
        self._collect(episode, now)
        planned = self._planned(episode, now) if persons is None else episode.chunk
        before = episode.last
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
        episode.held += self.holding
        if now.tick == _TICKS_FOR_A_RATE:
            self._check_rate(now.tick / (now.time - episode.began))
        action = episode.last.copy()
        # Wake the other threads last, since they compete for the GIL.
        if self._recording:
            self._recording.add(episode.observations[-1], episode.last, persons is not None)
        if is_due and self._link.is_open:
            episode.asked = now
            episode.pending = self._worker.submit(
                self._ask, list(episode.observations), planned, before, self.delay
            )
        elif is_due:
            episode.pending = self._worker.submit(self._reconnect)
        return action

    def _change_hands(self, episode: _Episode, by_person: bool) -> None:
        """Drop all that the policy planned before a person acted, and hold when the person lets go."""
        if by_person:
            episode.driver, episode.chunk, self.holding = "person", episode.chunk[:0], False
            episode.is_stale = episode.pending is not None
        elif episode.driver == "person":
            episode.driver, self.holding = "nobody", True
            episode.logged.add("resumed")  # this hold is no fault, so neither it nor its end is logged

    def _begin(self, first: dict[str, Any], persons: np.ndarray | None) -> _Episode:
        """Start an episode, and wait for its first chunk.

        The robot stands still meanwhile, so the chunk starts when it arrives.
        """

        called = connected = time.monotonic()

        def ask() -> tuple[dict[str, Any], float]:
            nonlocal connected
            if not self._link.is_open:
                self._reconnect()
                connected = time.monotonic()
            started = time.monotonic()
            # It is the same kind of request as the later ones, so that its time predicts theirs.
            nothing = np.zeros((0, self.metadata["action_dim"]), np.float32)
            return self._ask([first], nothing, nothing, 0), time.monotonic() - started

        reply, seconds = self._worker.submit(self._retry, ask).result()
        logged: set[str] = set()
        # A person who acts from the start drops the policy's chunk, so a warning about it stops nothing.
        chunk = self._accepted(reply, logged) if persons is None else persons[None]
        now = _Tick(0, time.monotonic())
        if not self._delays:
            self._delays.append(math.ceil(seconds * self.fps))
        observations: deque[dict[str, Any]] = deque(maxlen=1 - self.metadata["history"][0])
        self._motion.begin_episode()
        last = self._motion.standstill(first.get("state"), chunk[0])
        if connected - called > self._max_lag:
            chunk, self.holding = chunk[:0], True
            _log_hold(logged, "away", "The robot holds for a fresh observation, since the server was away.")
        self._episode = _Episode(observations, now.time, last, chunk, now, now, logged=logged)
        return self._episode

    def _collect(self, episode: _Episode, now: _Tick) -> None:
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
            episode.chunk = episode.chunk[:0]
            _log_hold(episode.logged, "lost", f"{error} The robot holds while the client reconnects.")
            self.holding = True
            return
        if reply is not None:
            episode.chunk, episode.chunk_from = self._accepted(reply, episode.logged), episode.asked
            episode.logged.discard("lost")
            ticks = now.tick - episode.asked.tick
            if episode.driver == "nobody":
                self._take_back(episode, now)
            if ticks < len(episode.chunk):  # a chunk that is later than that is never played
                self._delays.append(ticks)
            if self.chunking == "trained" and self.delay > self.metadata["max_delay"]:
                _log_once(
                    episode.logged,
                    "delay",
                    f"Chunks take {self.delay} ticks, and the model was trained for "
                    f"{self.metadata['max_delay']}, so they may not join smoothly. Raise model.max_delay, or "
                    'pass chunking="guided".',
                )

    def _take_back(self, episode: _Episode, now: _Tick) -> None:
        """Begin the first chunk after a takeover.

        The robot stood still, so a plain chunk plays from its start. Any other begins with those holds.
        """
        episode.driver = "policy"
        self._motion.pace_parked_joints(episode.last, episode.chunk[0])
        if self.chunking == "plain" and now.time - episode.asked.time <= self._max_lag:
            episode.chunk_from = now

    def _planned(self, episode: _Episode, now: _Tick) -> np.ndarray:
        """Return the actions from this tick on. There are none if the chunk is used up or outdated."""
        age = now.tick - episode.chunk_from.tick
        lag = now.time - episode.chunk_from.time - age / self.fps
        if lag > self._max_lag:
            episode.chunk = episode.chunk[:0]
        planned = episode.chunk[age:]
        if self.holding and len(planned):
            _log_once(episode.logged, "resumed", "A fresh chunk has arrived, and the robot resumes.")
        elif not self.holding and lag > self._max_lag:
            _log_hold(
                episode.logged,
                "lag",
                f"The robot holds until a fresh chunk arrives, since the loop is {lag:.1f} s behind this "
                f"one. It paused, or runs at under {self.fps:g} Hz.",
            )
        elif not self.holding and not len(planned):
            _log_hold(
                episode.logged,
                "ran out",
                f"The robot holds, since its {self.metadata['horizon']} actions ran out before the next "
                "chunk arrived. If that recurs, lower `execute` or make the server faster.",
            )
        self.holding = not len(planned)
        return planned

    def _accepted(self, reply: Mapping[str, Any], logged: set[str]) -> np.ndarray:
        """Return a reply's actions, after raising or logging its warnings. Refuse any but finite ones."""
        warnings = reply.get("warnings", [])
        if warnings and self._on_warning == "stop":
            raise Unsafe(warnings)
        for text in warnings:  # logged once for each opening, since the numbers after it vary
            _log_once(logged, text.partition(":")[0], text)
        actions, width = np.asarray(reply.get("actions")), self.metadata["action_dim"]
        is_chunk = actions.dtype.kind in "fiu" and actions.shape[1:] == (width,) and len(actions)
        if is_chunk and (np.abs(actions) <= np.finfo(np.float32).max).all():
            return actions.astype(np.float32)
        raise ClientError(
            f"The actions from {self._link.url} are not rows of {width} finite numbers, so none is played. "
            "Check the server, and anything that relays its replies."
        )

    def _ask(
        self, observations: Sequence[dict[str, Any]], planned: np.ndarray, last: np.ndarray, delay: int
    ) -> dict[str, Any]:
        """Request a chunk. With real-time chunking, also send the actions that play until it arrives."""
        request = self._request(observations)
        if "strict" in self.metadata:  # a server of release 0.2 does not know this key
            request["on_warning"] = self._on_warning
        if self.chunking != "plain":
            # Past half a chunk, the robot would run out of actions anyway.
            delay = min(delay, self.metadata["horizon"] // 2)
            if self.chunking == "trained":
                delay = min(delay, self.metadata["max_delay"])
            previous = self._motion.simulate(planned[: delay + self._fade], last, delay)
            request |= {"previous": previous, "delay": delay, "chunking": self.chunking}
        return self._link.ask(request)

    def _request(self, observations: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Build a request from the observation window. Early in an episode, its first frame is repeated."""
        *past, present = (
            self._shrink(observations[max(0, len(observations) - 1 + ago)])
            for ago in self.metadata["history"]
        )
        return {**present, "past": past} if past else present

    def _reconnect(self) -> None:
        """Try once to reconnect, and refuse a server that now has another model.

        No request is sent here, so that the next one carries a fresh observation.
        """
        time.sleep(_SECONDS_BETWEEN_ATTEMPTS)
        metadata = self._link.open()
        if changed := [key for key in _MODEL_KEYS if metadata.get(key) != self.metadata[key]]:
            self._link.close()
            raise ClientError(
                f"{self._link.url} now serves another model, which differs in {', '.join(changed)}. Serve "
                "the earlier one, or make a new Client."
            )
        self.metadata = metadata

    def _retry(self, attempt: Callable[[], Any]) -> Any:
        """Call `attempt` until it reaches the server or the timeout passes."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                return attempt()
            except ServerLost as error:
                if self._is_closed or time.monotonic() > deadline:
                    raise ServerLost(f"{error} Start `egopipe serve`, or raise `timeout`.") from None
                time.sleep(_SECONDS_BETWEEN_ATTEMPTS)

    def _check_server(self, chunking: str | None) -> None:
        """Refuse a server that is too old, or a model that cannot be played as asked."""
        if not isinstance(self.metadata, dict) or not self.metadata.keys() >= set(_MODEL_KEYS):
            raise ClientError(
                f"{self._link.url} does not describe its model. Serve it with an egopipe that is as new as "
                "this client."
            )
        if stretching := self.metadata["stretching"]:
            raise ClientError(f"{stretching}, so they have no action for each tick.")
        if chunking is not None:
            _check_choice("chunking, for this model,", chunking, self.metadata["chunkings"])

    def _check_rate(self, rate: float) -> None:
        """Warn if the loop's measured rate is far below `fps`."""
        if rate < (1 - _SAME_RATE) * self.fps:
            log.warning(
                "The loop runs at %.3g Hz, and the actions are meant for %g. Make it faster, or pass "
                "`fps` if that is intended.",
                *(rate, self.fps),
            )


def _log_once(logged: set[str], key: str, text: str) -> None:
    """Log a warning, unless one with this key was logged in this episode."""
    if key not in logged:
        logged.add(key)
        log.warning("%s", text)


def _log_hold(logged: set[str], cause: str, text: str) -> None:
    """Log the first hold for each cause, and let its end be logged too.

    A slow server causes a hold at every chunk, which would flood the log.
    """
    if cause not in logged:
        logged.discard("resumed")
    _log_once(logged, cause, text)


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
