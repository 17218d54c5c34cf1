import json
import re
import zipfile

import pandas as pd
import pytest
import torch

from egopipe.stages.compare.abtest import measure as step_time
from egopipe.stages.compare.abtest.run import regressions
from egopipe.training.metrics import read_metrics
from tests.support.lerobot import write_lerobot


@pytest.fixture(autouse=True)
def short_timing(monkeypatch):
    monkeypatch.setattr(step_time, "ROUNDS", 2)


def abtest(project, *options, status=0, **test):
    project.edit("abtests.t", {"run": "hpt", "seeds": 3, **test})
    assert project.call("abtest", "--name", "t", "--threads=1", *options) == status
    result = project.root / "results/abtests/t/result.json"
    return json.loads(result.read_text()) if result.exists() else None


def metrics(project, arm, seed):
    return read_metrics(project.root / f"results/abtests/t/{arm}/seed-{seed}/metrics.csv")


def trained(project):
    """Each training and trial, with a mark that changes if it is made again."""
    return {path: mark for path, mark in project.finished_work().items() if "seed-" in str(path)}


@pytest.mark.slow
@pytest.mark.setting("abtests.*.seeds")
def test_a_harmful_learning_rate_is_found_and_a_new_seed_trains_only_itself(project, capsys):
    test = {"both": {"train.steps": 6, "train.seed": 10}, "b": {"train.lr": 0.3}}
    result = abtest(project, "--check", status=1, **test)
    printed, folder = capsys.readouterr(), project.root / "results/abtests/t"
    assert (result["verdict"], result["metric"], result["format_version"]) == ("worse", "heldout_loss", 1)
    assert result["differences"] == {"train.lr": {"a": 0.001, "b": 0.3}}
    assert "regression" in printed.err and "b is worse than a" in printed.err

    table = pd.read_csv(folder / "seeds.csv", index_col="seed")
    for seed in 10, 11, 12:
        a, b = (metrics(project, arm, seed) for arm in "ab")
        assert list(table.loc[seed, ["a", "b"]]) == pytest.approx(
            [a["heldout_loss"][6], b["heldout_loss"][6]]
        )
        # The same weights meet the same held-out samples, and then the same first batch.
        assert (a["heldout_loss"][0], a["loss"][1]) == (b["heldout_loss"][0], b["loss"][1])
    assert table["a"].nunique() == 3
    page = (folder / "report.html").read_text()
    assert page.count(' src="data:image/svg+xml') == page.count(" src=") == 2
    for text in page, printed.out:
        assert text.index("train.lr") < text.index("b is worse than a")
        assert "not task success" in text

    before, measured = trained(project), (folder / "measurements.json").stat().st_mtime_ns
    assert len(abtest(project, seeds=4, **test)["seeds"]) == 4
    assert {path.parts[4] for path, _ in trained(project).items() - before.items()} == {"seed-13"}
    assert (folder / "measurements.json").stat().st_mtime_ns == measured


@pytest.mark.long
@pytest.mark.setting("abtests.*.margin", "abtests.*.max_step_ratio", "abtests.*.rollouts")
def test_comparing_again_by_other_rules_trains_nothing(project):
    test = {"b": {"train.accumulate": 2}}
    result = abtest(project, "--check", **test)
    assert (result["verdict"], result["numerics"]["agrees"], result["augmentation"]) == (
        "equivalent",
        True,
        None,
    )
    before = trained(project)

    rollouts = project.root / "real runs.csv"
    rollouts.write_text("arm,success\n" + "a,1\nb,0\n" * 8)
    result = abtest(
        project, "--check", status=1, rollouts=str(rollouts), max_step_ratio=1e-9, margin=1e-12, **test
    )
    assert result["verdict"] != "equivalent" or not any(row["difference"] for row in result["seeds"])
    assert re.search("less often on the robot.*max_step_ratio", " ".join(result["regressions"]))
    rollouts.write_text("arm,success\n" + "a,0\nb,1\n" * 8)
    assert abtest(project, "--check", f"--rollouts={rollouts}", **test)["rollouts"]["verdict"] == "better"
    assert trained(project) == before


@pytest.mark.long
def test_a_diverged_arm_is_a_finding(project):
    result = abtest(project, b={"train.lr": 1e30, "augment.contrast": 0.5})
    assert (result["verdict"], result["ratio"]) == ("worse", None)
    assert all(row["b"] is None and 1 < row["b_diverged_at_step"] <= 3 for row in result["seeds"])
    assert result["augmentation"]["differs"]
    assert result["regressions"] == ["b diverged with 3 of 3 seeds, and a with 0"]
    assert "diverged at step" in (project.root / "results/abtests/t/report.html").read_text()


@pytest.mark.long
def test_another_horizon_is_compared_by_action_error_with_arms_in_parallel(project):
    project.edit("datasets.short", {"source": "recordings/coded", "actions": {"horizon": 2}})
    result = abtest(project, "--threads=2", seeds=1, b={"datasets": "short"})
    assert (result["metric"], result["verdict"], result["seeds_needed"]) == (
        "action_error",
        "inconclusive",
        3,
    )
    assert result["action_error"]["taken_on"][0]["frames"] == 2
    assert torch.load(project.root / "results/abtests/t/b/seed-0/model.ckpt")["provenance"]["threads"] == 1

    assert project.call("evaluate", "--run", "hpt", "--dataset", "short", "--threads=1") == 0
    alone = json.loads((project.root / "results/hpt/eval.json").read_text())
    assert result["seeds"][0]["b"] == pytest.approx(
        alone["datasets"]["short"]["errors"]["policy"]["mean"], rel=1e-4
    )
    still = alone["datasets"]["short"]["errors"]["hold_still"]["mean"]
    assert result["action_error"]["hold_still"] == pytest.approx(still)


@pytest.mark.long
def test_snakemake_has_a_job_for_each_trial_and_collects_the_pages(project):
    abtest(project, seeds=1)
    assert project.call("evaluate", "--run", "pi05") == 0
    page, evaluation = "results/abtests/t/report.html", "results/pi05/eval.json"
    project.snakemake(evaluation, "--report", "all.zip", target=page)
    with zipfile.ZipFile(project.root / "all.zip") as archive:
        collected = [archive.read(name) for name in archive.namelist() if "/data/" in name]
    for path in page, "results/pi05/eval.html":
        assert (project.root / path).read_bytes() in collected

    project.edit("abtests.t.seeds", 2)
    planned = project.snakemake(evaluation, "--dry-run", "--cores", "4096", target=page)
    assert re.findall(r"^(?:local)?rule (\w+):", planned, re.MULTILINE) == [*["abtest_trial"] * 2, "abtest"]
    assert set(re.findall(r"arm=(\w), seed=(\d)", planned)) == {("a", "1"), ("b", "1")}
    assert int(re.search(r"threads: (\d+)", planned)[1]) > 1


@pytest.mark.parametrize(
    ("options", "test", "message"),
    [
        (["--rollouts=absent.csv"], {}, "absent.csv"),
        (["--dataset=codde"], {}, "Did you mean 'coded'"),
        (
            ["--dataset=other"],
            {"a": {"datasets": "coded"}, "b": {"datasets": "coded"}},
            "leave out --dataset",
        ),
        (["--dataset=other"], {"b": {"datasets": "coded"}}, "no episode in common"),
        (["--set=datasets.coded.holdout=0"], {}, "No episode is held out"),
        (["--arm=a", "--seed=3"], {}, "seeds are 0, 1, 2"),
        (["--name=u"], {}, "'u' under `abtests`"),
    ],
)
def test_mistakes_are_refused_before_any_training(project, capsys, options, test, message):
    source = write_lerobot(project.root / "recordings/other", (3, 4))
    project.edit("datasets.other", {"source": str(source), "actions": {"horizon": 4}})
    project.edit("runs.hpt.norm_stats", "results/data/coded/norm_stats.json")
    abtest(project, *options, status=2, **test)
    assert message in capsys.readouterr().err
    assert not (project.root / "results/abtests").exists()


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({}, 0),
        ({"seeds": [{"a": 1, "b": None}]}, 1),
        ({"seeds": [{"a": None, "b": 1}]}, 0),
        ({"numerics": {"agrees": False}}, 1),
        ({"augmentation": {"should_match": True, "differs": True}}, 1),
        ({"augmentation": {"should_match": False, "differs": True}}, 0),
        ({"max_step_ratio": 1.2}, 0),
        ({"max_step_ratio": 1.05}, 1),
    ],
)
def test_what_counts_as_a_regression(changes, count):
    result = dict.fromkeys(("numerics", "augmentation", "rollouts", "max_step_ratio")) | {
        "verdict": "inconclusive",
        "seeds": [{"a": 1, "b": 2}],
        "step_time": {"ratio": {"mean": 1.3, "low": 1.1, "high": 1.5}},
    }
    assert len(list(regressions(result | changes))) == count
