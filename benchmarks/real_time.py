"""Run Push-T in real time at 10 Hz, through the client and `egopipe serve`, and compare with `rollout`.

A relay holds each reply back to the delay. Several episodes run at once, each with a client of its own.
"""

import argparse
import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from threading import Lock
from typing import Any

import numpy as np

from benchmarks.chunking import arguments, rollout, with_interval
from benchmarks.slow_link import slow_link
from benchmarks.timing import hardware, print_table
from egopipe.config.rollout import CHUNKINGS, RolloutSettings
from egopipe.sim.simulator import Outcome, RunningEpisode
from egopipe_client import Client
from tests.support.serving import server_process

FPS, SECONDS_A_CHUNK = 10, 0.8
SIMULATOR = Lock()  # pygame is not made for threads
HEADER = ["Episodes", "Delay", "Chunking", "Client", "`rollout`", "Success", "At that delay", "Held"]


class LazyImage:
    """A frame that is rendered only if the client reads it, so that more episodes can run at once."""

    def __init__(self, episode: RunningEpisode) -> None:
        self._episode = episode

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        with SIMULATOR:
            return self._episode.environment.read("pixels")


def played(url: str, chunking: Any, seed: int) -> tuple[Outcome, int, list[int]]:
    """Return the outcome, the ticks that held, and the delay that the client had measured at each tick."""
    held, delays = 0, []
    with SIMULATOR:
        episode = RunningEpisode(RolloutSettings(env="pusht"), seed)
    with closing(episode), Client(url, chunking=chunking, on_warning="log") as client:
        for _ in client.ticks():
            state = episode.environment.read("agent_pos")
            action = client.step({"state": state, "images": {"img": LazyImage(episode)}})
            held += client.holding
            delays.append(client.delay)
            with SIMULATOR:
                if not episode.step(action):
                    break
    return episode.outcome(), held, delays


def staggered(options: argparse.Namespace) -> Iterator[int]:
    """Yield the seeds, the first ones spaced out in time.

    Episodes that began together would all ask at the same ticks, and wait for one another.
    """
    for number in range(min(options.first or options.episodes, options.episodes)):
        yield options.seed + number
        if number < options.at_once:
            time.sleep(SECONDS_A_CHUNK / options.at_once)


def row(address: str, delay: int, options: argparse.Namespace) -> list[object]:
    seconds = (delay - 0.5) / FPS
    with slow_link(address, seconds, seconds) as url, ThreadPoolExecutor(options.at_once) as pool:
        episodes = pool.map(partial(played, url, options.chunking), staggered(options))
        outcomes, held, delays = zip(*episodes, strict=True)
    same_seeds = rollout(options.checkpoint, delay, options.chunking, options)["episodes"][: len(outcomes)]
    successes = [each.success for each in outcomes], [each["success"] for each in same_seeds]
    return [
        len(outcomes),
        delay,
        options.chunking,
        with_interval(np.array([each.score for each in outcomes])),
        with_interval(np.array([each["score"] for each in same_seeds])),
        ", ".join(f"{np.mean(each):.1%}" for each in successes),
        f"{np.mean(np.concatenate(delays) == delay):.1%}",
        f"{sum(held)} of {sum(map(len, delays)):,}",
    ]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--chunking", choices=CHUNKINGS, default="guided")
    parser.add_argument("--at-once", type=int, default=8, help="Episodes that share the server.")
    parser.add_argument("--first", type=int, help="Play and compare only this many of the episodes.")
    options = parser.parse_args()
    if min(options.delays) < 1:
        parser.error("In real time, a chunk is at least one tick late. Give --delays of 1 or more.")
    logging.basicConfig(format="client: %(message)s")
    with server_process(options.checkpoint, "--device=cpu", "--threads=1") as (_, address):
        rows = [row(address, delay, options) for delay in options.delays]
    print(f"\n{options.at_once} episodes at once, on {hardware()}")
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
