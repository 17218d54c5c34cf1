"""The projects that the releases fill with real results, through their own Snakefiles."""

import json
import shutil
from dataclasses import dataclass

import h5py
import numpy as np
import yaml

from tests.support.rollouts import add_toy_env

TWINS_CONFIG = "config/stopped.yaml"
STEPS, STOPPED_AT = 6, 3
EPISODES = {"include": ["0", "1", "2", "3"]}  # the hash holds out episode 1
SHORT = {
    "train": {"steps": STEPS, "batch_size": 2, "lr": 1e-3, "eval_samples": 2, "ema": 0.9},
    "evaluate": {"samples": 2},
    "profile": {"variants": ["batched"], "warmup": 1, "steps": 2, "traced_steps": 1},
}
CONFIG_0_1 = {
    "datasets": {
        "jpeg": {
            "source": "sample:aloha_pen",
            "episodes": EPISODES,
            "images": {"size": 64, "codec": "jpeg"},
            "actions": {"horizon": 8, "delta": "0-5,7-12", "convention": "aloha"},
        },
        "raw": {
            "source": "recordings",
            "episodes": EPISODES,
            "cameras": ["cam_high", "cam_left_wrist"],
            "images": {"size": 48, "codec": "raw"},
            "actions": {"horizon": 4},
        },
    },
    "runs": {
        "pi05": {"datasets": "jpeg", "model": {"name": "pi05", "size": "tiny"}, **SHORT},
        # Dropout and crops, so that resuming must repeat the random draws and spare the wrist camera.
        "hpt": {
            "datasets": "raw",
            "model": {"name": "hpt", "size": "tiny", "dropout": 0.2},
            "augment": {"crop_scale": [0.8, 1.0]},
            **SHORT,
        },
    },
    "abtests": {"rate": {"run": "hpt", "seeds": 1, "both": {"train.steps": 2}, "b": {"train.lr": 2e-3}}},
}
CONFIG_0_2 = {
    "datasets": CONFIG_0_1["datasets"]
    | {"toy": {"source": "toy", "fps": 10, "task": "swirl", "actions": {"horizon": 4}}},
    "runs": CONFIG_0_1["runs"]
    | {
        "compact": {
            "datasets": "toy",
            "model": {"name": "compact", "image_size": 16, "channels": 4, "keypoints": 2, "width": 32},
            **SHORT,
            "rollout": {"env": "toy_env:Swirl-v0", "state": ["x", "y"], "episodes": 3, "execute": 2},
        }
    },
    "abtests": {"rate": {"run": "compact", "seeds": 1, "metric": "score", "b": {"train.lr": 2e-3}}},
    "sweeps": {"rates": {"run": "hpt", "grid": {"train.lr": [1e-3, 2e-3]}, "shared": {"train.steps": 2}}},
}


# What CHANGELOG.md says to write, so that a run of `compact` stays as release 0.2 trained it.
COMPACT_OF_0_2 = {
    "model": {
        "image_size": 96,
        "channels": 24,
        "keypoints": 16,
        "width": 96,
        "depth": 4,
        "dropout": 0.1,
        "vision_depth": 1,
        "steering": False,
        "loss": "squared",
    },
    "train": {"steps": 2000, "batch_size": 128, "lr": 1.4e-2, "state": "shown"},
}


def keep_compact_as_it_was(file):
    config = yaml.safe_load(file.read_text())
    for run in config["runs"].values():
        if run["model"]["name"] == "compact":
            run |= {section: keys | run.get(section, {}) for section, keys in COMPACT_OF_0_2.items()}
    file.write_text(yaml.safe_dump(config, sort_keys=False))


@dataclass(frozen=True)
class ReleasedProject:
    config: dict
    more_outputs: dict

    @property
    def outputs(self):
        """The main output of each step that is built, by the step's label."""
        datasets, runs = self.config["datasets"], self.config["runs"]
        return {
            **{f"convert {name}": f"results/data/{name}/manifest.json" for name in datasets},
            **{f"report {name}": f"results/data/{name}/report.html" for name in datasets},
            **{f"normstats {name}": f"results/data/{name}/norm_stats.json" for name in datasets},
            **{f"train {name}": f"results/{name}/model.ckpt" for name in runs},
            "evaluate pi05": "results/pi05/eval.json",
            "profile hpt": "results/hpt/profile.json",
            "abtest rate": "results/abtests/rate/result.json",
            **self.more_outputs,
        }

    @property
    def twins(self):
        """A copy of each run, which is stopped midway. A config of their own keeps them out of `rule all`."""
        return {f"{name}_stopped": run for name, run in self.config["runs"].items()}

    def readings(self, version, root):
        pairs = [f"{name}={run['datasets']}" for name, run in self.config["runs"].items()]
        return version.script("readings.py", *pairs, cwd=root)

    def build(self, release, root):
        release.egopipe("init", cwd=root)
        stopped = {"datasets": self.config["datasets"], "runs": self.twins}
        (root / "config/config.yaml").write_text(yaml.safe_dump(self.config))
        (root / TWINS_CONFIG).write_text(yaml.safe_dump(stopped))
        release.egopipe("fetch", "--dataset", "jpeg", cwd=root)
        # A source on disk is fingerprinted by its content, and the sample only by its name.
        shutil.copytree(root / "results/sources/aloha_pen-v1", root / "recordings")
        add_toy_env(root)
        write_toy_recordings(root / "toy")
        release.snakemake(*self.outputs.values(), cwd=root)
        statuses = release.script("stop_training.py", STOPPED_AT, TWINS_CONFIG, *self.twins, cwd=root)
        assert statuses == [1] * len(self.twins)
        (root / "readings.json").write_text(json.dumps(self.readings(release, root)))


def write_toy_recordings(folder):
    """Write four episodes of a robot that fits the toy environment."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for number in range(4):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            state = random.random((12, 2), "f4")
            file["observations/qpos"], file["action"] = state, (state - 0.5) / 100
            file["observations/images/front"] = random.integers(0, 255, (12, 8, 8, 3), "u1")


PROJECTS = {
    "0.1": ReleasedProject(CONFIG_0_1, {}),
    "0.2": ReleasedProject(
        CONFIG_0_2,
        {
            "rollout compact": "results/compact/rollout.json",
            "sweep rates": "results/sweeps/rates/result.json",
        },
    ),
}
