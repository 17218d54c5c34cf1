"""Meta-World, beside the package's own environments. Only child processes render, as Triton would crash."""

import subprocess
import sys

import numpy as np
import pytest

from egopipe import InputError, View
from egopipe.config.rollout import RolloutSettings
from egopipe.sim.metaworld import METAWORLD
from egopipe.sim.registry import as_trained
from egopipe.sim.simulator import Start
from egopipe.sim.wiring import Wiring
from egopipe.sim.workers import WorkerPool

SETTINGS = RolloutSettings(env="metaworld")
TASKS = {task.name: task for task in METAWORLD.tasks}


@pytest.fixture(scope="module")
def pool():
    return WorkerPool(SETTINGS, 1)


def first_frame(pool, camera, view=None, task="soccer", seed=3):
    wiring = Wiring([], {"c": camera}, 500, 80, {"c": view} if view else {})
    return pool.call("start", Start(task, seed), wiring)[0]["images"]["c"]


def test_the_tiers_have_their_published_sizes_and_each_task_its_own_words():
    tiers = [task.tier for task in TASKS.values()]
    assert [tiers.count(tier) for tier in ("easy", "medium", "hard", "very_hard")] == [28, 11, 6, 5]
    assert len({task.instruction for task in TASKS.values()}) == 50


def test_a_model_of_the_public_recordings_gets_their_words_and_their_rendering():
    known = ["Open a drawer", "Press a button", "Insert a peg sideways."]
    assert TASKS["drawer-open"].instruction_among(known) == known[0]
    assert TASKS["peg-insert-side"].instruction_among(known) == known[2]
    assert TASKS["hammer"].instruction_among(known) == TASKS["hammer"].instruction
    assert as_trained(SETTINGS, "hf://datasets/lerobot/metaworld_mt50").options == {"rendering": "stock"}
    assert as_trained(SETTINGS, "sim:metaworld") == SETTINGS
    own = SETTINGS.model_copy(update={"options": {"rendering": "fast"}})
    assert as_trained(own, "sim:metaworld?rendering=stock&tasks=push").options == own.options


@pytest.mark.long
def test_every_expert_does_its_task(pool):
    for name in TASKS:
        attempts = (pool.call("demonstrate", Start(name, seed), ["agent_pos"]) for seed in range(3))
        demonstration = next(filter(None, attempts), None)
        assert demonstration and 10 < len(demonstration.actions) < 500, name
        assert np.abs(demonstration.actions).max() <= 1


@pytest.mark.parametrize("camera", ["corner2", "topview"])  # one is mounted upside down
def test_a_view_is_that_part_of_the_whole_frame(pool, camera):
    from PIL import Image

    whole = first_frame(pool, camera)
    part = first_frame(pool, camera, View(150, 110, 420, 300, 190, 270))
    assert np.abs(part.astype(int) - whole[110:300, 150:420]).mean() < 0.05
    # This one is rendered at fewer pixels than the frame has. One pixel's shift would differ by more.
    small = first_frame(pool, camera, View(40, 0, 440, 320, 80, 100)).astype(int)
    right, shifted = (
        np.asarray(Image.fromarray(whole[:320, left : left + 400]).resize((100, 80), Image.BILINEAR))
        for left in (40, 44)
    )
    assert np.abs(small - right).mean() < min(2, np.abs(small - shifted).mean() / 2)


def test_the_seed_places_the_objects_and_the_first_frame_shows_where(pool):
    wiring, start = Wiring([], {"c": "corner2"}, 500, 80), Start("push", 0)
    other = first_frame(pool, "corner2", task="push", seed=1)
    first = first_frame(pool, "corner2", task="push", seed=0)
    (second,) = pool.call("advance", {start: np.zeros((1, 4))}, [True], wiring)[start]

    def goal(frame):
        return np.argwhere(frame[..., 1] > frame[..., [0, 2]].max(axis=2).astype(int) + 80).mean(axis=0)

    assert goal(first) == pytest.approx(goal(second["images"]["c"]), abs=0.5)
    assert np.abs(goal(first) - goal(other)).max() > 3


def test_an_unknown_option_is_refused():
    with pytest.raises(InputError, match="fast or stock"):
        WorkerPool(RolloutSettings(env="metaworld", options={"shadows": True}), 1)


STOCK_BESIDE_THE_PACKAGE = """
import os
import metaworld, numpy as np
from egopipe.config.rollout import RolloutSettings
from egopipe.sim.simulator import Episode

actions = np.random.default_rng(0).uniform(-1, 1, (5, 4))
episode = Episode(RolloutSettings(env="metaworld", options={"rendering": "stock"}), 7, "hammer")
for action in actions:
    episode.step(action)
state, frame = episode.read("agent_pos"), episode.read("corner2")

benchmark = metaworld.MT1("hammer-v3", seed=42)
env = benchmark.train_classes["hammer-v3"](render_mode="rgb_array", camera_name="corner2")
env.set_task(benchmark.train_tasks[0])
env.model.cam_pos[2] = 0.75, 0.075, 0.7
env._freeze_rand_vec, env.seeded_rand_vec = False, True
env.seed(7)
env.reset()
for action in actions:
    observation, *_ = env.step(action)
assert np.array_equal(state, observation[:4])
difference = np.abs(env.render()[::-1, ::-1].astype(int) - frame).mean()
assert difference < 0.01 and frame.std() > 10, difference
os._exit(0)  # Gymnasium's renderer does not end cleanly
"""


@pytest.mark.slow
def test_stock_rendering_gives_the_packages_own_frames(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "egl")
    subprocess.run([sys.executable, "-c", STOCK_BESIDE_THE_PACKAGE], check=True)
