"""The commands that work on a project as a whole."""

import re
import shutil
import subprocess
import sys

import pytest
import torch
import yaml

from egopipe import open_store
from egopipe.base.files import exclusive
from tests.support.lerobot import table_file, write_lerobot
from tests.support.projects import MODEL, Project


def imported_by(project, *arguments):
    output = project.run("egopipe", *arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    return set(re.findall(r"\| +(\w+)$", output, re.MULTILINE))


@pytest.mark.slow
def test_each_command_imports_only_what_it_needs(project):
    assert not imported_by(project, "--help") & {"numpy", "pydantic", "torch", "jax"}
    assert not imported_by(project, "status") & {"torch", "jax", "av"}
    training = imported_by(project, "train", "--run", "pi05", "--set", "runs.pi05.train.steps=1")
    assert "torch" in training
    assert not training & {"jax", "av", "snakemake"}


def test_the_snakefile_imports_nothing_heavy():
    heavy = {"numpy", "torch", "jax", "av"}
    check = f"import sys, egopipe.snakemake_bridge; sys.exit(bool({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


def test_a_dataset_given_by_source_is_found_by_name_afterwards(project, tmp_path):
    source = write_lerobot(tmp_path / "more data", (6, 6), cameras=("top",))
    raw = "datasets.more.images.codec=raw"
    assert project.call("convert", "--dataset", "more", "--source", source, "--set", raw) == 0
    assert project.call("train", "--run", "pi05", "--dataset", "more") == 0

    assert torch.load(project.root / MODEL, weights_only=True)["settings"]["datasets"] == {"more": 1.0}
    assert open_store(project.root / "results/data/more").episodes[0].record.cameras["top"].codec == "raw"


@pytest.mark.setting("datasets.*.source")
def test_a_store_outlives_its_source_but_hides_no_mistyped_path(project, capsys):
    assert project.call("convert", "--dataset", "coded") == 0
    shutil.rmtree(project.source)
    assert project.call("train", "--run", "pi05") == 0
    assert "taken as it was last converted" in capsys.readouterr().err

    assert project.call("train", "--run", "pi05", "--set", "datasets.coded.source=recordings/cdoed") == 2
    assert "recordings/cdoed does not exist" in capsys.readouterr().err


def test_a_hub_name_without_its_prefix_is_told_how_to_write_it(tmp_path):
    said = Project(tmp_path).say("convert", "--dataset=d", "--set=source=someone/recordings", status=2)
    assert "hf://datasets/someone/recordings" in said


def test_an_edited_output_is_replaced_and_the_edit_kept(project, capsys):
    original = (project.root / MODEL).read_bytes()
    (project.root / MODEL).write_bytes(b"my own model")
    project.call("status")
    assert "model.ckpt is altered" in capsys.readouterr().out

    assert project.call("train", "--run", "pi05") == 0
    assert (project.root / MODEL).read_bytes() == original
    assert [path.read_bytes() for path in project.root.glob("results/pi05/model.altered-*")] == [
        b"my own model"
    ]


def test_status_follows_a_change_down_the_stages(project, capsys):
    project.call("status", "--set", "datasets.coded.images.size=32")
    lines = dict(re.split(r" {2,}", line) for line in capsys.readouterr().out.splitlines()[1:])
    assert lines["convert coded"] == "stale: images.size: 224 -> 32"
    assert lines["normstats coded"] == "up to date"
    assert lines["train pi05"] == "stale: waits for convert coded"
    assert lines["train hpt"] == "not built yet"


def test_clean_deletes_only_what_is_unused_and_only_when_told(project, capsys):
    first = project.finished_work()
    project.edit("datasets.coded.images.size", 32)
    assert project.call("train", "--run", "pi05") == 0
    everything = project.finished_work()
    (project.root / "results/pi05/notes.txt").write_text("mine")

    assert project.call("clean") == 0
    listed = capsys.readouterr().out
    with exclusive(project.root / "results/pi05/.train.lock", lambda: None):
        assert project.call("clean", "--delete") == 1
    assert project.finished_work() == everything

    assert project.call("clean", "--delete") == 0
    statistics = {folder for folder in first if (project.root / folder / "norm_stats.json").exists()}
    deleted = everything.keys() - project.finished_work().keys()
    assert deleted == first.keys() - statistics
    assert all(str(folder) in listed for folder in deleted)
    assert (project.root / "results/pi05/notes.txt").exists()
    assert project.call("verify", "--dataset", "coded") == 0


def test_init_writes_a_config_that_converts_and_never_overwrites(tmp_path, capsys):
    source = write_lerobot(tmp_path / "day 1: 'pens'", (5, 6, 7))
    table_file(source, 2).write_bytes(b"cut short")
    project = Project(tmp_path / "new")
    assert Project(tmp_path).call("init", "new", "--source", source) == 0
    written = project.config.read_text()

    assert yaml.safe_load(written)["runs"]["pi05"]["datasets"] == {"day_1_pens": 1.0}
    assert project.call("convert", "--dataset", "day_1_pens") == 0
    assert [episode.id for episode in open_store(project.root / "results/data/day_1_pens").episodes] == [
        "0",
        "1",
    ]

    assert project.call("init", "--source", source) == 2
    assert project.call("init") == 0
    assert project.config.read_text() == written


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --run pi5", "Did you mean 'pi05'"),
        ("train --run pi05 --dataset codde", "Did you mean 'coded'"),
        ("normstats --dataset codde", "Did you mean 'coded'"),
        ("normstats --source recordings/coded", "--out FILE"),
        ("convert --dataset ../up --source recordings/coded", "cannot name a dataset"),
        ("status --config nowhere.yaml", "Cannot read the config nowhere.yaml"),
    ],
)
def test_a_mistake_exits_with_2_and_a_remedy(project, capsys, arguments, message):
    assert project.call(*arguments.split()) == 2
    assert message in capsys.readouterr().err


def test_editing_the_metrics_costs_no_training(project):
    assert project.call("train", "--run", "hpt") == 0
    metrics, trained = project.root / "results/hpt/metrics.csv", project.finished_work()
    original = metrics.read_text()
    metrics.write_text(original.replace(",", ";"))

    assert project.call("train", "--run", "hpt") == 0
    assert project.finished_work() == trained
    assert metrics.read_text() == original


def test_snakemake_cannot_delete_a_replaced_output_unseen(project):
    (project.root / MODEL).write_bytes(b"my own model")
    project.snakemake()
    assert [path.read_bytes() for path in project.root.glob("results/pi05/model.altered-*")] == [
        b"my own model"
    ]


def test_clean_spares_an_old_model_that_a_run_starts_from(project):
    (old,) = project.root.glob("results/pi05/history/*/model.ckpt")
    project.edit("runs.pi05.init_from", str(old))
    assert project.call("train", "--run", "pi05") == 0
    assert project.call("clean", "--delete") == 0
    assert old.exists()


@pytest.mark.long
@pytest.mark.parametrize(
    ("given", "spins"), [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "passive"}, "0")]
)
def test_idle_threads_spin_briefly_unless_the_user_says_otherwise(project, monkeypatch, given, spins):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    shown = project.run("egopipe", "describe", MODEL, env=given | {"OMP_DISPLAY_ENV": "verbose"})
    assert f"GOMP_SPINCOUNT = '{spins}'" in shown
