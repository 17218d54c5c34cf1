"""Each command that can use a GPU, from the command line and with its worker processes."""

import json
import warnings

import numpy as np
import pytest

from egopipe.commands.doctor import cases as device_cases
from egopipe.stages.compare.trials import Trials
from egopipe.stages.improve.attempts import StoreRecorder
from egopipe.training.trainer import Trainer
from tests import null_gpu
from tests.support.motions import following, wave, write_motions
from tests.support.projects import SMALL, Project
from tests.support.rollouts import TOY, add_toy_env
from tests.support.serving import ask, client, server_process

MODELS = {
    "compact": SMALL["model"],
    "hpt": {"name": "hpt", "size": "tiny"},
    "pi05": {"name": "pi05", "size": "tiny"},
}
RUN = {
    "datasets": "d",
    "train": {"steps": 3, "batch_size": 4, "eval_samples": 4, "snapshot_every": 2},
    "evaluate": {"samples": 4},
    "rollout": TOY | {"cameras": {"top": "render"}, "options": {"width": 16}, "episodes": 4, "batch": 2},
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("commands"))
    episodes = [following(wave(seed, 12, 2)) for seed in range(4)]
    write_motions(project.root / "source", episodes, ["x", "y"], cameras=("top",))
    add_toy_env(project.root)
    config = {
        "datasets": {"d": {"source": "source", "task": "swirl", "true_fps": 10, "actions": {"horizon": 4}}},
        "runs": {name: RUN | {"model": model} for name, model in MODELS.items()},
        "abtests": {"t": {"run": "compact", "b": {"train.lr": 0.001}, "seeds": 2, "metric": "score"}},
        "sweeps": {"s": {"run": "hpt", "grid": {"train.lr": [0.001, 0.002]}}},
    }
    attempts = {
        "init_from": "results/compact/model.ckpt",
        "improve": RUN["rollout"] | {"episodes": 20, "seed": 500},
    }
    config["runs"]["better"] = config["runs"]["compact"] | attempts
    project.config.parent.mkdir()
    project.config.write_text(json.dumps(config))
    return project


@pytest.fixture(autouse=True)
def two_workers(monkeypatch):
    monkeypatch.setattr("egopipe.stages.rollout.step.usable_cores", lambda: 2)


def on_the_device(project, *arguments):
    """Run a command, and check that it used the device and that no fast path gave way."""
    said = []
    counts = null_gpu.counted(lambda: said.append(project.say(*arguments)))
    assert counts["graphs"] > 0
    assert "the plain one takes over" not in said[0] and "run eagerly" not in said[0]
    return said[0]


def result(project, file):
    return json.loads((project.root / "results" / file).read_text())


@pytest.mark.parametrize("run", MODELS)
def test_a_model_trains_and_is_evaluated_shown_and_rolled_out_by_several_workers(project, run):
    for command in "train", "evaluate", "rollout":
        on_the_device(project, command, f"--run={run}")
    on_the_device(project, "show", "--dataset=d", f"--run={run}")
    played = result(project, f"{run}/rollout.json")
    assert (played["provenance"]["device"], len(played["episodes"])) == ("cuda:0", 4)


def test_a_model_file_is_evaluated_rolled_out_compared_and_served(project):
    project.say("train", "--run=compact")
    model = project.root / "results/compact/model.ckpt"
    on_the_device(project, "evaluate", "--run=compact", "--snapshots")
    on_the_device(project, "evaluate", f"--checkpoint={model}", "--dataset=d")
    options = [f"--set={key}={json.dumps(value)}" for key, value in RUN["rollout"].items()]
    on_the_device(
        project, "rollout", f"--checkpoint={model}", "--out=played", f"--env={TOY['env']}", *options
    )
    pair = (model, project.root / "results/compact/snapshots/step-2.ckpt")
    on_the_device(project, "compare", *pair, "--out=scored")
    on_the_device(project, "compare", *pair, "--out=compared", f"--env={TOY['env']}", *options)
    with server_process(model, "--device=cuda", "--no-strict") as (_, url), client(url) as connection:
        image = np.full((*connection.metadata["image_sizes"]["top"], 3), 99, np.uint8)
        assert ask(connection, {"state": np.zeros(2), "images": {"top": image}})["actions"].shape == (4, 2)


def test_a_model_that_trained_on_the_device_is_exported(project):
    project.say("export", "--run=pi05", "--format=openpi", "--nonstandard", "--out=exported")
    assert (project.root / "exported/model.safetensors").is_file()


def test_a_policy_learns_from_its_attempts_with_a_value_model(project, monkeypatch):
    commit = StoreRecorder.commit  # a policy of zeros never succeeds, and a value model needs both outcomes
    monkeypatch.setattr(
        StoreRecorder, "commit", lambda self, each, _: commit(self, each, each.start.seed % 2 == 0)
    )
    project.say("train", "--run=compact")
    said = on_the_device(project, "improve", "--run=better")
    assert "the value model explains" in said and "step graphs" in said
    assert (project.root / "results/better/improve.html").is_file()


def test_an_ab_test_is_judged_by_a_simulator(project):
    on_the_device(project, "abtest", "--name=t")
    assert (project.root / "results/abtests/t/report.html").is_file()


def test_a_sweep_trains_and_rolls_out_in_child_processes(project, monkeypatch, capfd):
    monkeypatch.setattr(Trials, "trials_at_once", lambda *_: 2)
    assert project.call("sweep", "--name=s") == 0
    assert capfd.readouterr().err.count("Training on null sm_90") == 2
    played = [json.loads(each.read_text()) for each in project.root.glob("results/sweeps/s/*/*/rollout.json")]
    assert [each["provenance"]["device"] for each in played] == ["cuda:0"] * 2


def test_the_doctor_prints_no_warning_of_a_library_among_its_results(project, monkeypatch, caplog):
    from torch._inductor.utils import log

    def advising(*arguments):
        warnings.warn("Online softmax is disabled", stacklevel=1)
        log.warning("Not enough SMs")
        return backward(*arguments)

    backward, cases = Trainer.backward, device_cases.cases(has_bfloat16=True, can_compile=False)[:1]
    monkeypatch.setattr(Trainer, "backward", advising)
    monkeypatch.setattr(device_cases, "cases", lambda *_: cases)
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    with warnings.catch_warnings(record=True, action="always") as shown:
        assert "a difference of 1 in the loss" in project.say("doctor", "--gpu", status=1)
    assert "Online softmax is disabled" not in [str(each.message) for each in shown]
    assert "Not enough SMs" not in caplog.messages
