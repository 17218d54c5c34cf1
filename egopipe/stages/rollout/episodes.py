"""Playing seeded episodes in batches, so that none depends on which others run, or where.

The last bits of a matrix product vary with its shape, its threads and a row's place in it, and a simulator
amplifies them. So every pass has the same number of rows and one thread, and an episode's task and seed
decide its row.
"""

import copy
import math
import threading
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from egopipe.base.errors import EgopipeError, InputError, NotFinite
from egopipe.config.rollout import RolloutSettings
from egopipe.policy import Policy
from egopipe.policy.observations import AS_STORED
from egopipe.sim.registry import suite_of
from egopipe.sim.simulator import Outcome, RawObservation, Start, Stretch
from egopipe.sim.wiring import Wiring
from egopipe.sim.workers import Worker
from egopipe.stages.rollout.attempts import Attempt, Recorder
from egopipe.stages.rollout.prompts import Prompts


@dataclass(frozen=True)
class Played:
    outcome: Outcome
    actions: np.ndarray  # (steps, action_dim), from which the episode can be replayed
    planned: np.ndarray  # the earlier chunk's action at each step where chunks change, and NaN elsewhere
    task: str = ""
    prompt: str | None = None

    @property
    def start(self) -> Start:
        return Start(self.task, self.outcome.seed)


def jumps(played: Sequence[Played], execute: int, delay: int) -> dict[str, float | None]:
    """Measure how smoothly chunks join, as mean distances between actions."""
    found: dict[str, list[np.ndarray]] = {"at_switch": [], "within_chunks": [], "between_plans": []}
    for each in played:
        since_switch = np.arange(1, len(each.actions)) - delay
        switches = (since_switch > 0) & (since_switch % execute == 0)
        moves = np.linalg.norm(np.diff(each.actions, axis=0), axis=1)
        gaps = np.linalg.norm(each.actions - each.planned, axis=1)
        found["at_switch"].append(moves[switches])
        found["within_chunks"].append(moves[~switches])
        found["between_plans"].append(gaps[~np.isnan(gaps)])
    joined = {name: np.concatenate(parts, dtype=np.float64) for name, parts in found.items()}
    return {name: float(values.mean()) if len(values) else None for name, values in joined.items()}


def steps_read(history: Sequence[int], execute: int) -> list[bool]:
    """Mark those of the steps between two chunks after which some later chunk reads the observation."""
    return [any((step - offset) % execute == 0 for offset in history) for step in range(1, execute + 1)]


class _Running:
    """The policy's side of one episode."""

    def __init__(self, start: Start, first: RawObservation, prompt: str | None, policy: Policy) -> None:
        self.start, self.prompt = start, prompt
        self.observations: deque[Any] = deque([first], maxlen=1 - policy.history[0])
        self.noise = np.random.default_rng(start.seed)  # as `load_policy(seed=seed)` draws it
        self.sent: list[np.ndarray] = []
        self.left = np.zeros((0, policy.robot.action_dim), np.float32)  # the plan, from the next step on
        self.attempt: Attempt | None = None  # if it is recorded
        self._replaced: dict[int, np.ndarray] = {}

    def next_actions(self, chunk: np.ndarray, execute: int, delay: int) -> np.ndarray:
        """Return the actions that run next. The earlier chunk, if any, covers the new one's delay."""
        if len(self.left) > delay:
            self._replaced[len(self.sent) * execute + delay] = self.left[delay]
        planned = np.concatenate([self.left[:delay], chunk[delay:]]) if len(self.left) else chunk
        self.left = planned[execute:]
        self.sent.append(planned[:execute])
        return planned[:execute]

    def take(self, stretch: Stretch) -> Sequence[RawObservation | None] | Outcome:
        """Record the steps that ran, and return their observations, or the outcome if the episode is over."""
        assert self.attempt
        planned, self.sent[-1] = self.sent[-1], stretch.actions
        if self.attempt.by_expert:  # the policy's plan did not run, so its next chunk starts afresh
            self.left = self.left[:0]
        self.attempt.add(stretch, planned)
        return stretch.outcome or stretch.observations

    def played(self, outcome: Outcome) -> Played:
        actions = np.concatenate(self.sent)[: outcome.steps]
        planned = np.full_like(actions, np.nan)
        for step in self._replaced.keys() & range(outcome.steps):
            planned[step] = self._replaced[step]
        return Played(outcome, actions, planned, self.start.task, self.prompt)


class _Queue:
    """The episodes that wait for each row of a batch, and those that are over."""

    def __init__(self, starts: Sequence[Start], settings: RolloutSettings, lanes: int) -> None:
        self.played: dict[Start, Played] = {}
        self._waiting: list[deque[Start]] = [deque() for _ in range(settings.batch)]
        for start in starts:
            # A suite's tasks have the same seeds, which would otherwise crowd the same rows.
            offset = 0 if start.task == settings.env else zlib.crc32(start.task.encode())
            self._waiting[(start.seed + offset) % settings.batch].append(start)
        self._count, self._lanes, self._lock = len(starts), lanes, threading.Lock()

    def take(self, busy_rows: Sequence[int]) -> list[tuple[int, Start]]:
        """Return free rows and their next episodes for a lane.

        No lane gets more than an equal part of the remaining episodes, so that all lanes end together.
        """
        with self._lock:
            room = math.ceil((self._count - len(self.played)) / self._lanes) - len(busy_rows)
            free = [row for row, waiting in enumerate(self._waiting) if waiting and row not in busy_rows]
            free.sort(key=lambda row: -len(self._waiting[row]))
            return [(row, self._waiting[row].popleft()) for row in free[: max(0, room)]]


def play(
    policy: Policy,
    workers: Sequence[Worker],
    wiring: Wiring,
    settings: RolloutSettings,
    when_over: Callable[[Outcome], None] = lambda outcome: None,
    recorder: Recorder | None = None,
) -> list[Played]:
    """Play every episode. Each worker has a lane: a thread that runs the policy on that worker's episodes."""
    seeds = range(settings.seed, settings.seed + settings.episodes)
    tasks = suite_of(settings).tasks
    starts = [Start(task.name, seed) for task in tasks for seed in seeds]
    waiting = [start for start in starts if not (recorder and recorder.has(start))]
    prompts = Prompts(settings, policy.robot.tasks, needed=policy.default_prompt is None)
    execute = settings.interval(policy.robot.actions.ticks)
    queue, is_read = _Queue(waiting, settings, len(workers)), steps_read(policy.history, execute)
    if recorder:
        is_read = recorder.steps_kept(execute)
    turn: AbstractContextManager[Any] = nullcontext() if policy.device.type == "cpu" else threading.Lock()

    def lane(worker: Worker, own: Policy) -> None:
        torch.set_num_threads(1)
        rows: dict[int, _Running] = {}
        while True:
            for row, start in queue.take(list(rows)):
                first, instruction = worker.call("start", start, wiring)
                rows[row] = running = _Running(start, first, prompts.of(start.task, instruction), own)
                if recorder:
                    running.attempt = recorder.begin(start)
                    running.attempt.open(first, running.prompt)
            if not rows:
                return
            with turn:
                chunks = _chunks(own, rows, settings, as_stored=bool(wiring.views))
            actions = {
                each.start: each.next_actions(chunks[row], execute, settings.delay)
                for row, each in rows.items()
            }
            if recorder:
                taken_over = [each.start for each in rows.values() if each.attempt and each.attempt.by_expert]
                ran = worker.call(
                    "advance_recorded", actions, taken_over if recorder.expert else None, is_read, wiring
                )
                answers = {each.start: each.take(ran[each.start]) for each in rows.values()}
            else:
                answers = worker.call("advance", actions, is_read, wiring)
            for row, each in list(rows.items()):
                if isinstance(answer := answers[each.start], Outcome):
                    queue.played[each.start] = rows.pop(row).played(answer)
                    when_over(answer)
                else:
                    each.observations.extend(answer)

    threads = torch.get_num_threads()
    try:
        on_each_worker(workers, lane, [policy, *(_twin(policy) for _ in workers[1:])])
    finally:
        torch.set_num_threads(threads)
    if recorder:
        recorder.save(starts)
    return [queue.played[start] for start in waiting]


def on_each_worker(
    workers: Sequence[Worker], work: Callable[[Worker, Any], Any], items: Sequence[Any]
) -> list[Any]:
    """Give each worker its item, side by side. An error or Ctrl-C kills the workers, which ends the rest."""
    with ThreadPoolExecutor(len(workers)) as pool:
        try:
            futures = [pool.submit(work, *pair) for pair in zip(workers, items, strict=True)]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        except BaseException:
            for worker in workers:
                worker.kill()
            raise
    return [future.result() for future in futures]


def _chunks(
    policy: Policy, rows: dict[int, _Running], settings: RolloutSettings, as_stored: bool
) -> np.ndarray:
    """Run the policy once. An empty row repeats another's observation, and its actions are dropped."""
    noise = np.zeros((settings.batch, *policy.noise_shape), np.float32)
    observations = {}
    for row, each in rows.items():
        noise[row] = each.noise.standard_normal(policy.noise_shape, np.float32)
        observations[row] = policy.with_past(each.observations) | {
            "prompt": each.prompt,
            AS_STORED: as_stored,
        }
    sources = [row if row in rows else next(iter(rows)) for row in range(settings.batch)]
    batch = [observations[row] for row in sources]
    try:
        if settings.chunking == "plain":
            return policy.infer_batch(batch, noise)
        previous = [rows[row].left[: settings.delay + settings.fade] for row in sources]
        return policy.infer_batch(
            batch, noise, previous=previous, delay=settings.delay, chunking=settings.chunking
        )
    except InputError as error:
        raise InputError(f"The policy refused an observation of {settings.env}. {error}") from None
    except EgopipeError as error:
        raise NotFinite(f"In {settings.env}: {error}") from None


def _twin(policy: Policy) -> Policy:
    """Return a copy of a policy that shares its weights, since a model may keep state during a pass."""
    weights = (*policy._model.parameters(), *policy._model.buffers())
    return copy.deepcopy(policy, {id(tensor): tensor for tensor in weights})
