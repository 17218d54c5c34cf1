import json

import pytest

from egopipe.base.errors import InputError
from egopipe.config.loading import load_config
from egopipe.layout import packaged_project
from egopipe.stages.compare.abtest.arms import resolve_arms
from egopipe.stages.compare.abtest.trials import AbTest
from egopipe.stages.table import open_dag

SHORT = "datasets.short={source: 'sample:aloha_pen', actions: {horizon: 25}}"


def loaded_with(*assignments, **test):
    entry = json.dumps({"run": "hpt", **test})
    return load_config(
        [packaged_project() / "config/config.yaml"], [SHORT, f"abtests.t={entry}", *assignments]
    )


def arms_of(*assignments, **test):
    return AbTest(open_dag(loaded_with(*assignments, **test)), "t").arms


@pytest.mark.setting("abtests.*.run", "abtests.*.a", "abtests.*.b", "abtests.*.both")
def test_an_arm_lies_on_both_which_lies_on_the_run():
    arms = arms_of(
        run="pi05",
        both={"train.steps": 7, "train.lr": 0.1},
        a={"train.clip": None},
        b={"train": {"lr": 0.2}},
    )
    assert arms.differences == {"train.clip": (None, 1.0), "train.lr": (0.1, 0.2)}
    assert [(run.model.name, run.train.steps) for run in arms.runs.values()] == [("pi05", 7)] * 2


def test_set_wins_over_a_dotted_key_in_the_file():
    arms = arms_of("abtests.t.both.train.steps=9", both={"train.steps": 7})
    assert arms.runs["a"].train.steps == 9


def test_defaults_that_follow_from_an_override_are_listed():
    assert arms_of(b={"model.size": "default"}).differences["model.dropout"] == (0, 0.1)
    differences = arms_of(b={"datasets": "short"}).differences
    assert differences["datasets"] == ({"aloha_pen": 1}, {"short": 1})
    assert differences["datasets.*.actions.horizon"] == (50, 25)


@pytest.mark.parametrize("arm", ["a", "b"])
def test_a_key_that_was_added_to_one_model_counts_only_when_it_is_used(arm):
    unused, used = (
        arms_of(**{arm: {"model": {"name": "pi05", "standardize_images": is_used}}}).differences
        for is_used in (False, True)
    )
    assert "model.standardize_images" in used.keys() - unused.keys()
    assert "model.state_in_prompt" in unused


@pytest.mark.parametrize(
    ("b", "comparable", "same_step"),
    [
        ({}, True, True),
        ({"train.compile.enabled": True}, True, True),
        ({"train.compile.enabled": True, "train.precision": "bfloat16"}, True, True),
        ({"train.accumulate": 2}, True, True),
        ({"model.activation_checkpointing": True}, True, True),
        ({"train.precision": "bfloat16"}, True, False),
        ({"train.lr": 0.5}, True, False),
        ({"augment.batched": False}, True, False),
        ({"normalization": "zscore"}, False, False),
        ({"norm_stats": "other.json"}, False, False),
        ({"datasets": "short"}, False, False),
        ({"model.name": "hpt"}, False, False),
        ({"model.mask_padded_dims": True}, False, False),
    ],
)
def test_the_differences_decide_the_checks(b, comparable, same_step):
    arms = arms_of(run="pi05", b=b)
    assert (not arms.loss_changers, arms.should_compute_the_same) == (comparable, same_step)


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ({"b": {"augment.batchd": True}}, r"abtests.t.b: runs.hpt.augment.batchd: .* Did you mean 'batched'"),
        ({"both": {"train.lr": -1}}, r"abtests.t.both: runs.hpt.train.lr:.*greater than 0"),
        ({"a": {"datasets": "shrot"}}, r"abtests.t.a: .* Did you mean 'short'"),
        ({"b": {"datasets.aloha_pen.actions.horizon": 5}}, "Add a second dataset"),
        ({"b": {"train.seed": 1}}, "train.seed.*`both`"),
        ({"metric": "score"}, "abtests.t.metric.*rollout"),
        ({"both": {"rollout.env": "pusht"}, "b": {"rollout.delay": 2}}, "rollout.delay.*metric"),
        (
            {"metric": "score", "both": {"rollout.env": "pusht"}, "b": {"rollout.seed": 2}},
            "rollout.seed.*`both`",
        ),
        ({"run": "htp"}, r"abtests.t.run: .* Did you mean 'hpt'"),
    ],
)
def test_mistakes_name_the_arm(test, message):
    with pytest.raises(InputError, match=message):
        arms_of(**test)


def test_the_shipped_tests():
    augs, compiled = (resolve_arms(loaded_with(), name) for name in ("augs", "compile"))
    assert augs.differences == {"augment.batched": (False, True)}
    assert compiled.differences == {"train.compile.enabled": (False, True)}


@pytest.mark.parametrize(
    ("gpus", "device", "cores", "at_once", "threads"),
    [("", "auto", 8, 4, 1), ("", "auto", 2, 2, 1), ("0,1", "auto", 8, 2, 8), ("0", "cpu", 8, 4, 1)],
)
def test_no_more_trials_run_at_once_than_the_machine_holds(
    monkeypatch, gpus, device, cores, at_once, threads
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    monkeypatch.setattr("egopipe.stages.compare.trials.usable_cores", lambda: 4)
    loaded = loaded_with(both={"train.device": device})
    test = AbTest(open_dag(loaded), "t")
    assert (test.trials_at_once(cores), test.trial_threads(cores)) == (at_once, threads)
