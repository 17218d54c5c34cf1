"""Whether a policy looks, its errors by task and by group, and instructions that a model cannot read."""

from dataclasses import replace

import numpy as np
import pytest

from egopipe.base.errors import InputError
from egopipe.config.datasets import DatasetConfig
from egopipe.config.runs import RunConfig
from egopipe.policy import Policy
from egopipe.stages.evaluate.groups import joint_groups
from egopipe.stages.evaluate.reliance import reliance
from egopipe.stages.evaluate.report import warnings_of
from egopipe.stages.evaluate.scores import score
from egopipe.stages.train.instructions import refuse_unread_instructions
from tests.support.held_out import ScriptedPolicy, run_with, split_set
from tests.support.motions import remedy_in
from tests.support.stores import Recorded, write_store

SIGNS = {"push": 1, "pull": -1}


def reaching(number, task, sign, brightness):
    """The image shows how far to step, and the task which way. The state's second number repeats the step."""
    step = np.full(6, sign * (1 + brightness / 50))
    position = 100 * number + step.cumsum()
    state, action = np.float32([position, step]).T, np.float32([position + step, 1e5 * step]).T
    images = {"top": np.full((6, 8, 8, 3), brightness, np.uint8)}
    return Recorded(str(number), state.copy(), action.copy(), images, tasks=(task,))


@pytest.fixture
def dataset(tmp_path):
    tasks = [*SIGNS.items()] * 5
    episodes = [reaching(number, *task, 20 * number) for number, task in enumerate(tasks)]
    found = split_set(tmp_path, episodes, set("23456789"), horizon=1, delta="0")
    return replace(found, robot=replace(found.robot, tasks=sorted(SIGNS)))


class Stepping(Policy):
    """A real policy around a network that a test writes. `step` takes one checked observation."""

    def __init__(self, robot, step):
        self.robot, self.cameras, self.noise_shape, self.step = robot, ("top",), (1, 2), step
        self.default_prompt = self.max_delay = None

    def _sample(self, checked, *_):
        steps = np.float32([self.step(each) + 0.05 for each in checked])
        return self.robot.normalizer.actions(steps[:, None, None] * np.float32([1, 1e5]))


@pytest.mark.parametrize(
    ("step", "ignored"),
    [
        (lambda seen: seen.state[1], {"images", "instruction"}),
        (lambda seen: SIGNS[seen.prompt] * (1 + seen.frames["top"].mean() / 50), {"state"}),
        (
            lambda seen: np.sign(seen.state[1]) * (1 + seen.frames["top"].mean() / 50),
            {"state", "instruction"},
        ),
    ],
)
def test_a_policy_that_copies_its_state_is_told_from_one_that_looks(dataset, step, ignored):
    run = RunConfig(datasets="arm", model={"name": "compact"}, train={"batch_size": 5})
    found = reliance(Stepping(dataset.robot, step), dataset, run)
    assert list(found) == ["images", "state", "instruction"]
    for key, swap in found.items():
        assert swap["error"] == pytest.approx((0.05 + 5000) / 2, rel=1e-2)
        assert swap["ignored"] == (key in ignored)
        # Another sample's position is hundreds away, so this also shows that the anchor is not swapped.
        assert swap["ratio"] == pytest.approx(1, abs=1e-3) if key in ignored else swap["ratio"] > 10
    warnings = " ".join(warnings_of({"reliance": found}))
    assert {key for key in found if f"its {key}:" in warnings} == ignored - {"state"}


def test_errors_by_task_and_by_group_match_a_plain_loop(dataset):
    entry = score(ScriptedPolicy(dataset.robot, lambda *_: 0), dataset, run_with())
    assert list(entry["groups"].values()) == [["action_0"], ["action_1"]]
    for task in SIGNS:
        own = [each.action for each in dataset.store.episodes[2:] if each.tasks == (task,)]
        found = entry["errors"]["policy"]["per_task"][task]["per_group"]
        assert list(found.values()) == pytest.approx(np.abs(own).mean(axis=(0, 1)))
    few = score(ScriptedPolicy(dataset.robot, lambda *_: 0), dataset, run_with(samples=1))
    assert few["errors"]["policy"]["per_task"].keys() == SIGNS.keys()


def test_joints_are_grouped_by_side_kind_and_size():
    names = [
        "left_elbow",
        "left_wrist_angle",
        "left_gripper",
        "hand_x",
        "hand_y",
        "hand_angle",
        "a",
        "b",
        "c",
    ]
    assert joint_groups(names, np.array([1, 1, 1, 1, 1, 1, 0.5, 40, 0])) == {
        "left joints": [0, 1],
        "left gripper": [2],
        "position": [3, 4],
        "rotation": [5],
        "joints 1": [6, 8],
        "joints 2": [7],
    }
    fingers = ["kLeftHandPinky", "kLeftHandRing", "kLeftHandIndex"]
    assert joint_groups(fingers, np.ones(3)) == {"left gripper": [0, 1, 2]}


@pytest.mark.parametrize("data", ["one scene", "wordings", "two scenes"])
def test_a_model_that_reads_no_instruction_refuses_only_tasks_that_need_one(tmp_path, data):
    episodes = []
    for number, (task, sign) in enumerate([*SIGNS.items()] * 4):
        brightness = 100 + number + (50 * sign if data == "two scenes" else 0)
        episode = reaching(0, task, 1 if data == "wordings" else sign, brightness)
        episodes.append(replace(episode, id=str(number), state=None))
    store, settings = write_store(tmp_path, episodes), DatasetConfig(source="x")
    hpt, compact = (RunConfig(datasets="d", model={"name": name}).model for name in ("hpt", "compact"))
    refuse_unread_instructions(compact, "d", settings, store)
    if data == "one scene":
        with pytest.raises(InputError, match="text_encoder") as refusal:
            refuse_unread_instructions(hpt, "d", settings, store)
        settings = DatasetConfig(source="x", **remedy_in(str(refusal.value), "accept"))
    refuse_unread_instructions(hpt, "d", settings, store)
