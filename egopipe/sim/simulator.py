"""The episodes that one worker process holds. It imports no torch, so it starts quickly and stays small."""

import io
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from egopipe.base.errors import InputError
from egopipe.config.rollout import RolloutSettings
from egopipe.sim.environments import PRESETS, Environment, Transition
from egopipe.sim.wiring import RENDER, EnvSpec, Wiring

Seen = dict[str, Any]  # an observation as `Policy.infer` takes it

_FILM_FPS, _FILM_FRAMES, _FILM_SIDE = 10, 300, 320  # at most
_LAST_FRAME_MS = 1500


@dataclass(frozen=True)
class Outcome:
    seed: int
    score: float
    success: bool | None
    steps: int


@dataclass(frozen=True)
class Film:
    webp: bytes
    outcome: Outcome  # of the replay, which differs from the episode's if the environment is not repeatable


class Episode:
    """Each has an environment of its own, so nothing of an earlier episode can linger in it."""

    def __init__(self, settings: RolloutSettings, seed: int, renders: bool = False) -> None:
        self.seed = seed
        self._transitions: list[Transition] = []
        self._kind = PRESETS.get(settings.env, Environment)
        self._generators: tuple[Any, Any] = (
            random.Random(seed).getstate(),
            np.random.RandomState(seed).get_state(),
        )
        with self.own_random_numbers():
            self.environment = self._kind(settings, renders)
            self.environment.reset(seed)

    @contextmanager
    def own_random_numbers(self) -> Iterator[None]:
        """An environment that draws from the global generators would be disturbed by its neighbours."""
        if not self._kind.draws_globally:
            yield
            return
        random.setstate(self._generators[0])
        np.random.set_state(self._generators[1])
        yield
        self._generators = random.getstate(), np.random.get_state()

    def step(self, action: np.ndarray) -> bool:
        """Return whether the episode goes on."""
        self._transitions.append(self.environment.step(action))
        return not self._transitions[-1].is_last

    def look(self, wiring: Wiring) -> Seen:
        read = self.environment.read
        return {
            "state": np.concatenate([np.zeros(0), *(read(key).ravel() for key in wiring.state)]),
            "images": {camera: read(key) for camera, key in wiring.cameras.items()},
        }

    def outcome(self) -> Outcome:
        settings = self.environment.settings
        rewards = [each.reward for each in self._transitions]
        if not all(map(math.isfinite, rewards)):
            raise InputError(
                f"{settings.env} gave a reward that is not finite in the episode with seed {self.seed}, so "
                "there is no score. Check its simulation."
            )
        by_highest = (settings.score or self.environment.score) == "max_reward"
        said = [each.success for each in self._transitions if each.success is not None]
        score = max(rewards) if by_highest else math.fsum(rewards)
        return Outcome(self.seed, score, any(said) if said else None, len(rewards))

    def close(self) -> None:
        self.environment.close()


class Simulator:
    def __init__(self, settings: RolloutSettings) -> None:
        self._settings = settings
        self._episodes: dict[int, Episode] = {}

    def offer(self) -> EnvSpec:
        with closing(Episode(self._settings, self._settings.seed)) as episode:
            return episode.environment.offer()

    def start(self, seed: int, wiring: Wiring) -> Seen:
        episode = self._episodes[seed] = Episode(self._settings, seed)
        with episode.own_random_numbers():
            return episode.look(wiring)

    def advance(
        self, actions: Mapping[int, np.ndarray], is_read: Sequence[bool], wiring: Wiring
    ) -> dict[int, list[Seen | None] | Outcome]:
        """Run each episode's actions, and look after the steps that `is_read` marks."""
        return {seed: self._advance(seed, own, is_read, wiring) for seed, own in actions.items()}

    def _advance(
        self, seed: int, actions: np.ndarray, is_read: Sequence[bool], wiring: Wiring
    ) -> list[Seen | None] | Outcome:
        episode, seen = self._episodes[seed], []
        with episode.own_random_numbers():
            for action, looks in zip(actions, is_read, strict=True):
                if not episode.step(action):
                    self._episodes.pop(seed).close()
                    return episode.outcome()
                seen.append(episode.look(wiring) if looks else None)
        return seen

    def film(self, seed: int, actions: np.ndarray, key: str, fps: float) -> Film:
        """Replay an episode, and make an animated WebP of one picture of it, which plays in real time."""
        stride = max(round(fps / _FILM_FPS), math.ceil(len(actions) / _FILM_FRAMES))
        with closing(Episode(self._settings, seed, key == RENDER)) as episode, episode.own_random_numbers():
            frames = [_picture(episode.environment.read(key))]
            for number, action in enumerate(actions, 1):
                goes_on = episode.step(action) and number < len(actions)
                if number % stride == 0 or not goes_on:
                    frames.append(_picture(episode.environment.read(key)))
                if not goes_on:
                    break
        durations = [round(1000 * stride / fps)] * (len(frames) - 1) + [_LAST_FRAME_MS]
        frames[0].save(
            webp := io.BytesIO(), "WEBP", append_images=frames[1:], duration=durations, quality=75, method=0
        )
        return Film(webp.getvalue(), episode.outcome())


def _picture(pixels: np.ndarray) -> Any:
    from PIL import Image

    pixels = pixels if pixels.shape[2] == 3 else pixels.transpose(1, 2, 0)
    scaled = np.rint(pixels * 255) if pixels.dtype.kind == "f" else pixels
    picture = Image.fromarray(scaled.clip(0, 255).astype(np.uint8))
    picture.thumbnail((_FILM_SIDE, _FILM_SIDE))
    return picture
