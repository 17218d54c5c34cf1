"""Downloads are steps of their own, which run where Snakemake runs."""

import os
import re
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from egopipe import open_store
from egopipe.models.downloads import locate
from egopipe.snakemake_bridge import Pipeline
from tests.support.hub_projects import hub_environment
from tests.support.projects import LENGTHS, MODEL, Project, rules_in
from tests.support.stand_in_hub import serving


@pytest.fixture
def remote_project(tmp_path):
    project = Project.create(tmp_path / "project")
    project.edit("datasets.coded.source", "hf://datasets/lab/demo")
    return project


def test_planning_downloads_nothing_and_puts_each_download_before_its_jobs(remote_project, tmp_path):
    remote_project.edit("datasets.coded.conversion_jobs", 3)
    remote_project.edit("runs.pi05.model.tokenizer", "lab/tokenizer")
    with (remote_project.root / "Snakefile").open("a") as snakefile:
        snakefile.write('print("Local:", *sorted(workflow._localrules))\n')  # a dry run does not say
    with serving() as hub:
        output = remote_project.run("snakemake", "--dry-run", MODEL, env=hub_environment(hub, tmp_path))
    assert hub.requests == []

    assert "Local: fetch_dataset fetch_model\n" in output
    jobs = re.findall(r"^(?:local)?rule (\w+):\n +input: (.*)", output, re.MULTILINE)
    flags = sorted((rule, *re.findall(r"flags/([\w/-]+)", inputs)) for rule, inputs in jobs)
    assert [job for job in flags if len(job) > 1] == [
        ("convert", *(f"data/coded/part-{part}" for part in range(3))),
        *[("convert_part", "data/coded/fetched")] * 3,
        ("train", "pi05/fetched"),
    ]


@pytest.mark.long
def test_a_fetched_dataset_converts_without_the_hub(remote_project, tmp_path):
    with serving() as hub:
        hub.publish(remote_project.source)
        shutil.rmtree(remote_project.source)
        environment = hub_environment(hub, tmp_path)
        flag = "results/.cache/flags/data/coded/fetched"
        output = remote_project.run("snakemake", "--cores=1", flag, env=environment)
        assert rules_in(output) == {"fetch_dataset"}
        hub.requests.clear()
        remote_project.run("egopipe", "convert", "--dataset=coded", env=environment)
    assert hub.requests == []
    assert tuple(map(len, open_store(remote_project.root / "results/data/coded").episodes)) == LENGTHS


def test_fetched_weights_are_found_offline(remote_project, tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors").write_bytes(b"the weights")
    remote_project.edit("runs.pi05.model.weights", "lab/demo")
    remote_project.edit("runs.pi05.model.tokenizer", "bytes")
    with serving() as hub:
        hub.publish(tmp_path / "model")
        files = hub.url + "/datasets/{repo_id}/resolve/{revision}/{filename}"  # it serves only a dataset
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        assert remote_project.call("fetch", "--run", "pi05") == 0

        hub.requests.clear()
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert locate("lab/demo", ["model.safetensors"], "model.weights").read_bytes() == b"the weights"
    assert hub.requests == []


def workflow(overrides, remote_exec):
    given = SimpleNamespace(configfiles=[], config=overrides)
    return SimpleNamespace(config_settings=given, configfiles=[], config={}, remote_exec=remote_exec)


def test_a_cluster_job_has_the_submitted_config_and_stays_offline(remote_project, monkeypatch):
    monkeypatch.chdir(remote_project.root)
    monkeypatch.setattr(os, "environ", {})
    submitted = Pipeline(workflow({"runs": {"pi05": {"train": {"steps": "7"}}}}, remote_exec=False))
    assert "HF_HUB_OFFLINE" not in os.environ

    remote_project.edit("runs.pi05.train.lr", 0.5)
    assert Pipeline(workflow({}, remote_exec=True)).config == submitted.config
    assert os.environ["HF_HUB_OFFLINE"] == "1"
