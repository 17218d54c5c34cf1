"""Prints what a version reads from the stores of the project here, and the actions that its models give.

Each argument is RUN=DATASET. Every version runs this file, so it uses public names only.
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np

import egopipe


def digest(array):
    return [str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()]


def read(episode):
    return {
        "id": episode.id,
        "length": len(episode),
        "fps": episode.fps,
        "tasks": episode.tasks,
        "task_index": digest(episode.task_index),
        "state": digest(episode.state),
        "action": digest(episode.action),
        "frames": {camera: digest(episode.frames(camera)) for camera in episode.cameras},
    }


def act(run, dataset):
    episode = stores[dataset].episodes[0]
    first, later = (
        {
            "state": episode.state[frame],
            "images": {camera: episode.frames(camera, [frame])[0] for camera in episode.cameras},
            "prompt": episode.tasks[0],
        }
        for frame in (0, len(episode) // 2)
    )
    path = f"results/{run}/model.ckpt"
    policy = egopipe.load_policy(path, seed=1)
    noise = np.random.default_rng(2).standard_normal(policy.noise_shape, np.float32)
    return {
        "seeded noise": policy.infer(first)["actions"].tolist(),
        "given noise": policy.infer(later, noise)["actions"].tolist(),
        "a batch": policy.infer_batch([first, later]).tolist(),
        "the last step's weights": egopipe.load_policy(path, ema=False).infer(first)["actions"].tolist(),
    }


stores = {
    path.parent.name: egopipe.open_store(path.parent) for path in Path().glob("results/data/*/manifest.json")
}
episodes = {name: [read(episode) for episode in store.episodes] for name, store in stores.items()}
actions = {run: act(run, dataset) for run, dataset in (each.split("=") for each in sys.argv[1:])}
print(json.dumps({"stores": episodes, "actions": actions}))
