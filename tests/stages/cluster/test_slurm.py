"""The shipped profile under a real Slurm."""

import csv
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import yaml

from egopipe import open_store
from egopipe.layout import packaged_project
from egopipe.stages.table import STAGES
from tests.support.hub_projects import hub_environment
from tests.support.projects import MODEL, Project, wait_until
from tests.support.slurm import missing_programs, running_slurm
from tests.support.stand_in_hub import serving

STEPS = 150  # enough that the cancellation arrives before the end

# The executor waits ten seconds longer after each look at the queue, and no option changes that.
POLL_EVERY_SECOND = """
import asyncio
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor

RemoteExecutor.sleep = lambda self: asyncio.sleep(1)
"""


def test_the_profile_sizes_every_rule_that_runs_on_a_node():
    shipped = packaged_project()
    rules = "".join(path.read_text() for path in shipped.glob("workflow/rules/*.smk"))
    named = {*re.findall(r"^rule (\w+):", rules, re.MULTILINE), *(stage.rule for stage in STAGES.values())}
    on_nodes = named - {"fetch_dataset", "fetch_model"}
    profile = yaml.safe_load((shipped / "profiles/slurm/profile.yaml").read_text())
    assert set(profile["set-threads"]) == set(profile["set-resources"]) == on_nodes


@pytest.fixture
def slurm():
    pytest.importorskip("snakemake_executor_plugin_slurm")
    if missing := missing_programs():
        pytest.skip(f"not installed: {', '.join(missing)}")
    with running_slurm() as running:
        yield running


@pytest.fixture
def hub():
    with serving() as server:
        yield server


def logged_steps(path):
    return [int(row["step"]) for row in csv.DictReader(path.read_text().splitlines())]


@pytest.mark.long
def test_the_pipeline_survives_a_cancelled_training(slurm, hub, tmp_path):
    alone = Project.create(tmp_path / "alone")
    assert alone.call("convert", "--dataset", "coded") == 0

    project = Project.create(tmp_path / "on slurm")
    hub.publish(project.source)
    project.edit("datasets.coded.source", "hf://datasets/lab/demo")
    project.edit("datasets.coded.conversion_jobs", 2)
    for key, value in {"steps": STEPS, "log_every": 1, "save_every": 10 * STEPS}.items():
        project.edit(f"runs.pi05.train.{key}", value)
    with (project.root / "Snakefile").open("a") as snakefile:
        snakefile.write(POLL_EVERY_SECOND)

    def is_midway():
        files = project.root.glob("results/pi05/history/*/metrics.csv")
        return any(file.read_text().count("\n") > 5 for file in files)

    arguments = ("--profile=profiles/slurm", "--slurm-keep-successful-logs", "--set-resources=train:gpu=2")
    environment = slurm.env | hub_environment(hub, tmp_path)
    with (
        ThreadPoolExecutor() as reader,
        project.start("snakemake", MODEL, *arguments, env=environment) as snakemake,
    ):
        output = reader.submit(snakemake.stdout.read)
        wait_until(slurm.jobs, snakemake)
        assert hub.downloaded()
        hub.requests.clear()
        project.edit("runs.pi05.train.lr", 0.5)  # must not reach the jobs of this call
        wait_until(is_midway, snakemake)
        slurm.ask("scancel", slurm.jobs()[-1]["JobId"])
        assert snakemake.wait(300) == 0, output.result()

    jobs = slurm.jobs()
    rules = [re.match(r"rule_(\w+?)_wildcards", job["Comment"])[1] for job in jobs]
    assert rules == ["convert_part", "convert_part", "convert", "normstats", "train", "train"]
    assert [job["JobState"] for job in jobs] == [*["COMPLETED"] * 4, "CANCELLED", "COMPLETED"]
    assert [job.get("TresPerJob", "")[-5:] for job in jobs] == [*[""] * 4, "gpu:2", "gpu:2"]
    assert (jobs[-1]["NumCPUs"], jobs[-1]["TimeLimit"]) == ("16", "1-00:00:00")
    assert hub.requests == []

    logs = [
        next(project.root.glob(f".snakemake/slurm_logs/**/{job['JobId']}.log")).read_text() for job in jobs
    ]
    assert "episodes are already in the store" in logs[2]
    stores = [open_store(each.root / "results/data/coded") for each in (project, alone)]
    assert stores[0].manifest.episodes == stores[1].manifest.episodes

    saved = re.search(rf"Stopped at step (\d+) of {STEPS}, and saved", logs[4])
    assert saved, logs[4]
    assert f"resuming from step {saved[1]}." in logs[5]
    assert logged_steps(project.root / "results/pi05/metrics.csv") == list(range(STEPS + 1))
    model = torch.load(project.root / MODEL, weights_only=True)
    assert (model["provenance"]["ranks"], model["settings"]["train"]["lr"]) == (2, 1e-3)
