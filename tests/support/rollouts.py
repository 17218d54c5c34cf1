"""The toy environment's robot, and the plain loop that rollouts are compared with."""

import math
import shutil

import gymnasium
import numpy as np

from tests.support import toy_env
from tests.support.models import make_robot, write_model

TOY = {"env": "toy_env:Swirl-v0", "state": ["x", "y"], "episodes": 5, "seed": 40, "execute": 3, "batch": 1}


def toy_robot(name="arm", **fields):
    own = {
        "actions": {"horizon": 7},
        "state_dim": 2,
        "action_dim": 2,
        "cameras": {"front": (8, 8)},
        "fps": 10,
    }
    return make_robot(name, **own | fields)


def write_toy_model(path, robot=None, **settings):
    """Write a small `compact` with random weights. It knows no ranges unless its robot does."""
    small = {"image_size": 16, "channels": 4, "keypoints": 2, "width": 32, "depth": 1}
    assets = {"tasks.json": b'["uncap the pen"]'}
    return write_model(
        path, [robot or toy_robot(recorded={})], name="compact", assets=assets, **small | settings
    )


def add_toy_env(folder):
    shutil.copy(toy_env.__file__, folder)


def see_toy(observation, _env):
    state = np.concatenate([observation["x"], observation["y"]])
    return {"state": state, "images": {"front": observation["pixels"]["front"].copy()}}


def plain_episode(policy, env, seed, see=see_toy, execute=3, delay=0, chunking="plain"):
    """Play an episode one step at a time, keeping every observation. Returns actions, rewards and infos."""
    observation, _ = env.reset(seed=seed)
    seen, chunks, actions, rewards, infos = [], {}, [], [], []
    for step in range(10**6):
        seen.append(see(observation, env))
        if step % execute == 0:
            past = [seen[max(0, step + offset)] for offset in policy.history[:-1]]
            left = chunks[step - execute][execute:] if step else []
            keys = {} if chunking == "plain" else {"previous": left, "delay": delay, "chunking": chunking}
            chunks[step] = policy.infer(seen[step] | {"past": past}, **keys)["actions"]
        newest = max(asked for asked in chunks if asked == 0 or asked + delay <= step)
        actions.append(chunks[newest][step - newest])
        observation, reward, terminated, truncated, info = env.step(actions[-1])
        rewards.append(reward)
        infos.append(info)
        if terminated or truncated:
            break
    return np.array(actions), rewards, infos


def plain_toy_episodes(policy_of_seed, seeds=range(40, 45), score=math.fsum, make=None, **options):
    """Return the entries that `rollout.json` should have."""
    episodes = []
    for seed in seeds:
        env = gymnasium.make("Swirl-v0", disable_env_checker=True, **make or {})
        _, rewards, infos = plain_episode(policy_of_seed(seed), env, seed, **options)
        success = any(value for info in infos for value in info.values())
        episodes.append({"seed": seed, "score": score(rewards), "success": success, "steps": len(rewards)})
    return episodes
