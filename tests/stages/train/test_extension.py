"""A longer training that resumes from a shorter one."""

import pytest

from tests.support.training import assert_identical, options, outputs, stop, train

pytestmark = pytest.mark.usefixtures("no_report")
WSD = "train.schedule=wsd"


def say_train(project, *settings):
    return project.say("train", "--run=small", *options("small", settings))


def direct(project, *settings):
    (project.root / "results/small").rename(project.root / "extended")
    return train(project, *settings, run="small")


@pytest.mark.parametrize("optimizer", ["train.optimizer=muon", "train.optimizer=adamw"])
def test_with_wsd_it_equals_a_direct_training_bit_for_bit(small, steps_taken, optimizer):
    train(small, WSD, optimizer, run="small")
    train(small, WSD, optimizer, "train.steps=20", run="small")
    extended = train(small, WSD, optimizer, "train.steps=25", run="small")

    assert steps_taken == [*range(1, 11), *range(9, 21), *range(17, 26)]
    assert_identical(extended, direct(small, WSD, optimizer, "train.steps=25"))
    assert steps_taken[-25:] == list(range(1, 26))


def test_the_shorter_model_and_its_early_snapshots_stay(small, steps_taken):
    short = train(small, WSD, "train.snapshot_every=3", run="small")
    train(small, WSD, "train.snapshot_every=5", "train.steps=15", run="small")
    found = {path.stem for path in small.root.glob("results/small/snapshots/*.ckpt")}
    assert found == {"step-3", "step-6", "step-10", "step-15"}  # step 9 was in the shorter one's fall

    steps_taken.clear()
    assert_identical(train(small, WSD, run="small"), short)
    assert steps_taken == []


def test_a_stopped_training_can_be_made_shorter(small, mishaps, steps_taken):
    mishaps[6] = stop
    train(small, WSD, "train.steps=1000", run="small", status=1)
    shortened = train(small, WSD, run="small")
    assert steps_taken == list(range(1, 11))
    assert_identical(shortened, direct(small, WSD))


@pytest.mark.parametrize(
    "change", ["train.seed=1", "train.lr=0.001", "train.warmup_steps=3", "train.batch_size=2"]
)
def test_a_training_that_differs_in_more_starts_from_the_beginning(small, steps_taken, change):
    train(small, WSD, run="small")
    train(small, WSD, "train.steps=12", change, run="small")
    assert steps_taken[10:] == list(range(1, 13))


def test_a_damaged_checkpoint_is_not_gone_on_from(small, steps_taken):
    train(small, WSD, run="small")
    (kept,) = small.root.glob("results/small/history/*/extension/*/*.safetensors")
    kept.write_bytes(kept.read_bytes()[:-4] + b"oops")
    extended = train(small, WSD, "train.steps=12", run="small")
    assert steps_taken[10:] == list(range(1, 13))
    assert [each["from_step"] for each in extended[0]["provenance"]["attempts"]] == [0]
    assert_identical(extended, direct(small, WSD, "train.steps=12"))


@pytest.mark.setting("runs.*.train.extends")
def test_a_cosine_resumes_only_when_asked_and_says_what_the_rate_does(small, steps_taken):
    train(small, run="small")
    assert "set train.extends to [10]" in say_train(small, "train.steps=18")
    assert steps_taken[10:] == list(range(1, 19))

    steps_taken.clear()
    printed = say_train(small, "train.steps=20", "train.extends=10")
    extended = outputs(small, "small")
    rates = extended[1]["lr"]
    assert steps_taken == list(range(11, 21))
    assert f"{rates[10]:.2g} by step 10" in printed and f"{rates[12]:.2g} by step 12" in printed
    assert_identical(extended, direct(small, "train.steps=20", "train.extends=10"))


def test_a_cosine_with_decay_steps_resumes_from_its_last_step(small, steps_taken):
    train(small, "train.decay_steps=12", run="small")
    extended = train(small, "train.decay_steps=12", "train.steps=14", run="small")
    assert steps_taken == list(range(1, 15))
    assert_identical(extended, direct(small, "train.decay_steps=12", "train.steps=14"))


@pytest.mark.setting("runs.*.train.extendable")
def test_the_kept_checkpoint_can_be_given_up(small, steps_taken):
    train(small, WSD, run="small")
    train(small, WSD, "train.extendable=false", run="small")
    assert list(small.root.glob("results/small/history/*/*/step-*")) == []
    assert "kept no checkpoint" in say_train(small, WSD, "train.steps=12")
    assert steps_taken == [*range(1, 11), *range(1, 13)]


def test_a_training_that_ends_at_a_kept_checkpoint_still_takes_its_last_loss(small):
    train(small, WSD, run="small")
    _, metrics = train(small, WSD, "train.steps=8", "train.decay_share=0", run="small")
    assert 8 in metrics["heldout_loss"]
