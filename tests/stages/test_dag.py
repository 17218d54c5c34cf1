"""The edges that a config makes, and what `status` says of them."""

import json
import shutil

import pytest

from egopipe.config import loading
from tests.support.stand_ins import RUN


@pytest.mark.parametrize(
    "spelling", ["results/base/model.ckpt", "./config/../results/base/model.ckpt", "best"]
)
def test_starting_from_another_runs_model_is_an_edge(cheap, spelling):
    (cheap.root / "best").symlink_to("results/base/model.ckpt")
    cheap.edit("runs.tuned.init_from", spelling)
    cheap.say("train", "tuned")
    assert cheap.built == ["normstats d", "train base", "train tuned"]

    cheap.edit("runs.base.train.lr", 2)
    assert cheap.states()["train tuned"] == "stale: waits for train base"
    cheap.say("train", "tuned")
    assert cheap.read("tuned/model.ckpt")["learnt"]["start"]["lr"] == 2


def test_using_another_datasets_statistics_is_an_edge(cheap):
    cheap.edit("datasets.other", {"source": "recordings/coded", "actions": {"horizon": 3}})
    cheap.edit("runs.base.norm_stats", "results/data/other/norm_stats.json")
    cheap.say("train", "base")
    cheap.edit("datasets.other.actions.horizon", 5)
    assert cheap.states()["train base"] == "stale: waits for normstats other"


@pytest.mark.parametrize("command", ["train base", "evaluate --run base", "status", "clean"])
@pytest.mark.parametrize(("start", "named"), [("base", "own model, so"), ("tuned", "through tuned")])
def test_a_cycle_is_refused_with_the_remedy(cheap, command, start, named):
    cheap.edit("runs.tuned.init_from", "results/base/model.ckpt")
    cheap.edit("runs.base.init_from", f"results/{start}/model.ckpt")
    printed = cheap.say(*command.split(), status=2)
    assert named in printed
    assert "Copy results/base/model.ckpt to another name" in printed
    assert cheap.built == []


@pytest.mark.parametrize("order", [1, -1])
def test_a_chain_of_runs_has_a_limit(cheap, order):
    def chain(length):
        runs = [(f"r{n}", RUN | {"init_from": f"results/r{n - 1}/model.ckpt"}) for n in range(length)]
        cheap.config.write_text(json.dumps({"datasets": {"d": {"source": "x"}}, "runs": dict(runs[::order])}))

    chain(50)
    assert cheap.states()["train r49"] == "not built yet"
    chain(400)
    assert "longer than the limit" in cheap.say("status", status=2)


@pytest.mark.parametrize("noted_by_the_release", [False, True])
def test_a_project_works_after_it_is_moved_without_its_source(cheap, tmp_path, noted_by_the_release):
    cheap.say("convert", "--dataset", "d")
    if noted_by_the_release:
        note = cheap.root / "results/data/d/.source"
        note.write_text(note.read_text().split()[0])
    shutil.rmtree(cheap.source)
    cheap.root = shutil.move(cheap.root, tmp_path / "moved")

    assert "does not exist" in cheap.say(
        "train", "base", "--set=datasets.d.source=recordings/cdoed", status=2
    )
    assert "taken as it was last converted" in cheap.say("train", "base")


def test_status_names_the_saved_step_and_the_earlier_model(cheap):
    cheap.say("train", "base")
    (earlier,) = cheap.root.glob("results/base/history/*")
    cheap.edit("runs.base.train.lr", 2)
    cheap.after_reading = lambda: 1 / 0
    cheap.say("train", "base", status=1)
    (stopped,) = set(cheap.root.glob("results/base/history/*")) - {earlier}
    (stopped / "checkpoints/step-000000120").mkdir(parents=True)
    (cheap.root / "results/base/model.ckpt").unlink()

    assert cheap.states()["train base"] == (
        "stale: train.lr: 1.0 -> 2.0 (saved at step 120, from which it resumes) "
        f"(the earlier result is results/base/history/{earlier.name}/model.ckpt)"
    )


@pytest.mark.parametrize("command", ["status", "clean"])
def test_the_runs_validated_grow_linearly_with_runs_and_tests(cheap, monkeypatch, command):
    merged, validated = loading.merged, []

    def counted(layers):
        values = merged(layers)
        validated.append(len(values.get("runs", ())))
        return values

    def work_for(count):
        cheap.edit("runs", {f"r{n}": RUN for n in range(count)})
        cheap.edit("abtests", {f"t{n}": {"run": f"r{n}", "b": {"train.lr": 2}} for n in range(count)})
        validated.clear()
        cheap.say(command)
        return sum(validated)

    monkeypatch.setattr(loading, "merged", counted)
    assert 0 < work_for(30) <= 10 * work_for(3)
