"""The learning rate at each step."""

import math

import numpy as np
import pytest
from pydantic import ValidationError

from egopipe.config.training import TrainSettings
from egopipe.training.schedule import branch_step, learning_rate, share_rates

WSD = {"schedule": "wsd", "lr": 1.0, "warmup_steps": 3, "final_lr_share": 0.0}


def rates(**settings):
    train = TrainSettings(**settings)
    return [learning_rate(train, done) for done in range(train.steps)]


@pytest.mark.setting("runs.*.train.schedule", "runs.*.train.decay_share")
def test_wsd_rises_holds_and_falls_in_straight_lines():
    assert rates(**WSD, steps=10, decay_share=0.3) == [0.25, 0.5, 0.75, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert rates(**WSD, steps=6, decay_share=0) == [0.25, 0.5, 0.75, 1, 1, 1]
    assert rates(**WSD | {"final_lr_share": 0.2}, steps=10, decay_share=0.3)[-3:] == pytest.approx(
        [0.8, 0.6, 0.4]
    )


def test_two_lengths_share_their_rates_up_to_the_shorter_one_s_fall():
    short, long = TrainSettings(**WSD, steps=60), TrainSettings(**WSD, steps=100)
    assert branch_step(short) == 48
    assert [share_rates(short, long, steps) for steps in (48, 49, 61)] == [True, False, False]
    assert not share_rates(TrainSettings(steps=60), TrainSettings(steps=100), 60)


def test_an_extended_cosine_keeps_the_first_and_climbs_to_the_second():
    common = {"lr": 1.0, "warmup_steps": 5, "final_lr_share": 0.1}
    extended = rates(**common, steps=100, extends=60)

    assert extended[:60] == rates(**common, steps=60)
    direct = [0.1 + 0.45 * (1 + math.cos(math.pi * (done - 5) / 95)) for done in range(64, 100)]
    assert extended[64:] == pytest.approx(direct)
    assert (np.diff(extended[59:65]) > 0).all()
    assert np.diff(extended[59:65]).max() < (direct[0] - extended[59]) / 3


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"schedule": "wsd"}, "needs warmup_steps"),
        (WSD | {"extends": 5}, "raising steps is enough"),
        ({"steps": 10, "extends": 10}, "stay below steps"),
        ({"steps": 10, "extends": [6, 4]}, "must rise"),
    ],
)
def test_a_schedule_that_cannot_be_kept_is_refused(settings, words):
    with pytest.raises(ValidationError, match=words):
        TrainSettings(**settings)
