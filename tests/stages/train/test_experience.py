"""What a dataset of attempts keeps of the model that made them."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings
from egopipe.config.runs import RunConfig
from egopipe.stages.train import experience
from tests.support.held_out import split_set
from tests.support.stores import random_episodes


@pytest.fixture
def continued(tmp_path, monkeypatch):
    """Returns the robot that trains on attempts alone, given their robot and the starting model's."""
    dataset = split_set(tmp_path, random_episodes([5], cameras=(), width=1, is_attempt=True), ())
    run = RunConfig(datasets="arm", model={"name": "hpt"}, init_from="first.ckpt")

    def robot_of(own, start):
        content = SimpleNamespace(robots=[replace(dataset.robot, **start)])
        monkeypatch.setattr(experience, "start_of", lambda _, file: file)
        monkeypatch.setattr(experience, "read_model_file", lambda _: content)
        attempts = replace(dataset, robot=replace(dataset.robot, **own))
        return experience.as_in_the_start(MagicMock(run=lambda _: run), "next", attempts)

    return robot_of


def test_attempts_alone_keep_the_steps_of_the_start_and_add_to_its_ranges(continued):
    own = {"state_range": [[2, 3]], "action_range": [[2, 7]], "action_step": [5]}
    start = {"state_range": [[0, 4]], "action_range": [[1, 4]], "action_step": [1]}
    robot = continued({"recorded": own}, {"recorded": start})
    assert robot.recorded == {"state_range": [[0, 4]], "action_range": [[1, 7]], "action_step": [1]}


def test_attempts_at_the_policys_rate_are_not_strided_again(continued):
    start = {"fps": 30, "actions": ActionSettings(convention="relative_pose", horizon=4, stride=3)}
    with pytest.raises(InputError, match=r"datasets\.arm\.actions\.stride"):
        continued(start | {"fps": 10}, start)
    assert continued(start, start).rate == 10
