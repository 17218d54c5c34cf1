"""Parallel jobs on one machine each get GPUs of their own and a fair share of the cores."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest

from egopipe.base.gpus import CLAIM_VARIABLE, visible_gpus
from egopipe.base.machine import usable_cores
from tests.support.projects import MODEL, Project

# Holds its GPUs until its input ends. With an argument, a child claims one of them first.
HOLDER = f"""
import os, subprocess, sys
from egopipe.base.gpus import claimed_gpus
with claimed_gpus():
    if sys.argv[1:]:
        child = [sys.executable, "-c", sys.argv[1]]
        subprocess.run(child, env=os.environ | {{"{CLAIM_VARIABLE}": "1"}}, input=b"", timeout=60)
    print(os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def claim(tmp_path):
    with ExitStack() as running:

        def start(count, visible, *arguments, **env):
            env |= {"CUDA_VISIBLE_DEVICES": visible, CLAIM_VARIABLE: str(count), "TMPDIR": str(tmp_path)}
            process = subprocess.Popen(
                [sys.executable, "-c", HOLDER, *arguments],
                env=os.environ | env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            running.enter_context(process)
            running.callback(process.kill)
            return process

        yield start


def said(process):
    return process.stdout.readline().strip()


def test_each_job_gets_its_own_gpu_and_a_killed_job_frees_it(claim):
    names = ["GPU-a", "MIG-b/1/0", "7"]
    jobs = [claim(1, ",".join(names)) for _ in names]
    held = [said(job) for job in jobs]
    assert sorted(held) == sorted(names)

    late = claim(1, ",".join(names))
    assert said(late) == "Waiting for 1 free GPU."
    jobs[1].kill()
    assert said(late) == held[1]


def test_a_job_that_wants_every_gpu_waits_and_holds_none_meanwhile(claim):
    first = claim(1, "a,b")
    assert said(first) == "a"
    whole = claim(2, "b,a")
    assert said(whole) == "Waiting for 2 free GPUs."
    second = claim(1, "a,b")
    assert "b" in (said(second) for _ in range(2))
    first.kill()
    second.kill()
    assert said(whole) == "b,a"


def test_a_holders_child_claims_among_its_gpus(claim):
    holder = claim(2, "a,b,c", HOLDER)
    assert [said(holder), said(holder)] == ["a", "a,b"]


def test_two_slurm_jobs_may_both_call_their_gpu_0(claim):
    jobs = [claim(1, "0", SLURM_JOB_ID=job) for job in "12"]
    assert [said(job) for job in jobs] == ["0", "0"]


@pytest.mark.parametrize(("named", "gpus"), [("", []), ("-1", []), ("NoDevFiles", []), ("2, 0", ["2", "0"])])
def test_only_visible_gpus_count(monkeypatch, named, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", named)
    assert visible_gpus() == gpus


def trainings(project, *arguments, visible):
    """For each run: the GPUs that its job claims, its ranks and its threads."""
    output = project.run(
        "snakemake", "all", "--dry-run", "--printshellcmds", *arguments, env={"CUDA_VISIBLE_DEVICES": visible}
    )
    pattern = rf"exec (?:env {CLAIM_VARIABLE}=(\d+) )?.* train --run=(\w+) --devices=(\d+) --threads=(\d+)"
    found = re.findall(pattern, output)
    return {run: (int(gpus or 0), int(ranks), int(threads)) for gpus, run, ranks, threads in found}


@pytest.mark.long
def test_jobs_share_the_cores_that_exist_by_their_gpus(tmp_path):
    project, cores = Project.create(tmp_path), usable_cores()
    project.edit("runs.hpt.train.device", "cpu")
    promised, half = f"--cores={8 * cores}", max(1, cores // 2)
    assert trainings(project, promised, visible="a,b") == {"pi05": (1, 1, half), "hpt": (0, 1, half)}
    assert trainings(project, promised, "--set-resources=train:gpu=2", visible="a,b")["pi05"] == (2, 2, cores)


def test_a_stated_number_of_gpus_counts_where_none_is_visible(tmp_path):
    found = trainings(Project.create(tmp_path), "--cores=1", "--resources=gpu=64", visible="")
    assert found["pi05"] == (1, 1, 1)


def test_gpus_in_gres_are_asked_for_once_and_each_gets_a_rank(tmp_path):
    resources = ("train:gres=gpu:h100:4", "train:cpus_per_gpu=3", "normstats:gres=scratch:2")
    arguments = ("--dry-run", "--printshellcmds", "--cores=1", "--resources=gpu=64", "--set-resources")
    output = Project.create(tmp_path).run("snakemake", MODEL, *arguments, *resources)
    asked = dict(re.findall(r"^rule (\w+):.*?resources: (.*?)$", output, re.MULTILINE | re.DOTALL))
    assert {"gres=gpu:h100:4", "gpu=0", "cpus_per_task=12"} <= set(asked["train"].split(", "))
    assert "cpus_per_task" not in asked["normstats"]
    assert re.search(rf"{CLAIM_VARIABLE}=4 .* train --run=pi05 --devices=4 ", output)
