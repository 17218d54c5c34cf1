"""Two datasets' batches for one embodiment, as people's and their robot's are."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from egopipe.models.compact.settings import CompactSettings
from egopipe.training.initial_model import randomize_zero_layers
from tests.models.compact.test_model import PLAIN, example_for
from tests.support.models import make_robot

ROBOT = make_robot(cameras={"top": (16, 16), "wrist": (16, 16)}, **PLAIN)


def model_and_examples(**settings):
    torch.manual_seed(0)
    own = CompactSettings(channels=4, width=16, **settings)
    model = own.build([ROBOT.embodiment], own.pretrained_parts().fetch_assets(ROBOT.tasks))
    randomize_zero_layers(model)
    return model, [example_for(model, ROBOT, cameras) for cameras in (["top"], ["top", "wrist"])]


def test_each_sample_keeps_its_loss_though_some_lack_a_camera():
    model, (people, robot) = model_and_examples()
    context = {**robot.observation.context, "rows/wrist": torch.tensor([0, 2])}
    examples = [people, replace(robot, observation=replace(robot.observation, context=context))]
    assert_close(model.eval()(examples)[0], [model([each])[0][0] for each in examples])


def test_batch_norm_sees_both_at_once():
    model, examples = model_and_examples()
    model.train()(examples)
    assert {int(count) for name, count in model.state_dict().items() if "num_batches" in name} == {1}


@pytest.mark.parametrize("weight", [0, 0.7])
def test_the_transport_loss_reaches_the_encoder_if_it_is_on(weight):
    model, examples = model_and_examples(ot_weight=weight)
    if (aligned := model(examples)[1]) is not None:
        aligned.backward()
    reached = model.ends[0].encoders[0].scores.weight.grad
    assert (reached is not None and bool(reached.any())) == bool(weight)
