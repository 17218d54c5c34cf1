"""The learning rate at each step."""

from itertools import product

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from torch.optim import lr_scheduler

from egopipe.config.training import TrainSettings
from egopipe.training.schedule import branch_step, have_same_rates, learning_rate

WSD = {"schedule": "wsd", "lr": 1.0, "warmup_steps": 3, "final_lr_share": 0.0}


def rates(**settings):
    train = TrainSettings(**settings)
    return [learning_rate(train, done) for done in range(train.steps)]


def torchs_rates(lr, steps, warmup, decay):
    """Return the rates of torch's linear warm-up and its cosine, which ends at a tenth and stays there."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr)
    phases = [
        lr_scheduler.LinearLR(optimizer, 1 / (warmup + 1), total_iters=warmup),
        lr_scheduler.CosineAnnealingLR(optimizer, decay - warmup, eta_min=lr / 10),
    ]
    schedule, found = lr_scheduler.SequentialLR(optimizer, phases, [warmup]), []
    for done in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if done < decay:
            schedule.step()
    return found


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
    assert [have_same_rates(short, long, steps) for steps in (48, 49, 61)] == [True, False, False]
    assert not have_same_rates(TrainSettings(steps=60), TrainSettings(steps=100), 60)


def test_an_extended_cosine_keeps_the_first_and_climbs_to_the_second():
    common = {"lr": 1.0, "warmup_steps": 5, "final_lr_share": 0.1}
    extended = rates(**common, steps=100, extends=60)

    assert extended[:60] == rates(**common, steps=60)
    direct = torchs_rates(lr=1.0, steps=100, warmup=5, decay=100)[64:]
    assert extended[64:] == pytest.approx(direct)
    assert (np.diff(extended[59:65]) > 0).all()
    assert np.diff(extended[59:65]).max() < (direct[0] - extended[59]) / 3


@pytest.mark.setting("runs.*.train.decay_steps")
@pytest.mark.parametrize(
    ("steps", "warmup", "decay"), [(2000, 100, 3000), (50, 5, 20), (9, 0, 9), (30, None, 200)]
)
def test_decay_steps_gives_torchs_warmup_and_cosine(steps, warmup, decay):
    found = rates(lr=2.5e-5, steps=steps, warmup_steps=warmup, decay_steps=decay)
    warmup = decay // 10 if warmup is None else warmup
    np.testing.assert_allclose(found, torchs_rates(2.5e-5, steps, warmup, decay), rtol=1e-9)


def test_shared_rates_are_those_that_a_comparison_of_every_step_finds():
    shapes = [
        {},
        {"decay_steps": 300},
        {"decay_steps": 700},
        {"extends": 300},
        {"extends": [300, 450]},
        {"schedule": "wsd"},
    ]
    settings = [
        {"steps": steps, "warmup_steps": warmup, "final_lr_share": final, **shape}
        for shape, steps, (warmup, final) in product(shapes, (700, 900), [(20, 0.1), (20, 1), (0, 1)])
    ]
    trainings = [(TrainSettings(**each), np.array(rates(**each)[:700])) for each in settings]
    for (one, own), (other, theirs) in product(trainings, trainings[::5]):
        shared = int(np.append(own == theirs, False).argmin())
        assert have_same_rates(one, other, shared)
        assert shared == 700 or not have_same_rates(one, other, shared + 1)
        assert have_same_rates(one, other, 700) == (shared == 700)


def test_the_longest_trainings_are_compared_without_a_visit_to_each_step():
    short, long = (TrainSettings(steps=steps, decay_steps=10**9) for steps in (10**9 - 1, 10**9))
    assert have_same_rates(short, long, short.steps)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"schedule": "wsd"}, "needs warmup_steps"),
        (WSD | {"extends": 5}, "raising steps is enough"),
        (WSD | {"decay_steps": 5}, "set decay_share"),
        ({"decay_steps": 50, "extends": 5}, "not needed with decay_steps"),
        ({"decay_steps": 5, "warmup_steps": 5}, "must exceed warmup_steps"),
        ({"steps": 10, "extends": 10}, "stay below steps"),
        ({"steps": 10, "extends": [6, 4]}, "must rise"),
    ],
)
def test_a_schedule_that_cannot_be_kept_is_refused(settings, words):
    with pytest.raises(ValidationError, match=words):
        TrainSettings(**settings)
