"""`egopipe sweep`, by hand and under Snakemake."""

import csv
import json
import re

import numpy as np
import pytest

from tests.support.rollouts import add_toy_env
from tests.support.training import assert_identical, train

pytestmark = pytest.mark.usefixtures("no_report")
FOLDER = "results/sweeps/rates"


def sweep(project, status=0, **entry):
    project.edit("sweeps.rates", {"run": "small"} | entry)
    printed = project.say("sweep", "--name=rates", "--threads=1", status=status)
    return printed if status else json.loads((project.root / FOLDER / "result.json").read_text())


@pytest.mark.setting("sweeps.*.run", "sweeps.*.grid", "sweeps.*.shared", "sweeps.*.seeds")
@pytest.mark.slow
def test_each_point_is_the_run_with_its_values(small, steps_taken):
    grid = {"train.lr": [1e-7, 0.02], "model": {"depth": [1, 2]}}
    result = sweep(small, grid=grid, shared={"train.steps": 6}, seeds=[3, 5])
    assert len(steps_taken) == 4 * 2 * 6

    point = next(each for each in result["points"] if each["values"] == {"train.lr": 0.02, "model.depth": 2})
    losses, errors = [], []
    for seed in (3, 5):
        for key, value in {
            "train.lr": 0.02,
            "model.depth": 2,
            "train.steps": 6,
            "train.seed": seed,
            "train.compute_threads": 1,
        }.items():
            small.edit(f"runs.small.{key}", value)
        losses.append(train(small, "train.extendable=false", run="small")[1]["heldout_loss"][6])
        small.say("evaluate", "--run=small")
        errors.append(
            json.loads((small.root / "results/small/eval.json").read_text())["datasets"]["coded"]["errors"]
        )
    assert [run["heldout_loss"] for run in point["runs"]] == losses
    assert point["action_error"] == pytest.approx(np.mean([each["policy"]["mean"] for each in errors]))
    assert point["hold_still"] == pytest.approx(errors[0]["hold_still"]["mean"])
    assert (result["metric"], result["losses_compare"]) == ("action_error", False)
    with (small.root / FOLDER / "runs.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 8
    assert all((small.root / FOLDER / row["model_file"]).is_file() for row in rows)


@pytest.mark.long
def test_a_new_value_trains_alone_and_a_divergence_is_a_row(small, steps_taken):
    first = sweep(small, grid={"train.lr": [1e-7, 0.02]})
    assert "noise" in first["summary"] and "`seeds: 3`" in first["summary"]
    steps_taken.clear()

    result = sweep(small, grid={"train.lr": [1e30, 1e-7, 0.02]})
    assert steps_taken.count(1) == 1
    assert result["points"][1:] == first["points"]
    assert [each["verdict"] for each in result["points"]] == ["diverged", "noise unknown", "best"]
    assert "diverged with 1 seed," in (small.root / FOLDER / "report.html").read_text()
    sweep(small, grid={"train.lr": [1e30, 1e-7, 0.02]})
    assert steps_taken.count(1) == 1


@pytest.mark.long
def test_a_difference_is_set_against_the_seeds_noise(small):
    result = sweep(small, grid={"train.lr": [1e-7, 0.02, 0.020001]}, seeds=5, shared={"train.steps": 20})
    verdicts = [each["verdict"] for each in result["points"]]
    assert verdicts[0] == "worse"
    assert sorted(verdicts[1:]) == ["best", "within noise"]


def test_the_best_point_is_extended_in_the_run_itself(small, steps_taken):
    small.edit("runs.small.train.schedule", "wsd")
    small.edit("runs.small.train.compute_threads", 1)
    sweep(small, grid={"train.lr": [0.01]})
    extended = train(small, "train.lr=0.01", "train.steps=15", run="small")
    assert steps_taken == [*range(1, 11), *range(9, 16)]

    (small.root / "results").rename(small.root / "before")
    assert_identical(extended, train(small, "train.lr=0.01", "train.steps=15", run="small"))


@pytest.mark.long
def test_points_with_a_simulator_are_ranked_by_their_score(small):
    add_toy_env(small.root)
    columns = {"cameras": [], "state": ["observation.state[0:2]"], "action": ["action[0:2]"]}
    small.edit(
        "datasets.coded", {"source": "recordings/coded", "actions": {"horizon": 4}, "task": "go"} | columns
    )
    small.edit(
        "runs.small.rollout",
        {"env": "toy_env:Swirl-v0", "state": ["x", "y"], "episodes": 3, "execute": 2, "fps": 30},
    )
    result = sweep(small, grid={"train.lr": [1e-7, 0.02]})

    scores = {
        each["name"]: json.loads((small.root / FOLDER / each["name"] / "seed-0/rollout.json").read_text())[
            "score"
        ]
        for each in result["points"]
    }
    assert len(set(scores.values())) == 2
    assert {each["name"]: each["score"] for each in result["points"]} == scores
    assert (result["metric"], result["best"]) == ("score", max(scores, key=scores.get))


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"grid": {"train.lrr": [1]}}, "lrr"),
        ({"grid": {"train.lr": [0.1, "fast"]}}, "sweeps.rates.grid"),
        ({"grid": {"train.lr": [0.1, 0.1]}}, "none twice"),
        ({"grid": {"train.seed": [1, 2]}}, "under `seeds`"),
        ({"grid": {"datasets": ["coded", "absent"]}}, "absent"),
        ({"grid": {"train.lr": [1]}, "run": "smal"}, "no run 'smal'"),
        ({"grid": {"train.lr": [1, 2, 3]}, "seeds": 1000}, "limit is 2,000"),
    ],
)
def test_a_mistake_at_any_point_is_refused_before_the_first_trains(small, steps_taken, entry, words):
    assert words in sweep(small, status=2, **entry)
    assert steps_taken == []


@pytest.mark.long
def test_snakemake_has_a_job_for_each_point(small):
    def jobs(*options):
        output = small.snakemake(*options, target=f"{FOLDER}/report.html")
        return re.findall(r"^(?:local)?rule (\w+):", output, re.MULTILINE)

    small.edit("sweeps.rates", {"run": "small", "grid": {"train.lr": [0.01, 1e30]}})
    assert jobs() == ["sweep_point", "sweep_point", "sweep"]
    assert jobs("--dry-run") == []
    small.edit("sweeps.rates.grid", {"train.lr": [0.01, 0.02, 1e30]})
    assert jobs() == ["sweep_point", "sweep"]
    result = json.loads((small.root / FOLDER / "result.json").read_text())
    assert [each["diverged"] for each in result["points"]] == [0, 0, 1]
