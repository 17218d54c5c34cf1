"""A sweep's headline and labels."""

import itertools

import pytest

from egopipe.stages.compare.sweep.report import chart_labels, verdict_of


def result(errors, metric="action_error", success=None):
    points = [
        {
            "values": {"train.lr": number},
            "action_error": error,
            "hold_still": 1.0,
            "score": -error,
            "success_rate": success,
            "diverged": 0,
            "verdict": "best" if error == min(errors) else "worse",
        }
        for number, error in enumerate(errors)
    ]
    return {"points": points, "metric": metric, "seeds": [0, 1, 2]}


@pytest.mark.parametrize("metric, success", [("action_error", None), ("score", 0), (None, None)])
def test_no_point_is_called_best_if_all_lose_to_holding_still(metric, success):
    text, mood = verdict_of(result([1.5, 1.2], metric, success))
    assert text.startswith("No point beats holding still") and "best" not in text and mood == "bad"
    assert "1.2" in text and "train.lr=1" in text


def test_a_point_that_beats_holding_still_or_succeeds_is_named():
    for sweep in (result([1.5, 0.8]), result([1.5, 1.2], "score", success=0.9)):
        text, mood = verdict_of(sweep)
        assert text.startswith("The best") and "train.lr=1" in text and mood == "good"


def test_labels_give_each_key_that_differs():
    keys = ("train.lr", "model.head.depth", "model.trunk.depth")
    grid = itertools.product((0.001, 0.01), (1, 2), (3, 4))
    labels = chart_labels([{"values": {**dict(zip(keys, each, strict=True)), "seed": 0}} for each in grid])
    assert labels[-1] == "8: lr=0.01, model.head.depth=2, model.trunk.depth=4"
    assert len({label.partition(":")[2] for label in labels}) == 8
