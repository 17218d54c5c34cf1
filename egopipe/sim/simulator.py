"""The episodes that one worker process holds. It imports no torch, so it starts quickly and stays small."""

import math
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np

from egopipe.base.errors import InputError, suggest
from egopipe.config.rollout import RolloutSettings
from egopipe.sim import registry, video
from egopipe.sim.gym import UnknownEnvironment
from egopipe.sim.suite import RENDER, Environment, Setup, Transition, View
from egopipe.sim.wiring import EnvSpec, Wiring

RawObservation = dict[str, Any]  # as `Policy.infer` takes it


class Start(NamedTuple):
    """The task and seed that, with the actions, determine an episode."""

    task: str
    seed: int


@dataclass(frozen=True)
class Outcome:
    seed: int
    score: float
    success: bool | None
    steps: int


@dataclass(frozen=True)
class Video:
    webm: bytes
    outcome: Outcome  # of the replay, which differs from the episode's if the environment is not repeatable


@dataclass(frozen=True)
class Demonstration:
    """An expert's successful episode. Row i has the observation from which action i was taken."""

    vectors: Mapping[str, np.ndarray]  # by key of the observation
    actions: np.ndarray
    instruction: str | None


@dataclass(frozen=True)
class Stretch:
    """Some steps of an episode, with all that a recording needs."""

    actions: np.ndarray  # as they were executed
    advice: np.ndarray | None  # what the expert would have done at each step, if it was asked
    transitions: Sequence[Transition]
    observations: Sequence[RawObservation | None]  # after each step but the episode's last
    outcome: Outcome | None  # if the episode is over


class RunningEpisode:
    """One episode in a new environment, so that nothing of an earlier episode can linger in it."""

    def __init__(
        self, settings: RolloutSettings, seed: int, task: str | None = None, renders: bool = False
    ) -> None:
        self.seed, self._settings = seed, settings
        self.task = next(each for each in registry.suite_of(settings).tasks if task in (None, each.name))
        self._transitions: list[Transition] = []
        self._generators: tuple[Any, Any] = (
            random.Random(seed).getstate(),
            np.random.RandomState(seed).get_state(),
        )
        setup = Setup(
            registry.gym_id(settings.env, self.task.name),
            settings.options,
            settings.max_steps,
            settings.success,
            renders or RENDER in settings.cameras.values(),
        )
        with self.own_random_numbers():
            try:
                self.environment: Environment = self.task.environment(setup)
            except UnknownEnvironment as error:
                raise InputError(
                    f"{error} Write a Gymnasium id as MODULE:ID, with the module that registers it, or name "
                    f"a preset. {suggest(settings.env, registry.suite_names())}"
                ) from None
            self.environment.reset(seed)
        self.max_steps = settings.max_steps or self.environment.max_steps

    @contextmanager
    def own_random_numbers(self) -> Iterator[None]:
        """Give the episode its own state of the global generators, which its neighbours would disturb."""
        if not self.task.environment.uses_global_generators:
            yield
            return
        random.setstate(self._generators[0])
        np.random.set_state(self._generators[1])
        yield
        self._generators = random.getstate(), np.random.get_state()

    def step(self, action: np.ndarray) -> bool:
        """Apply an action, and return whether the episode continues."""
        if self.max_steps is None:
            raise InputError(f"{self.task.name} registers no step limit. Set rollout.max_steps.")
        self._transitions.append(self.environment.step(np.array(action)))
        return not self._transitions[-1].is_last and len(self._transitions) < self.max_steps

    @property
    def last_transition(self) -> Transition:
        return self._transitions[-1]

    def advice(self) -> np.ndarray:
        """Return the action of the task's expert in the present state."""
        assert self.task.expert
        return np.array(self.task.expert(self.environment), np.float32).ravel()

    def read(self, key: str) -> np.ndarray:
        """Copy one part of the observation, since the environment may write into it again."""
        return np.array(self.environment.read(key))

    def observe(self, wiring: Wiring) -> RawObservation:
        views, render_view = wiring.views, self.environment.render_view
        return {
            "state": np.concatenate([np.zeros(0), *(self.read(key).ravel() for key in wiring.state)]),
            "images": {
                camera: render_view(key, views[camera]) if camera in views else self.read(key)
                for camera, key in wiring.cameras.items()
            },
        }

    def instruction(self) -> str | None:
        return self.task.instruction or self.environment.instruction()

    def outcome(self) -> Outcome:
        rewards = [each.reward for each in self._transitions]
        if not all(map(math.isfinite, rewards)):
            raise InputError(
                f"{self.task.name} gave a reward that is not finite in the episode with seed {self.seed}, so "
                "there is no score. Check its simulation."
            )
        by_highest = (self._settings.score or self.environment.score) == "max_reward"
        said = [each.success for each in self._transitions if each.success is not None]
        score = max(rewards) if by_highest else math.fsum(rewards)
        return Outcome(self.seed, score, any(said) if said else None, len(rewards))

    def close(self) -> None:
        self.environment.close()


class Simulator:
    """The methods that a `Worker` calls."""

    def __init__(self, settings: RolloutSettings) -> None:
        self._settings = settings
        self._episodes: dict[Start, RunningEpisode] = {}

    def configure(self, settings: RolloutSettings) -> EnvSpec:
        """Use these settings from now on, and describe the environment of their first task."""
        self._settings = settings
        with closing(RunningEpisode(settings, settings.seed)) as episode:
            environment = episode.environment
            keys = list(environment.keys())
            if RENDER in settings.cameras.values():
                keys.append(RENDER)
            parts = {key: episode.read(key) for key in keys}
            parts = {key: part for key, part in parts.items() if part.dtype.kind in "fiub"}
            return EnvSpec(
                shapes={key: part.shape for key, part in parts.items()},
                action_dim=environment.action_dim,
                fps=settings.fps or environment.fps,
                max_steps=episode.max_steps,
                score=settings.score or environment.score,
                renders=environment.can_render,
                packages=_versions("gymnasium", registry.suite_of(settings).package),
                score_range=environment.score_range,
                main_camera=environment.main_camera,
                renders_views=type(environment).render_view is not Environment.render_view,
                has_instruction=episode.instruction() is not None,
                dimension_names=dict(environment.dimension_names),
                first_vectors={key: part.ravel().tolist() for key, part in parts.items() if part.ndim < 3},
            )

    def start(self, start: Start, wiring: Wiring) -> tuple[RawObservation, str | None]:
        """Begin an episode, and return its first observation and its instruction."""
        episode = self._episodes[start] = RunningEpisode(self._settings, start.seed, start.task)
        with episode.own_random_numbers():
            return episode.observe(wiring), episode.instruction()

    def advance(
        self, actions: Mapping[Start, np.ndarray], is_read: Sequence[bool], wiring: Wiring
    ) -> dict[Start, list[RawObservation | None] | Outcome]:
        """Run each episode's actions, and observe after the steps that `is_read` marks."""
        return {start: self._advance(start, own, is_read, wiring) for start, own in actions.items()}

    def _advance(
        self, start: Start, actions: np.ndarray, is_read: Sequence[bool], wiring: Wiring
    ) -> list[RawObservation | None] | Outcome:
        episode, observations = self._episodes[start], []
        with episode.own_random_numbers():
            for action, observes in zip(actions, is_read, strict=True):
                if not episode.step(action):
                    self._episodes.pop(start).close()
                    return episode.outcome()
                observations.append(episode.observe(wiring) if observes else None)
        return observations

    def advance_recorded(
        self,
        actions: Mapping[Start, np.ndarray],
        by_expert: Collection[Start] | None,
        is_read: Sequence[bool],
        wiring: Wiring,
    ) -> dict[Start, Stretch]:
        """Run each episode's actions, and observe after the steps that `is_read` marks, and the expert's.

        Unless `by_expert` is None, the expert is asked at every step, and it acts in those episodes.
        """
        return {
            start: self._stretch(
                start, own, None if by_expert is None else start in by_expert, is_read, wiring
            )
            for start, own in actions.items()
        }

    def _stretch(
        self,
        start: Start,
        planned: np.ndarray,
        by_expert: bool | None,
        is_read: Sequence[bool],
        wiring: Wiring,
    ) -> Stretch:
        episode, outcome = self._episodes[start], None
        actions, advice, transitions, observations = [], [], [], []
        with episode.own_random_numbers():
            for action, observes in zip(planned, is_read, strict=True):
                if by_expert is not None:
                    advice.append(episode.advice())
                actions.append(advice[-1] if by_expert else action)
                goes_on = episode.step(actions[-1])
                transitions.append(episode.last_transition)
                if not goes_on:
                    self._episodes.pop(start).close()
                    outcome = episode.outcome()
                    break
                observations.append(episode.observe(wiring) if observes or by_expert else None)
        return Stretch(
            np.stack(actions), np.stack(advice) if advice else None, transitions, observations, outcome
        )

    def video(self, start: Start, actions: np.ndarray, key: str, fps: float) -> Video:
        """Replay an episode, and make a video of one of its images, which plays in real time."""
        stride = video.frame_stride(len(actions), fps)
        with self._episode(start, renders=key == RENDER) as episode:
            frames = [video.video_frame(episode.read(key))]
            for number, action in enumerate(actions, 1):
                goes_on = episode.step(action) and number < len(actions)
                if number % stride == 0 or not goes_on:
                    frames.append(video.video_frame(episode.read(key)))
                if not goes_on:
                    break
        return Video(video.encode_webm(frames, stride / fps), episode.outcome())

    def demonstrate(self, start: Start, keys: Sequence[str]) -> Demonstration | None:
        """Run the task's expert until its first success, without rendering. Return None if it fails."""
        with self._episode(start) as episode:
            instruction = episode.instruction()
            rows, actions, goes_on = [], [], True
            while goes_on:
                rows.append({key: episode.read(key).ravel() for key in keys})
                actions.append(episode.advice())
                goes_on = episode.step(actions[-1])
                if episode.outcome().success:
                    vectors = {key: np.array([row[key] for row in rows], np.float32) for key in keys}
                    return Demonstration(vectors, np.stack(actions), instruction)
        return None

    def record_person(self, start: Start, file: Path) -> bool:
        """Have the suite's stand-in for people do the task, and write its files. Return False if it fails."""
        stand_in = registry.suite_of(self._settings).stand_in
        assert stand_in
        with self._episode(start) as episode:
            return resolve_name(stand_in)(episode.environment, start.seed, episode.instruction() or "", file)

    def replay(
        self, start: Start, demonstration: Demonstration, key: str, view: View, rows: Sequence[int]
    ) -> np.ndarray:
        """Render a view of some rows of a demonstration, as uint8 (rows, H, W, 3)."""
        frames = np.empty((len(rows), view.height, view.width, 3), np.uint8)
        with self._episode(start) as episode:
            for row, action in enumerate(demonstration.actions):
                if row in rows:
                    frames[rows.index(row)] = episode.environment.render_view(key, view)
                is_same = all(
                    np.allclose(episode.read(name).ravel(), vectors[row], atol=1e-5)
                    for name, vectors in demonstration.vectors.items()
                )
                goes_on = episode.step(action)
                is_last = row == len(demonstration.actions) - 1
                if not (is_same and (episode.outcome().success if is_last else goes_on)):
                    raise InputError(
                        f"The demonstration of {start.task} with seed {start.seed} went another way when it "
                        "was replayed for its frames. Make the seed decide all that the environment does. If "
                        "it was generated on another machine, delete the results' folder of `sim` sources."
                    )
        return frames

    @contextmanager
    def _episode(self, start: Start, renders: bool = False) -> Iterator[RunningEpisode]:
        episode = RunningEpisode(self._settings, start.seed, start.task, renders)
        with closing(episode), episode.own_random_numbers():
            yield episode


def _versions(*packages: str) -> dict[str, str]:
    found = {}
    for package in packages:
        with suppress(PackageNotFoundError, ValueError):  # a module of the project has no version
            found[package] = version(package)
    return found
