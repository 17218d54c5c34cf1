"""`results/index.html`, as the stages keep it."""

import shutil

import pytest
from bs4 import BeautifulSoup

from egopipe.report.site import renewal, states
from tests.support.browsing import MARKUP


def entry(project, path):
    index = BeautifulSoup((project.root / "results/index.html").read_bytes(), "html.parser")
    return index.find(id=path)


def words(project, path):
    return " ".join(entry(project, path).text.split())


def links(project, path):
    return {each["href"] for each in entry(project, path).find_all("a")}


def test_every_command_says_what_is_stale_in_the_whole_project(cheap):
    cheap.say("train", "--run=base")
    assert links(cheap, "base") == {
        "frame.html?base/report.html"
    }  # the stand-in's page has no links of its own
    assert "stale" not in words(cheap, "base") and "egopipe evaluate --run base" in words(cheap, "base")
    assert "Not built yet" in words(cheap, "tuned")

    cheap.edit("runs.base.train.lr", 0.0123)
    before = cheap.finished_work()
    cheap.say("convert", "--dataset=d")
    assert "Training is stale: train.lr" in words(cheap, "base") and "0.0123" in words(cheap, "base")
    assert cheap.finished_work() == before
    cheap.say("train", "--run=base")
    assert "stale" not in words(cheap, "base")

    cheap.edit("datasets.d.task", MARKUP)
    cheap.say("status")
    assert "onerror" in words(cheap, "data/d") and not entry(cheap, "data/d").find("img")
    assert "waits for convert d" in words(cheap, "base")


@pytest.mark.usefixtures("no_report")
def test_a_verdict_is_that_of_the_published_model(small):
    printed = small.say("evaluate", "--run=small")
    verdict = entry(small, "small").find(class_="finding")
    assert all(sentence in printed for sentence in verdict.text.split(". "))
    assert "holding still" in verdict.text
    assert ("bad" in verdict["class"]) == ("does not beat" in verdict.text)
    assert "small/eval.html" in links(small, "small")
    small.say("train", "--run=small", "--set=train.steps=3")
    assert not entry(small, "small").find(class_="finding") and "small/eval.html" not in links(small, "small")


def test_results_that_the_config_lacks_stay_listed(cheap):
    cheap.say("train", "--run=base")
    shutil.copytree(cheap.root / "results/base", cheap.root / "results/history")
    cheap.say("status")
    assert "does not have it" in words(cheap, "history") and links(cheap, "history")


def test_a_large_source_is_left_for_status_to_hash(project, monkeypatch):
    monkeypatch.setattr(states, "_MOST_BYTES", 10)
    project.edit("datasets.other.source", "recordings/coded")
    project.say("convert", "--dataset=other")
    assert "Conversion is unchecked" in words(project, "data/coded") and "stale" not in words(project, "pi05")
    project.say("status")
    assert "unchecked" not in words(project, "data/coded")


def test_renewing_fixes_no_episodes_side_in_another_dataset(cheap):
    cheap.say("train", "--run=base")
    cheap.edit("datasets.other.source", "recordings/coded")
    splits = cheap.root / "results/data/d/splits"
    before = set(splits.iterdir())
    cheap.say("convert", "--dataset=other", "--set=datasets.d.holdout=0.6")
    assert set(splits.iterdir()) == before and "is stale: holdout" in words(cheap, "data/d")

    shutil.rmtree(splits)  # as release 0.2 left it
    cheap.say("convert", "--dataset=other")
    assert not splits.exists()
    assert "unchecked" in words(cheap, "base") and "stale" not in words(cheap, "base")
    cheap.say("status")
    assert "unchecked" not in words(cheap, "base")


def test_no_verdict_is_remembered_from_a_file_that_its_receipt_does_not_name(cheap):
    cheap.say("convert", "--dataset=d")
    cheap.edit("datasets.other.source", "recordings/coded")
    manifest = cheap.root / "results/data/d/manifest.json"
    own = manifest.read_bytes()
    (cheap.root / "results/.cache/verdicts.json").unlink()
    manifest.write_text('{"episodes": [], "about": {}}')  # as while another job publishes
    cheap.say("convert", "--dataset=other", "--set=episodes.exclude=[episode_0]")
    manifest.write_bytes(own)
    cheap.say("status")
    assert "3 episodes" in words(cheap, "data/d")


@pytest.mark.parametrize("name", ["index.html", "site.js"])
def test_a_file_of_the_users_is_left_alone(cheap, name):
    (mine := cheap.root / "results" / name).parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    assert cheap.say("train", "--run=base").count(f"{name} is not egopipe's") == 1
    assert mine.read_text() == "mine"


def test_a_failure_to_renew_fails_no_stage(cheap, monkeypatch):
    def survey(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(renewal, "survey", survey)
    assert "index.html could not be renewed" in cheap.say("train", "--run=base")
    assert (cheap.root / "results/base/model.ckpt").exists()


@pytest.mark.long
def test_parallel_jobs_leave_the_work_of_all(small):
    small.run(
        "snakemake",
        "--cores=2",
        "--set-threads=evaluate=1",
        "--",
        "results/pi05/eval.json",
        "results/small/eval.json",
    )
    assert all("holding still" in words(small, run) for run in ("pi05", "small"))
