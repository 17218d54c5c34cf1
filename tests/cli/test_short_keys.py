"""`--set` takes a key of the command's own run or dataset without the path to it."""

from egopipe.config.loading import load_config


def test_a_short_key_is_the_named_runs_or_datasets_and_no_others(cheap):
    cheap.say(
        "train", "--run", "base", "--set", "train.seed=7", "--set", "actions.horizon=2", "--dataset", "d"
    )
    long = ["--set", "runs.base.train.seed=7", "--set", "datasets.d.actions.horizon=2"]
    trained = cheap.finished_work()
    cheap.say("train", "--run", "base", *long)
    assert cheap.finished_work().keys() == trained.keys()
    assert "seed" in cheap.states()["train base"]


def test_short_and_long_keys_apply_in_their_order_and_the_configs_own_keys_stay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assignments = ["runs.hpt.train.steps=9", "train.steps=5", "datasets.aloha_pen.holdout=0.5", "results=out"]
    config = load_config(assignments=assignments, run="hpt").config
    assert {name: run.train.steps for name, run in config.runs.items()}.items() >= {
        "hpt": 5,
        "pi05": 300,
    }.items()
    assert (config.datasets["aloha_pen"].holdout, config.results) == (0.5, "out")


def test_a_misspelt_short_key_is_quoted_as_it_was_typed(cheap):
    said = cheap.say("train", "--run", "base", "--set", "train.step=5", status=2)
    assert "--set train.step=5" in said and "'steps'" in said
