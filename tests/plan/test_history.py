"""No finished model is lost, and no result ends under the fingerprint of other inputs."""

import json
import os
import shutil
import warnings

import pytest

from egopipe import open_store
from tests.support.coded import coded_frames, write_video

MODEL = "results/base/model.ckpt"


def trained(project, *options, run="base"):
    project.say("train", "--run", run, *options)
    return (project.root / f"results/{run}/model.ckpt").read_bytes()


@pytest.mark.parametrize("linked", [False, True], ids=["today's", "linked by release 0.1.0"])
def test_writing_onto_a_published_model_spares_the_history(cheap, linked):
    model, published = trained(cheap), cheap.root / MODEL
    if linked:
        published.unlink()
        published.hardlink_to(next(cheap.root.glob("results/base/history/*/model.ckpt")))
        modified = published.stat().st_mtime_ns
        trained(cheap)
        assert published.stat().st_mtime_ns == modified
    published.write_bytes(b"yesterday's model")

    assert trained(cheap) == model
    assert cheap.built.count("train base") == 1
    assert cheap.contents("model.altered-*") == {b"yesterday's model"}


@pytest.mark.parametrize(
    "lost", [["history"], [".train.json", "history"], ["history/*/receipt.json"]], ids=str
)
def test_a_model_that_the_history_lacks_is_set_aside_for_good(cheap, lost):
    model = trained(cheap)
    for path in (path for pattern in lost for path in cheap.root.glob(f"results/base/{pattern}")):
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    printed = cheap.say("train", "--run", "base", "--set", "runs.base.train.lr=2")
    cheap.say("clean", "--delete")
    (aside,) = cheap.root.glob("results/base/model.kept-*.ckpt")
    assert aside.read_bytes() == model
    assert aside.name in printed


def test_an_edited_copy_that_was_set_aside_is_no_proof(cheap):
    trained(cheap)
    for _ in range(2):
        (cheap.root / MODEL).write_bytes(b"mine")
        trained(cheap)
        min(cheap.root.glob("results/base/model.altered-*"), key=lambda path: len(path.name)).write_text(
            "edit"
        )
    assert cheap.contents("model.altered-*") == {b"mine", b"edit"}


def test_a_model_from_elsewhere_with_its_receipt_is_used_and_the_local_one_kept(cheap, tmp_path):
    local = trained(cheap)
    cheap.say("train", "base", "--results", tmp_path / "cluster")
    remote = tmp_path / "cluster/base"
    for name in "model.ckpt", ".train.json":
        shutil.copy(remote / name, cheap.root / "results/base")

    cheap.say("evaluate", "--run", "base")
    assert cheap.read("base/eval.json") == json.loads((remote / "model.ckpt").read_bytes())
    assert cheap.built.count("train base") == 2
    assert local in cheap.contents()


def test_a_damaged_table_in_the_history_does_not_cost_its_model(cheap):
    model = trained(cheap)
    for table in cheap.root.glob("results/base/**/metrics.csv"):
        table.unlink()
    assert trained(cheap) != model
    assert model in cheap.contents()


def test_force_computes_that_stage_alone_and_keeps_the_earlier_result(cheap):
    cheap.say("evaluate", "--run", "base")
    first, cheap.built = trained(cheap), []
    second, third = (trained(cheap, "--force") for _ in range(2))
    assert cheap.built == ["train base"] * 2
    assert cheap.contents() == {first, second, third}
    assert len({first, second, third}) == 3
    assert trained(cheap) == third
    assert cheap.states()["evaluate base"].startswith("stale: the model changed (the earlier result is ")


def test_an_interrupted_force_leaves_the_result_current(cheap):
    model = trained(cheap)
    cheap.after_reading = lambda: 1 / 0
    cheap.say("train", "--run", "base", "--force", status=1)
    assert cheap.states()["train base"] == "up to date"
    assert trained(cheap) == model


def test_a_forced_conversion_decodes_again_and_later_ones_build_on_it(cheap):
    trained(cheap)
    before = set(cheap.root.glob("results/data/d/episodes/*"))
    assert "Converting 3 of 3 episodes" in cheap.say("convert", "--dataset", "d", "--force")
    assert before < set(cheap.root.glob("results/data/d/episodes/*"))
    assert cheap.states()["train base"] == "up to date"

    cheap.say("clean", "--delete")
    cheap.record(3, 3)
    assert "Converting 1 of 4 episodes" in cheap.say("convert", "--dataset", "d")


@pytest.mark.parametrize("swapped_back", [False, True])
def test_a_file_that_changes_while_it_is_read_gives_no_result(cheap, swapped_back):
    file = cheap.root / "stats.json"
    file.write_text("1")
    os.utime(file, (1, 1))  # so that a write shows on a file system with a coarse clock
    cheap.edit("runs.base.norm_stats", "stats.json")
    cheap.before_reading = lambda: file.write_text("777")
    cheap.after_reading = lambda: file.write_text("1") if swapped_back else None
    printed = cheap.say("train", "base", status=2)
    assert "stats.json changed" in printed and "again" in printed

    cheap.before_reading = cheap.after_reading = lambda: None
    file.write_text("1")
    assert json.loads(trained(cheap))["learnt"]["statistics"] == 1
    assert not cheap.contents("model.kept-*")


def test_a_recording_that_changes_during_training_does_not_cost_the_training(cheap):
    cheap.after_reading = lambda: cheap.record(0, 50)
    assert json.loads(trained(cheap))["learnt"]["store"]["actions"]["episode_0"] == 0
    assert cheap.states()["train base"] == "stale: waits for convert d; waits for normstats d"


def test_evaluate_scores_its_own_model_while_another_is_published(cheap):
    other = trained(cheap, "--set", "runs.base.train.lr=2")
    own = trained(cheap)
    cheap.before_reading = lambda: trained(cheap, "--set", "runs.base.train.lr=2")
    cheap.say("evaluate", "--run", "base")
    assert (cheap.root / MODEL).read_bytes() == other
    assert cheap.read("base/eval.json") == json.loads(own)


def test_a_stages_log_keeps_its_warnings_and_errors_across_attempts(cheap):
    cheap.after_reading = lambda: 1 / 0
    cheap.say("train", "base", status=1)
    log = cheap.root / "results/base/train.log"
    assert "Error: division by zero" in log.read_text()
    cheap.after_reading = lambda: None
    trained(cheap)

    log.unlink()  # as Snakemake does, along with the outputs
    (cheap.root / MODEL).unlink()
    trained(cheap)
    assert log.read_text().count("so it runs now") == 2
    assert "division by zero" in log.read_text()
    assert "d: 3 episodes" in (cheap.root / "results/data/d/convert.log").read_text()


def test_a_real_trainings_log_has_the_losses_of_its_table(project):
    rows = (project.root / "results/pi05/metrics.csv").read_text().splitlines()
    step, loss, held_out = rows[-1].split(",")[:3]
    log = (project.root / "results/pi05/train.log").read_text()
    assert f"step {step}: loss {float(loss):.4g}" in log
    assert f"heldout_loss {float(held_out):.4g}" in log


def test_a_forced_model_that_could_not_be_published_is_published_next_time(cheap, monkeypatch):
    first = trained(cheap)
    with monkeypatch.context() as patch:
        patch.setattr("egopipe.plan.artifacts.copy", lambda *_: 1 / 0)
        cheap.say("train", "base", "--force", status=1)
    (second,) = cheap.contents() - {first}
    assert "not yet published" in cheap.states()["train base"]
    assert (trained(cheap), cheap.built.count("train base")) == (second, 2)


def test_force_is_refused_where_it_would_swap_a_file_that_the_config_names(cheap):
    model = trained(cheap)
    (kept,) = cheap.root.glob("results/base/history/*/model.ckpt")
    cheap.edit("runs.tuned.init_from", str(kept))
    assert "name the copy" in cheap.say("train", "base", "--force", status=2)
    assert kept.read_bytes() == model


def test_a_stopped_forced_training_is_shown_and_is_not_cleaned(cheap):
    trained(cheap)
    (kept,) = cheap.root.glob("results/base/history/*")
    saved = kept.with_suffix(".again-1") / "checkpoints/step-000000007/index.json"
    saved.parent.mkdir(parents=True)
    saved.write_text("{}")
    assert cheap.states()["train base"] == "up to date (--force resumes a training saved at step 7)"
    assert "Nothing is unused" in cheap.say("clean")


def test_every_forced_conversion_decodes_again(cheap):
    for size, force in (8, False), (4, False), (8, True), (4, False), (8, True):
        printed = cheap.say(
            "convert", "--dataset=d", f"--set=datasets.d.images.size={size}", *["--force"] * force
        )
    assert "Converting 3 of 3 episodes" in printed


def test_status_breaks_the_releases_link_of_a_stale_run_too(cheap):
    model, published = trained(cheap), cheap.root / MODEL
    published.unlink()
    published.hardlink_to(kept := next(cheap.root.glob("results/base/history/*/model.ckpt")))
    cheap.states("--set", "runs.base.train.lr=2")
    published.write_bytes(b"yesterday's model")
    assert kept.read_bytes() == model


def test_a_store_that_has_lost_episodes_is_stale_and_is_repaired(cheap):
    trained(cheap)
    shutil.rmtree(cheap.root / "results/data/d/episodes")
    assert cheap.states()["convert d"].endswith(".zarr is missing, and 2 more episodes")
    assert "Converting 3 of 3 episodes" in cheap.say("train", "base")
    assert cheap.states()["convert d"] == "up to date"


def test_without_its_source_a_store_is_the_last_one_of_its_settings_and_is_never_cleaned(cheap):
    cheap.edit("datasets.d", {"source": "videos"})
    for number, name in enumerate("ab"):
        write_video(cheap.root / f"videos/{name}.mp4", coded_frames(0, number, range(4)), 10)
        cheap.say("convert", "--dataset=d")
    cheap.say("convert", "--dataset=d", "--set=datasets.d.episodes.exclude=[b]")
    shutil.rmtree(cheap.root / "videos")

    assert "Nothing is unused" in cheap.say("clean", "--delete")
    cheap.say("convert", "--dataset=d")
    assert [episode.id for episode in open_store(cheap.root / "results/data/d").episodes] == ["a", "b"]


@pytest.mark.parametrize("folder", ["data/d", "base"])
def test_a_source_is_refused_where_results_would_land_in_it(cheap, folder):
    source = shutil.copytree(cheap.source, cheap.root / "results" / folder)
    printed = cheap.say("convert", "--dataset=d", f"--set=datasets.d.source={source}", status=2)
    assert "never writes among recordings" in printed
    assert not list(source.glob("history"))


def test_a_stages_log_keeps_pythons_warnings(cheap, recwarn):
    cheap.after_reading = lambda: warnings.warn("a library's doubt", stacklevel=1)
    trained(cheap)
    assert "UserWarning: a library's doubt" in (cheap.root / "results/base/train.log").read_text()
