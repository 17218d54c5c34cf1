"""Decide which of a chunk's actions belong to a tick, and when the robot must hold instead."""

import logging
from dataclasses import dataclass
from typing import Literal

import numpy as np

log = logging.getLogger("egopipe_client")


@dataclass(frozen=True)
class Tick:
    """A tick's number and time. A chunk's first action belongs to the tick of its observation."""

    tick: int
    time: float


class EpisodeLog:
    """Log each kind of warning once in an episode. A slow server would cause one at every chunk."""

    def __init__(self) -> None:
        self.logged: set[str] = set()

    def once(self, kind: str, text: str) -> None:
        if kind not in self.logged:
            self.logged.add(kind)
            log.warning("%s", text)

    def hold(self, cause: str, text: str) -> None:
        """Log the first hold for each cause, and let its end be logged too."""
        if cause not in self.logged:
            self.logged.discard("resumed")
        self.once(cause, text)


class Playback:
    """The chunk that an episode plays, and who has control.

    Args:
        chunk: The first chunk, which starts at `start`.
        max_lag: How many seconds late, at `fps`, an action may be before its chunk is dropped.
    """

    def __init__(self, chunk: np.ndarray, start: Tick, fps: float, max_lag: float, log: EpisodeLog) -> None:
        self._chunk, self._start, self._fps, self._max_lag, self._log = chunk, start, fps, max_lag, log
        self.holding = False
        # Nobody drives from a takeover's end until the next chunk.
        self.driver: Literal["policy", "person", "nobody"] = "policy"

    def change_hands(self, by_person: bool) -> None:
        """Drop all that the policy planned before a person acted, and hold when the person lets go."""
        if by_person:
            self.driver, self._chunk, self.holding = "person", self._chunk[:0], False
        elif self.driver == "person":
            self.driver, self.holding = "nobody", True
            self._log.logged.add("resumed")  # this hold is no fault, so neither it nor its end is logged

    def hold(self, cause: str, text: str) -> None:
        """Drop the chunk, and log why."""
        self._chunk, self.holding = self._chunk[:0], True
        self._log.hold(cause, text)

    def switch(self, chunk: np.ndarray, asked: Tick, now: Tick, is_plain: bool) -> None:
        """Go on with the chunk for the observation of the tick `asked`.

        After a takeover the robot stood still, so a plain chunk plays from its start. Any other begins with
        those holds.
        """
        stood_still = self.driver == "nobody" and now.time - asked.time <= self._max_lag
        self._chunk, self._start, self.driver = chunk, now if stood_still and is_plain else asked, "policy"
        self._log.logged.discard("lost")

    def planned(self, now: Tick) -> np.ndarray:
        """Return the actions from this tick on. There are none if the chunk is used up or outdated."""
        if self.driver == "person":
            return self._chunk
        age = now.tick - self._start.tick
        lag = now.time - self._start.time - age / self._fps
        if lag > self._max_lag:
            self._chunk = self._chunk[:0]
        planned = self._chunk[age:]
        if self.holding and len(planned):
            self._log.once("resumed", "A fresh chunk has arrived, and the robot resumes.")
        elif not self.holding and lag > self._max_lag:
            self._log.hold(
                "lag",
                f"The robot holds until a fresh chunk arrives, since the loop is {lag:.1f} s behind this "
                f"one. It paused, or runs at under {self._fps:g} Hz.",
            )
        elif not self.holding and not len(planned):
            self._log.hold(
                "ran out",
                f"The robot holds, since its {len(self._chunk)} actions ran out before the next chunk "
                "arrived. If that recurs, lower `execute` or make the server faster.",
            )
        self.holding = not len(planned)
        return planned
