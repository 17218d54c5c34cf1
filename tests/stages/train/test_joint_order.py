"""When a training refuses to reorder a run's joints for its start, and with what remedy."""

import re
from types import SimpleNamespace

import pytest

from egopipe.base.errors import InputError
from egopipe.models.hpt.settings import HptSettings
from egopipe.stages.train.joint_order import in_the_order_of_the_start
from egopipe.stages.train.saving import ModelWriter
from egopipe.training.datasets import TrainingSet
from tests.support.models import make_robot

JOINTS = ["hip", "knee", "ankle", "toe"]


def leg(names):
    width = len(names)
    return make_robot("leg", {"horizon": 2}, width, width, state_names=names, action_names=names)


@pytest.fixture
def order_for(monkeypatch):
    """Returns the joint order that a dataset gets, in a run that starts from a model of `JOINTS`."""
    start = SimpleNamespace(robots=[leg(JOINTS)])
    monkeypatch.setattr("egopipe.stages.train.joint_order.read_model_file", lambda _: start)

    def order(names, accept=(), **model):
        run = SimpleNamespace(init_from="start.ckpt", model=HptSettings(size="tiny", **model))
        config = SimpleNamespace(dataset=lambda _: SimpleNamespace(accept=accept))
        dag = SimpleNamespace(run=lambda _: run, input_path=str, config=config)
        (dataset,) = in_the_order_of_the_start(dag, "r", [TrainingSet(None, leg(names), 1, set(), set())])
        return dataset.robot.joint_order

    return order


def test_actions_that_slots_place_are_not_reordered_a_second_time(order_for):
    assert order_for(JOINTS[::-1], heads="shared")["action"] == [3, 2, 1, 0]
    with pytest.raises(InputError, match=re.escape('`action: ["hip", "knee", "ankle", "toe"]`')):
        order_for(JOINTS[::-1], heads="shared", action_slots={"leg": [3, 2, 1, 0]})
    assert order_for(JOINTS, heads="shared", action_slots={"leg": [3, 2, 1, 0]}) == {}


def test_a_missing_joint_is_named_where_no_order_fills_its_place(order_for):
    assert order_for(JOINTS[:-1]) == {}
    with pytest.raises(InputError, match="lacks: hip") as refusal:
        order_for(JOINTS[1:])
    assert order_for(JOINTS[1:], re.search(r"accept: \[(.*)\]", str(refusal.value))[1].split(", ")) == {}


def test_only_the_main_rank_judges_whether_a_training_began_by_position():
    def resume(is_main):
        """No rank but the main one gets the earlier attempts."""
        world = SimpleNamespace(is_main=is_main, any=lambda flag: [flag], device_name="cpu", size=2)
        sets = [SimpleNamespace(robot=SimpleNamespace(joint_order={"action": [1, 0]}))]
        run = SimpleNamespace(train=SimpleNamespace(steps=4))
        trainer = SimpleNamespace(world=world, sets=sets, run=run, named_precision="float32")
        ModelWriter(SimpleNamespace(trainer=trainer, steps_saved=2, threads={2: 1}), None, {}, [])

    resume(is_main=False)
    with pytest.raises(InputError, match="--force"):
        resume(is_main=True)
