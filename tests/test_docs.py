"""The docs' links, configs and commands."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest

from egopipe.commands.init import init_project
from egopipe.config.layers import Layer, file_layer
from egopipe.config.loading import validated
from egopipe.config.yaml_text import parse_yaml
from tests.support.files import ROOT
from tests.support.lerobot import edit_tables, write_lerobot
from tests.support.projects import SMALL, Project
from tests.support.training import largest_difference, weights

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CHANGELOG = ROOT / "CHANGELOG.md"
EXPERIMENTS = ROOT / "docs/experiments.md"
PYTHON_API = ROOT / "docs/python-api.md"  # tests/data/loaders/test_docs.py runs its examples
PEOPLE = ROOT / "docs/people.md"  # test_people_page.py follows it

# The other make targets and test_install.py run these; and no test may listen beyond loopback.
NOT_RUN = re.compile(r"make |pip |source |export |egopipe serve .*--host")
SHORT_RUN = {"train.steps": 2, "train.batch_size": 4, "train.eval_samples": 4, "evaluate.samples": 4}
SHORT_PROFILE = {"profile.variants": [], "profile.warmup": 1, "profile.steps": 1, "profile.traced_steps": 1}


def blocks(page, *languages):
    return re.findall(rf"^```({'|'.join(languages)})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, CHANGELOG]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            if not linked.exists() or (anchor and anchor not in anchors(linked)):
                broken.append(f"{page.name}: {target}#{anchor}")
    assert broken == []


def test_the_code_names_only_pages_that_exist():
    folders = ("egopipe", "benchmarks", "workflow", "config", "profiles", "client", "lerobot_plugin", "tests")
    files = [
        path
        for name in folders
        for suffix in ("py", "yaml", "smk")
        for path in ROOT.glob(f"{name}/**/*.{suffix}")
    ]
    named = {(file, page) for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named
    assert sorted(f"{file}: {page}" for file, page in named if not (ROOT / page).exists()) == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def config_examples(page):
    examples = (parse_yaml(text, page.name) for _, text in blocks(page, "yaml"))
    return [example for example in examples if example.keys() <= {"datasets", "runs", "abtests", "sweeps"}]


def test_config_examples_are_valid():
    default = [file_layer(ROOT / "config/config.yaml")]
    examples = [
        Layer(page.name, example) for page in PAGES if page != PEOPLE for example in config_examples(page)
    ]
    assert len([validated([*default, example]) for example in examples]) > 5


def shorten(project):
    for run in parse_yaml(project.config.read_text(), "config.yaml")["runs"]:
        for key, value in (SHORT_RUN | SHORT_PROFILE).items():
            project.edit(f"runs.{run}.{key}", value)


def to_14_joints(columns):
    for name in ("observation.state", "action"):
        columns[name] = [np.resize(row, 14) / 10 for row in columns[name]]


def lay_out_examples(folder):
    """The files that the docs' placeholders name."""
    edit_tables(write_lerobot(folder / "path/to/recordings", (9, 8, 7), cameras=("cam_high",)), to_14_joints)


def run_command(project, command):
    """Returns the project that the next command runs in."""
    program, *arguments = shlex.split(command, comments=True)
    if program == "cd":
        inner = Project(project.root / arguments[0])
        lay_out_examples(inner.root)
        shorten(inner)
        return inner
    if program == "snakemake":
        on_a_cluster = "slurm" in command or "full.yaml" in command
        project.run("snakemake", *arguments, *(["--dry-run"] if on_a_cluster else []))
    elif arguments[0] == "serve":
        with project.start("egopipe", *arguments, "--port", 0) as server:
            assert any(line.startswith("Ready on") for line in server.stdout), command
    else:
        assert (program, project.call(*arguments)) == ("egopipe", 0), command
    return project


@pytest.mark.slow
def test_commands_and_python_examples_run(tmp_path):
    """As written, in a new project whose runs are cut to two steps."""
    init_project(tmp_path, None)
    home = Project(tmp_path)
    lay_out_examples(tmp_path)
    shorten(home)
    home.snakemake()

    for page in (page for page in PAGES if page not in (EXPERIMENTS, PYTHON_API, PEOPLE)):
        project = home
        for language, text in blocks(page, "sh", "python"):
            if language == "sh":
                for command in re.split(r"\n| && ", text.replace("\\\n", "")):
                    if command and not command.startswith("#") and not NOT_RUN.match(command):
                        project = run_command(project, command)
            elif not re.search("from (lerobot|openpi_client|egopipe_client)", text):  # other tests run those
                with chdir(project.root):
                    exec(f"import egopipe\n{text}", {})


@pytest.mark.long
def test_the_documented_ab_test_runs(project):
    """As written, with one seed and three steps."""
    example = next(example for example in config_examples(EXPERIMENTS) if "abtests" in example)
    project.edit("abtests", example["abtests"])
    project.edit("abtests.faster_lr.seeds", 1)
    project.edit("abtests.faster_lr.both", {"train.steps": 3})
    (commands,) = (text for _, text in blocks(EXPERIMENTS, "text") if "egopipe abtest" in text)
    for command in commands.splitlines():
        run_command(project, command)
    result = json.loads((project.root / "results/abtests/faster_lr/result.json").read_text())
    assert result["differences"] == {"train.lr": {"a": 1e-3, "b": 3e-3}}
    assert (project.root / "all.zip").exists()


@pytest.mark.long
def test_the_week_of_experiments_runs(tmp_path):
    """As written, with a smaller model and a tenth of the steps."""
    project = Project(tmp_path / "project")
    init_project(project.root, None)
    project.config.write_text(blocks(EXPERIMENTS, "yaml")[0][1])
    project.edit("runs.arm.model", SMALL["model"])
    for key, value in {"steps": 40, "warmup_steps": 5, "batch_size": 8, "eval_samples": 8}.items():
        project.edit(f"runs.arm.train.{key}", value)
    write_lerobot(project.root / "recordings/monday", (9, 8, 7, 9))
    write_lerobot(project.root / "recordings/tuesday", {7: 9, 8: 8})
    script = "".join(text for _, text in blocks(EXPERIMENTS, "sh"))
    script = re.sub(r"(steps=|every=|step-)(\d+)0\b", r"\1\2", script)
    before, serve, after = re.split(r"^(egopipe serve .*)$", script, flags=re.MULTILINE)

    def shell(commands):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        ended = subprocess.run(
            ["bash", "-ec", f"exec 2>&1\n{commands}"],
            cwd=project.root,
            env=os.environ | {"PATH": path},
            stdout=subprocess.PIPE,
            text=True,
            check=False,
        )
        assert ended.returncode == 0, ended.stdout
        return ended.stdout

    printed = shell(before)
    assert "Nothing to be done" in printed
    assert "first 32 steps" in printed and "results/sweeps/rates/" in printed
    run_command(project, serve)
    shell(after)

    by_step = json.loads((project.root / "results/arm/by-step/eval.json").read_text())
    assert by_step["steps"] == [40, 60, 80, 100]
    (judged,) = project.root.glob("results/data/tuesday/evaluations/*/eval.json")
    assert json.loads(judged.read_text())["datasets"]["tuesday"]["episodes"] == ["7", "8"]
    first, again = (
        weights(folder / "results/arm/model.ckpt") for folder in (project.root, tmp_path / "empty")
    )
    assert largest_difference(first, again) == 0
