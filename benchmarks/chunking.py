"""What late chunks cost in Push-T, and what real-time chunking changes. All rows play the same seeds.

With --real-time, Push-T is stepped at 10 Hz through the client and a real `egopipe serve` on loopback, whose
replies a relay holds back to the delay. Several episodes then run at once, each with a client of its own.
"""

import argparse
import json
import logging
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from benchmarks.slow_link import slow_link
from benchmarks.timing import hardware, print_table
from egopipe.base.processes import EGOPIPE
from egopipe.config.rollout import RolloutSettings
from egopipe.stages.rollout.intervals import score_interval
from egopipe.stages.rollout.simulator import Episode, Outcome
from egopipe.stages.rollout.wiring import Wiring
from egopipe_client import Client
from tests.support.serving import server_process

DELAYS = (2, 4)
WIRING = Wiring(["agent_pos"], {"img": "pixels"}, 300, 10)
SIMULATOR = Lock()  # pygame is not made for threads


def rollout(file: Path, delay: int, chunking: str, options: argparse.Namespace) -> dict[str, Any]:
    out = options.out / f"{options.seed}-{options.episodes}-{file.parent.name}-{delay}-{chunking}"
    keys = {"delay": delay, "chunking": chunking, "episodes": options.episodes, "seed": options.seed}
    command = [*EGOPIPE, "rollout", f"--checkpoint={file}", "--env=pusht", f"--out={out}"]
    subprocess.run([*command, *(f"--{key}={value}" for key, value in keys.items())], check=True)
    return json.loads((out / "rollout.json").read_text())


def with_interval(scores: np.ndarray, sign: str = "") -> str:
    low, high = score_interval(scores) or (scores[0], scores[0])
    return f"{scores.mean():{sign}.3f} ({low:{sign}.3f} to {high:{sign}.3f})"


def scores_of(result: dict[str, Any]) -> np.ndarray:
    return np.array([episode["score"] for episode in result["episodes"]])


def compared(file: Path, ways: list[str], options: argparse.Namespace) -> Iterator[list[object]]:
    for delay in 0, *DELAYS:
        plain = rollout(file, delay, "plain", options)
        for way in ["plain", *ways] if delay else ["plain"]:
            result = plain if way == "plain" else rollout(file, delay, way, options)
            gain = "" if way == "plain" else with_interval(scores_of(result) - scores_of(plain), "+")
            figures = with_interval(scores_of(result)), gain, f"{result['success_rate']:.1%}"
            yield [
                file.parent.name,
                delay,
                way,
                *figures,
                *(f"{each:.1f}" for each in result["jump"].values()),
            ]


def played(url: str, chunking: Any, seed: int) -> tuple[Outcome, int, list[int]]:
    """Return the outcome, the ticks that held, and the delay that the client had measured at each tick."""
    held, delays = 0, []
    with SIMULATOR:
        episode = Episode(RolloutSettings(env="pusht"), seed)
    with closing(episode), Client(url, chunking=chunking, on_warning="log") as client:
        for _ in client.ticks():
            with SIMULATOR:
                seen = episode.look(WIRING)
            action = client.step(seen)
            held += client.holding
            delays.append(client.delay)
            with SIMULATOR:
                if not episode.step(action):
                    break
    return episode.outcome(), held, delays


def in_real_time(file: Path, chunking: str, options: argparse.Namespace) -> Iterator[list[object]]:
    seeds = range(options.seed, options.seed + options.episodes)
    with server_process(file, "--device=cpu", "--threads=1") as (_, address):
        for delay in DELAYS:
            seconds = (delay - 0.5) / WIRING.fps
            with slow_link(address, seconds, seconds) as url, ThreadPoolExecutor(options.at_once) as pool:
                outcomes, held, delays = zip(*pool.map(partial(played, url, chunking), seeds), strict=True)
            scores, expected = (
                np.array([each.score for each in outcomes]),
                rollout(file, delay, chunking, options),
            )
            yield [
                delay,
                chunking,
                f"{scores.mean():.3f}",
                with_interval(scores_of(expected)),
                f"{np.mean([each.success for each in outcomes]):.1%}, {expected['success_rate']:.1%}",
                f"{np.mean(np.concatenate(delays) == delay):.1%}",
                sum(held),
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, default=Path("results/pusht/model.ckpt"))
    parser.add_argument("--trained", type=Path, default=Path("results/pusht_late/model.ckpt"))
    parser.add_argument("--episodes", type=int, default=500)
    parser.add_argument("--seed", type=int, default=100_000)
    parser.add_argument("--out", type=Path, help="A folder that keeps the rollouts for another run.")
    parser.add_argument("--real-time", action="store_true")
    parser.add_argument("--at-once", type=int, default=16, help="Episodes that run together in real time.")
    options = parser.parse_args()
    if not options.checkpoint.is_file():
        parser.error(f"{options.checkpoint} is missing. Train config/pusht.yaml, or name a model for Push-T.")
    logging.basicConfig(format="client: %(message)s")
    with tempfile.TemporaryDirectory() as scratch:
        options.out = options.out or Path(scratch)
        if options.real_time:
            header = [
                "Delay",
                "Chunking",
                "Client",
                "`rollout`",
                "Success of each",
                "Ticks at that delay",
                "Held",
            ]
            rows = list(in_real_time(options.checkpoint, "guided", options))
        else:
            header = [
                "Run",
                "Delay",
                "Chunking",
                "Score",
                "Less plain",
                "Success",
                "At a switch",
                "Within",
                "Between plans",
            ]
            rows = list(compared(options.checkpoint, ["guided"], options))
            rows += compared(options.trained, ["trained"], options) if options.trained.is_file() else []
    print(f"\n{options.episodes} episodes a row, on {hardware()}")
    print_table(header, rows)


if __name__ == "__main__":
    main()
