"""A small real project with a page of every kind."""

import yaml

from tests.support.browsing import MARKUP
from tests.support.lerobot import write_lerobot
from tests.support.projects import SMALL, Project
from tests.support.rollouts import add_toy_env

RUN, DATASET = "größe", "腕"
ROLLOUT = {
    "env": "toy_env:Arm-v0",
    "state": ["joints"],
    "cameras": {"top": "pixels/front", "wrist": "pixels/front"},
    "episodes": 2,
    "execute": 2,
}
_ARM = """

class Arm(Swirl):
    metadata: ClassVar = Swirl.metadata | {"render_fps": 30}

    def __init__(self, render_mode=None):
        super().__init__(render_mode, width=16)
        self.action_space = Box(-1000, 1000, (3,))
        self.observation_space = Dict(self.observation_space.spaces | {"joints": Box(-9, 9, (3,))})

    def step(self, action):
        return super().step(action[:2])

    def observe(self):
        return super().observe() | {"joints": self.place[[0, 1, 0]]}


gymnasium.register("Arm-v0", Arm, max_episode_steps=STEPS)
"""


def create_site(root):
    project = Project.create(root)
    write_lerobot(project.root / "recordings/other", (5, 6))
    add_toy_env(root)
    with (root / "toy_env.py").open("a") as file:
        file.write(_ARM)
    run = SMALL | {"datasets": DATASET, "rollout": ROLLOUT, "train": SMALL["train"] | {"snapshot_every": 5}}
    grid = {"train.lr": [1e-7, 0.00271], "train.weight_decay": [0.0, 0.01], "train.warmup_steps": [1]}
    config = {
        "datasets": {DATASET: {"source": "recordings/coded", "actions": {"horizon": 4}, "task": MARKUP}},
        "runs": {RUN: run, "untrained": run},
        "sweeps": {"rates": {"run": RUN, "grid": grid, "seeds": 1}},
        "abtests": {"slower": {"run": RUN, "b": {"train.lr": 1e-6}, "seeds": 2}},
    }
    project.config.write_text(yaml.safe_dump(config))
    return project


def build_site(root):
    project = create_site(root)
    for command in (
        ["evaluate", f"--run={RUN}"],
        ["rollout", f"--run={RUN}"],
        ["show", f"--dataset={DATASET}", "--episode=0"],
        ["show", f"--dataset={DATASET}", "--episode=1"],
        ["show", f"--dataset={DATASET}", f"--run={RUN}", "--chunks=3"],
        ["sweep", "--name=rates"],
        ["evaluate", f"--run={RUN}", "--snapshots"],
        ["abtest", "--name=slower"],
        ["profile", f"--run={RUN}", "--set=profile.variants=[batched]"],
    ):
        project.say(*command, "--threads=1")
    return project
