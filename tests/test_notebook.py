"""`egopipe.Project`, and a model in a file of the project."""

import json
import re
import shutil
import sys
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import egopipe
from egopipe.base.modules import project_modules
from egopipe.config import own_models
from egopipe.config.rollout import RolloutSettings
from egopipe.stages.rollout.step import of_checkpoint
from tests.support.files import ROOT
from tests.support.projects import SMALL, Project, rules_in
from tests.support.rollouts import add_toy_env
from tests.support.stand_ins import StandInProject

TOY = ROOT / "tests/plugin/egopipe_toy"
MODEL = "results/mine/model.ckpt"


@pytest.fixture
def own(project, tmp_path, monkeypatch):
    """The project, with a run `mine` whose model is in two files of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (folder := project.root / "code").mkdir()
    settings = (TOY / "model.py").read_text().replace("egopipe_toy.network", "my_network")
    (folder / "my_model.py").write_text(settings.replace('"toy"', '"mine"'))
    shutil.copy(TOY / "network.py", folder / "my_network.py")
    project.edit("models", ["code/my_model.py"])
    train = {"steps": 4, "batch_size": 4, "eval_samples": 4}
    run = {"datasets": "coded", "model": {"name": "mine"}, "train": train, "evaluate": {"samples": 8}}
    project.edit("runs.mine", run)
    yield project
    own_models.load([])


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def first_loss(project):
    return pd.read_csv(project.root / "results/mine/metrics.csv").loss.dropna().iloc[0]


@pytest.mark.setting("models")
def test_editing_an_own_model_makes_only_its_runs_stale_and_takes_effect(own):
    edit(network := own.root / "code/my_network.py", "[error.float()", "[1 * error.float()")
    own.say("train", "mine")
    before = first_loss(own)
    edit(network, "[1 * error", "[3 * error")
    stale = [line for line in own.say("status").splitlines() if "stale" in line]
    assert len(stale) == 1
    assert stale[0].startswith("train mine")
    assert "my_network.py changed" in stale[0]
    assert "another version" in own.say("describe", MODEL)
    own.say("train", "mine")
    assert first_loss(own) == pytest.approx(3 * before, rel=1e-4)

    own_models.load([])  # as in a new process
    assert "another version" not in own.say("describe", MODEL)


def test_editing_an_own_model_renews_what_was_computed_from_its_file(own):
    own.say("train", "mine")
    commands = {
        "scores/eval.json": ("evaluate", f"--checkpoint={MODEL}", "--dataset=coded", "--samples=4"),
        "pair/compare.json": ("compare", MODEL, MODEL, f"--source={own.source}"),
    }

    def summaries():
        for file, command in commands.items():
            own.say(*command, f"--out={Path(file).parent}")
        return [json.loads((own.root / file).read_text())["summary"] for file in commands]

    def rollout():
        own_models.load([])  # as in a new process, which reads no config for this
        with chdir(own.root):
            return of_checkpoint(Path(MODEL), RolloutSettings(env="pusht"), Path("r"), "cpu", 1).recipe

    before, played = summaries(), rollout()
    assert played == rollout()
    with (own.root / "code/my_network.py").open("a") as code:
        code.write("\nToy.sample_actions = lambda self, seen, *_, **__: 9 + self.predict(seen)\n")
    assert played != rollout()
    assert all(old != new for old, new in zip(before, summaries(), strict=True))


def test_a_models_code_is_what_it_names_beside_it_and_no_script_named_like_a_key(tmp_path):
    (tmp_path / "model.py").write_text('import_module("network"); {"train": {}}["train"]')
    for name in "network.py", "train.py":
        (tmp_path / name).touch()
    assert project_modules("model", tmp_path).keys() == {"model.py", "network.py"}


def test_a_strangers_model_runs_no_code_even_in_the_strangers_folder(own, tmp_path, monkeypatch):
    own.say("train", "mine")
    own_models.load([])
    theirs, mark = own.copy(tmp_path / "download"), tmp_path / "it ran"
    code = (theirs.root / "code/my_model.py").read_text() + f"\nopen({str(mark)!r}, 'w').close()\n"
    for name in ("code/my_model.py", "mine.py", "my_model.py", "results/mine/mine.py"):
        (theirs.root / name).write_text(code)
    assert "EGOPIPE_MODELS" in theirs.say("describe", MODEL, status=2)
    stored = torch.load(theirs.root / MODEL, weights_only=True)
    stored["settings"] |= {"models": ["mine.py"], "model": {"name": "mine.py"}}
    torch.save(stored | {"model_package": "mine"}, theirs.root / "other.ckpt")
    with chdir(theirs.root), pytest.raises(egopipe.InputError):
        egopipe.load_policy("other.ckpt")
    assert not mark.exists()

    monkeypatch.setenv("EGOPIPE_MODELS", str(theirs.root / "code/my_model.py"))
    theirs.say("describe", MODEL)
    assert mark.exists()
    monkeypatch.delenv("EGOPIPE_MODELS")


@pytest.mark.parametrize(
    ("name", "code", "cause"),
    [
        ("absent.py", None, "does not exist"),
        ("my-model.py", "", "Rename"),
        ("json.py", "", "another module"),
        ("empty.py", "", "defines no model"),
        ("broken.py", "\n1 / 0", "line 2"),
        ("unfinished.py", "def", "SyntaxError"),
        ("twin.py", (TOY / "model.py").read_text().replace('"toy"', '"compact"'), "has that name"),
    ],
)
def test_a_bad_file_of_models_is_explained(tmp_path, name, code, cause):
    if code is not None:
        (tmp_path / name).write_text(code)
    path = list(sys.path)
    said = Project(tmp_path).say("status", f"--set=models={name}", status=2)
    assert name in said
    assert cause in said
    own_models.load([])
    assert sys.path == path


@pytest.mark.long
def test_snakemake_trains_an_own_model_and_follows_its_code(own):
    assert rules_in(own.snakemake(target=MODEL)) == {"train"}
    assert not rules_in(own.snakemake("--dry-run", target=MODEL))
    edit(own.root / "code/my_model.py", '"lr": 0.01', '"lr": 1e-2')
    assert rules_in(own.snakemake("--dry-run", target=MODEL)) == {"train"}


@pytest.mark.slow
def test_a_project_gives_the_commands_results_and_errors(own, tmp_path):
    with pytest.raises(egopipe.InputError, match=r"config\.yaml"):
        egopipe.Project(tmp_path)
    with chdir(own.root / "code"):
        project = egopipe.Project()
    own.say("evaluate", "--run=mine")
    done = own.finished_work()

    errors = project.evaluate("mine")
    result = json.loads((own.root / "results/mine/eval.json").read_text())
    assert errors.attrs == result
    assert list(errors.episode) == result["datasets"]["coded"]["episodes"]
    assert list(errors.policy) == result["datasets"]["coded"]["errors"]["policy"]["per_episode"]
    assert project.train("mine").read_bytes() == (own.root / MODEL).read_bytes()
    assert own.finished_work() == done
    with pytest.raises(egopipe.InputError, match="Did you mean 'mine'"):
        project.train("mien")


@pytest.mark.long
def test_a_new_project_goes_from_recordings_to_an_export(project, tmp_path):
    with chdir(project.root):
        new = egopipe.Project.create(tmp_path / "new one", "recordings/coded")
    assert len(egopipe.open_store(new.convert("coded")).episodes) == 4
    assert new.runs().empty
    old = egopipe.Project(project.root)
    with chdir(tmp_path):
        assert old.export("pi05", "out") == tmp_path / "out"
    assert (tmp_path / "out/model.ckpt").is_file()


@pytest.mark.long
def test_settings_and_a_rollout(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        files = StandInProject(tmp_path / "project", patch)
    add_toy_env(files.root)
    wiring = {
        "env": "toy_env:Swirl-v0",
        "state": ["x", "y"],
        "cameras": {"top": "pixels/front"},
        "execute": 1,
    }
    train = {"steps": np.int64(2), "batch_size": 2, "eval_samples": 2, "lr": 1e-5}
    settings = {
        "datasets.d.fps": 10,
        "runs.base.train": train,
        "runs.base.rollout": wiring,
        "results": Path("a b"),
    }
    episodes = egopipe.Project(files.root, settings).rollout("base", episodes=3, seed=0)
    result = json.loads((files.root / "a b/base/rollout.json").read_text())
    assert list(episodes.seed) == [0, 1, 2]
    assert episodes.score.mean() == pytest.approx(result["score"])


@pytest.mark.long
def test_the_manuals_examples_run(small, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    page = (ROOT / "docs/python-api.md").read_text(encoding="utf-8")
    driving, model = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:2]
    arm = small.copy(tmp_path / "arm")
    (arm.root / "my_model.py").write_text(model)
    network = (TOY / "network.py").read_text().replace("class Toy", "class Linear")
    (arm.root / "my_network.py").write_text(
        network.replace("2 * (", "(").replace("(3, 4)", "(2, 3)").replace("dim=2", "dim=1")
    )
    arm.edit("models", ["my_model.py"])
    arm.edit("runs.compact", SMALL | {"model": {"name": "linear"}})
    with chdir(tmp_path):
        exec(driving, names := {})
    assert torch.load(names["model"], weights_only=True)["provenance"]["step"] == 20


@pytest.fixture
def kernel(tmp_path):
    """A Jupyter kernel in another folder than the project's."""
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(cwd=str(tmp_path), startup_timeout=180)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.long
def test_in_a_notebook_an_interrupted_training_resumes_and_edits_count(own, kernel):
    manager, client = kernel

    def cell(code, interrupt_at=None):
        printed = []

        def show(message):
            printed.append(message["content"].get("text", ""))

        if interrupt_at:
            client.execute(code, stop_on_error=False)  # or the kernel may drop the next cell
            deadline = time.monotonic() + 300
            while not any(own.root.glob(interrupt_at)):
                assert time.monotonic() < deadline
                time.sleep(0.02)
            manager.interrupt_kernel()
            return client.get_shell_msg(timeout=300)["content"]
        reply = client.execute_interactive(code, output_hook=show, timeout=600)["content"]
        assert reply["status"] == "ok", reply
        return "".join(printed)

    own.edit("runs.mine.train", {"steps": 2000, "batch_size": 4, "eval_samples": 4, "save_every": 200})
    cell(f"import egopipe; project = egopipe.Project({str(own.root)!r})")
    stopped = cell("project.train('mine')", interrupt_at="results/mine/history/*/checkpoints/step-*")
    assert stopped["ename"] == "KeyboardInterrupt"
    assert not (own.root / MODEL).exists()
    assert "resuming" in cell("first = project.train('mine')")

    own.edit("runs.mine.train.steps", 3)
    cell("assert project.metrics('mine').index.max() == 3")
    cell("assert sorted(project.runs().query('run == \"mine\"').step) == [3, 2000]")
    cell("assert first.exists() and first != project.train('mine')")
    cell("assert project.policy('mine').robot.name == 'coded'")
