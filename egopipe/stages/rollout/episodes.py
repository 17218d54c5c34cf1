"""Playing seeded episodes in batches, so that none depends on which others run, or where.

The last bits of a matrix product vary with its shape, its threads and a row's place in it, and a simulator
amplifies them. So every pass has the same number of rows and one thread, and the seed decides the row.
"""

import copy
import math
import threading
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
from egopipe.sim.simulator import Outcome, Seen
from egopipe.sim.wiring import Wiring
from egopipe.sim.workers import Worker


@dataclass(frozen=True)
class Played:
    outcome: Outcome
    actions: np.ndarray  # (steps, action_dim), from which the episode can be replayed
    planned: (
        np.ndarray
    )  # like `actions`: what the chunk before had for a step at which chunks change, else NaN


def jumps(played: Sequence[Played], settings: RolloutSettings) -> dict[str, float | None]:
    """Measure how smoothly chunks join, as mean distances between actions."""
    found: dict[str, list[np.ndarray]] = {"at_switch": [], "within_chunks": [], "between_plans": []}
    for each in played:
        since_switch = np.arange(1, len(each.actions)) - settings.delay
        switches = (since_switch > 0) & (since_switch % settings.execute == 0)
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

    def __init__(self, seed: int, first: Seen, policy: Policy) -> None:
        self.seed = seed
        self.seen: deque[Any] = deque([first], maxlen=1 - policy.history[0])
        self.noise = np.random.default_rng(seed)  # as `load_policy(seed=seed)` draws it
        self.sent: list[np.ndarray] = []
        self.left = np.zeros((0, policy.robot.action_dim), np.float32)  # the plan, from the next step on
        self._replaced: dict[int, np.ndarray] = {}

    def next_actions(self, chunk: np.ndarray, execute: int, delay: int) -> np.ndarray:
        """A late chunk's first actions are out of date. The episode waits for its first chunk to start."""
        if len(self.left) > delay:
            self._replaced[len(self.sent) * execute + delay] = self.left[delay]
        planned = np.concatenate([self.left[:delay], chunk[delay:]]) if self.sent else chunk
        self.left = planned[execute:]
        self.sent.append(planned[:execute])
        return planned[:execute]

    def played(self, outcome: Outcome) -> Played:
        actions = np.concatenate(self.sent)[: outcome.steps]
        planned = np.full_like(actions, np.nan)
        for step in self._replaced.keys() & range(outcome.steps):
            planned[step] = self._replaced[step]
        return Played(outcome, actions, planned)


class _Queue:
    """The seeds that wait for each row of a batch, and the episodes that are over."""

    def __init__(self, seeds: range, rows: int, lanes: int) -> None:
        self.played: dict[int, Played] = {}
        self._waiting = [deque(seeds[(row - seeds.start) % rows :: rows]) for row in range(rows)]
        self._count, self._lanes, self._lock = len(seeds), lanes, threading.Lock()

    def take(self, busy_rows: Sequence[int]) -> list[tuple[int, int]]:
        """Rows and seeds for a lane, up to its fair share of what is left, so that all lanes end together."""
        with self._lock:
            room = math.ceil((self._count - len(self.played)) / self._lanes) - len(busy_rows)
            free = [row for row, seeds in enumerate(self._waiting) if seeds and row not in busy_rows]
            free.sort(key=lambda row: -len(self._waiting[row]))
            return [(row, self._waiting[row].popleft()) for row in free[: max(0, room)]]


def play(
    policy: Policy,
    workers: Sequence[Worker],
    wiring: Wiring,
    settings: RolloutSettings,
    when_over: Callable[[Outcome], None] = lambda outcome: None,
) -> list[Played]:
    """Each worker has a lane: a thread that runs the policy on the worker's episodes, and then waits."""
    seeds = range(settings.seed, settings.seed + settings.episodes)
    queue, is_read = _Queue(seeds, settings.batch, len(workers)), steps_read(policy.history, settings.execute)
    turn: AbstractContextManager[Any] = nullcontext() if policy.device.type == "cpu" else threading.Lock()

    def lane(worker: Worker, own: Policy) -> None:
        torch.set_num_threads(1)
        rows: dict[int, _Running] = {}
        while True:
            for row, seed in queue.take(list(rows)):
                rows[row] = _Running(seed, worker.call("start", seed, wiring), own)
            if not rows:
                return
            with turn:
                chunks = _chunks(own, rows, settings)
            actions = {
                each.seed: each.next_actions(chunks[row], settings.execute, settings.delay)
                for row, each in rows.items()
            }
            answers = worker.call("advance", actions, is_read, wiring)
            for row, each in list(rows.items()):
                if isinstance(answer := answers[each.seed], Outcome):
                    queue.played[each.seed] = rows.pop(row).played(answer)
                    when_over(answer)
                else:
                    each.seen.extend(answer)

    threads = torch.get_num_threads()
    try:
        on_each_worker(workers, lane, [policy, *(_twin(policy) for _ in workers[1:])])
    finally:
        torch.set_num_threads(threads)
    return [queue.played[seed] for seed in seeds]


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


def _chunks(policy: Policy, rows: dict[int, _Running], settings: RolloutSettings) -> np.ndarray:
    """One pass of the policy. An empty row repeats another's observation, and its actions are dropped."""
    noise = np.zeros((settings.batch, *policy.noise_shape), np.float32)
    observations = {}
    for row, each in rows.items():
        noise[row] = each.noise.standard_normal(policy.noise_shape, np.float32)
        observations[row] = policy.with_past(each.seen) | {"prompt": settings.prompt}
    sources = [row if row in rows else next(iter(rows)) for row in range(settings.batch)]
    batch = [observations[row] for row in sources]
    try:
        if settings.chunking == "plain":
            return policy.infer_batch(batch, noise)
        previous = [rows[row].left for row in sources]
        return policy.infer_batch(
            batch, noise, previous=previous, delay=settings.delay, chunking=settings.chunking
        )
    except InputError as error:
        raise InputError(f"The policy refused an observation of {settings.env}. {error}") from None
    except EgopipeError as error:
        raise NotFinite(f"In {settings.env}: {error}") from None


def _twin(policy: Policy) -> Policy:
    """A copy that shares the weights, since a model may keep state of its own during a pass."""
    weights = (*policy._model.parameters(), *policy._model.buffers())
    return copy.deepcopy(policy, {id(tensor): tensor for tensor in weights})
