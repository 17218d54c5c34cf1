"""Time Push-T episodes through `rollout`, against the simulator alone.

The floor is a pool of as many processes that replay the same actions in gym-pusht and render the same frames,
with no policy and none of egopipe. The preset takes two shortcuts in gym-pusht, so a second pool replays with
those, which shows what the policy and the workers cost. All are timed after start-up, but for the last row.
"""

import argparse
import multiprocessing
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from benchmarks.timing import alternating_medians, hardware, print_table, seconds
from egopipe.base.machine import usable_cores
from egopipe.base.processes import EGOPIPE
from egopipe.base.text import counted
from egopipe.config.rollout import RolloutSettings
from egopipe.sim.simulator import RunningEpisode
from egopipe.sim.wiring import wire
from egopipe.sim.workers import started_workers

FLOOR = "the simulator alone"


def replay(is_read: list[bool], episode: tuple[int, np.ndarray]) -> float:
    seed, actions = episode
    env: Any = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="state", disable_env_checker=True)
    env.reset(seed=seed)
    env.unwrapped._render()
    rewards = []
    for step, action in enumerate(actions):
        rewards.append(env.step(action)[1])
        if is_read[step % len(is_read)] and step < len(actions) - 1:
            env.unwrapped._render()
    return max(rewards)


def replay_in_the_preset(is_read: list[bool], episode: tuple[int, np.ndarray]) -> float:
    seed, actions = episode
    replayed = RunningEpisode(RolloutSettings(env="pusht"), seed)
    replayed.environment.read("pixels")
    for step, action in enumerate(actions):
        if replayed.step(action) and is_read[step % len(is_read)]:
            replayed.environment.read("pixels")
    return replayed.outcome().score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, default=Path("results/pusht/model.ckpt"))
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--batch", type=int, default=RolloutSettings(env="pusht").batch)
    parser.add_argument("--cores", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if not options.checkpoint.is_file():
        parser.error(f"{options.checkpoint} is missing. Train config/pusht.yaml, or name a model for Push-T.")

    # The pool's processes import this module, and must do without torch.
    from egopipe import load_policy
    from egopipe.stages.rollout.episodes import play, steps_read
    from egopipe.stages.rollout.run import policy_spec

    settings = RolloutSettings(env="pusht", episodes=options.episodes, batch=options.batch)
    policy = load_policy(options.checkpoint, device="cpu")
    is_read = steps_read(policy.history, settings.interval(policy.robot.actions.ticks))
    with (
        started_workers(settings, options.cores) as workers,
        multiprocessing.get_context("spawn").Pool(options.cores) as pool,
    ):
        env_spec, *_ = [worker.receive() for worker in workers]
        rollout = partial(play, policy, workers, wire(policy_spec(policy), env_spec, settings), settings)
        played = rollout()
        episodes = [(each.outcome.seed, each.actions) for each in played]
        contenders: dict[str, Callable[[], Any]] = {}
        for name, work in ((FLOOR, replay), ("the same, with the preset's shortcuts", replay_in_the_preset)):
            contenders[name] = partial(pool.map, partial(work, is_read), episodes, 1)
            np.testing.assert_allclose(
                contenders[name](),
                [each.outcome.score for each in played],
                atol=1e-9,
                err_msg=f"{name} plays other episodes",
            )
        contenders["`rollout`, after start-up"] = rollout
        times = alternating_medians(
            {name: partial(seconds, work) for name, work in contenders.items()}, options.repeats
        )

    with tempfile.TemporaryDirectory() as out:
        command = [*EGOPIPE, "rollout", f"--checkpoint={options.checkpoint}", "--env=pusht", f"--out={out}"]
        command += [f"--episodes={options.episodes}", f"--set=batch={options.batch}"]
        command += [f"--threads={options.cores}", "--device=cpu"]
        times["the command, with start-up, videos and page"] = seconds(
            partial(subprocess.run, command, check=True)
        )

    steps = sum(each.outcome.steps for each in played)
    print(
        f"\n{options.episodes} episodes, {steps:,} steps, {counted(options.cores, 'worker')}, on {hardware()}"
    )
    floor = times[FLOOR]
    rows = [[name, f"{time:.1f}", f"{time / floor:.2f}"] for name, time in times.items()]
    print_table(["What", "Seconds", "Against the simulator"], rows)


if __name__ == "__main__":
    main()
