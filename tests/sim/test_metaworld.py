"""Meta-World, beside the package's own environments. Only child processes render, as Triton would crash."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from egopipe import InputError, View, load_policy
from egopipe.config.rollout import RolloutSettings
from egopipe.sim.demonstrations import FIRST_SEED
from egopipe.sim.metaworld import METAWORLD
from egopipe.sim.registry import as_trained
from egopipe.sim.simulator import Start
from egopipe.sim.wiring import Wiring, wire
from egopipe.sim.workers import WorkerPool, started_workers
from egopipe.stages.rollout.episodes import play
from egopipe.stages.rollout.run import policy_spec
from tests.support.converting import convert
from tests.support.models import make_robot, write_model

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


def test_a_model_of_several_generated_sources_gets_their_tasks_and_their_rendering():
    every = SETTINGS.model_copy(update={"tasks": None})
    merged = as_trained(every, ["sim:metaworld?tasks=push", "sim:metaworld?tasks=hammer&episodes=5"])
    assert (merged.tasks, merged.options) == (("push", "hammer"), {})
    assert as_trained(every, ["sim:metaworld?tasks=push", "sim:metaworld"]) == every


@pytest.mark.long
def test_every_expert_does_its_task(pool):
    for name in TASKS:
        attempts = (pool.call("demonstrate", Start(name, seed), ["agent_pos"]) for seed in range(3))
        demonstration = next(filter(None, attempts), None)
        assert demonstration and 10 < len(demonstration.actions) < 500, name
        assert np.abs(demonstration.actions).max() <= 1


@pytest.mark.long
@pytest.mark.parametrize("camera", ["corner2", "topview"])  # one is mounted upside down
def test_a_view_is_that_part_of_the_whole_frame(pool, camera):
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


@pytest.mark.long
def test_the_seed_places_the_objects_and_the_first_frame_shows_where(pool):
    wiring, start = Wiring([], {"c": "corner2"}, 500, 80), Start("push", 0)
    other = first_frame(pool, "corner2", task="push", seed=1)
    first = first_frame(pool, "corner2", task="push", seed=0)
    (second,) = pool.call("advance", {start: np.zeros((1, 4))}, [True], wiring)[start]

    def goal(frame):
        return np.argwhere(frame[..., 1] > frame[..., [0, 2]].max(axis=2).astype(int) + 80).mean(axis=0)

    assert goal(first) == pytest.approx(goal(second["images"]["c"]), abs=0.5)
    assert np.abs(goal(first) - goal(other)).max() > 3


@pytest.mark.long
def test_a_frame_does_not_depend_on_the_tasks_that_were_drawn_before(pool):
    expected = first_frame(pool, "corner2", task="push", seed=1)
    first_frame(pool, "corner2", task="push", seed=2)
    first_frame(pool, "corner2", task="hammer", seed=2)
    np.testing.assert_array_equal(first_frame(pool, "corner2", task="push", seed=1), expected)


@pytest.mark.long
def test_an_unknown_option_is_refused():
    with pytest.raises(InputError, match="fast or stock"):
        WorkerPool(RolloutSettings(env="metaworld", options={"shadows": True}), 1)


STOCK_BESIDE_THE_PACKAGE = """
import os
import metaworld, numpy as np
from egopipe.config.rollout import RolloutSettings
from egopipe.sim.simulator import RunningEpisode

actions = np.random.default_rng(0).uniform(-1, 1, (5, 4))
episode = RunningEpisode(RolloutSettings(env="metaworld", options={"rendering": "stock"}), 7, "hammer")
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


@pytest.mark.long
def test_stock_rendering_gives_the_packages_own_frames(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "egl")
    subprocess.run([sys.executable, "-c", STOCK_BESIDE_THE_PACKAGE], check=True)


@pytest.mark.long
def test_the_store_and_a_rollout_hold_the_crop_of_the_whole_frame(tmp_path, pool):
    images = {"crop": [0.33, 0.23, 0.87, 0.76], "size": 128, "codec": "raw"}
    store = convert("sim:metaworld?tasks=reach&episodes=1", {"images": images}, tmp_path)
    whole = first_frame(pool, "corner2", task="reach", seed=FIRST_SEED)
    expected = np.asarray(Image.fromarray(whole[110:365, 158:418]).resize((128, 125), Image.BILINEAR))
    assert np.abs(store.episodes[0].frames("corner2")[0].astype(int) - expected).mean() < 0.5

    # The policy crops whole frames itself. Rendering only the crop must give it the same pixels.
    own = {"cameras": {"image": (125, 128)}, "fps": 80, "tasks": ["reach"]}
    intake = {"crops": {"image": store.manifest.about["crops"]["corner2"]}}
    robot = make_robot("sawyer", {"horizon": 4}, 4, 4, intake=intake, **own)
    policy = load_policy(write_model(tmp_path / "model.ckpt", [robot], name="hpt"))
    settings = RolloutSettings(env="metaworld", tasks="reach", episodes=1, batch=1, execute=4, max_steps=12)
    with started_workers(settings, 1) as workers:
        wiring = wire(policy_spec(policy), workers[0].receive(), settings)
        assert wiring.cameras == {"image": "corner2"} and wiring.views
        (cropped,) = play(policy, workers, wiring, settings)
        (uncropped,) = play(policy, workers, replace(wiring, views={}), settings)
        other_part = {"image": View(0, 0, 260, 255, 125, 128)}
        (misplaced,) = play(policy, workers, replace(wiring, views=other_part), settings)
    error, wrong = (np.abs(each.actions - uncropped.actions).max() for each in (cropped, misplaced))
    assert error < wrong / 100
