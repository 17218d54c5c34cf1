import json
import zlib

import numpy as np
import pytest

import egopipe
from tests.support.lerobot import edit_features, write_lerobot


def result_of(project, run):
    return json.loads((project.root / "results" / run / "eval.json").read_text())


def test_the_error_is_that_of_the_served_policy_and_a_repeat_computes_nothing(project, capsys):
    assert project.call("evaluate", "--run", "pi05") == 0
    result, results = result_of(project, "pi05"), project.root / "results"
    entry = result["datasets"]["coded"]

    policy, errors = egopipe.load_policy(results / "pi05/model.ckpt"), []
    for episode in egopipe.open_store(results / "data/coded").episodes:
        for frame in range(len(episode)) if episode.id in entry["episodes"] else ():
            images = {camera: episode.frames(camera, [frame])[0] for camera in episode.cameras}
            observation = {"state": episode.state[frame], "images": images, "prompt": episode.tasks[0]}
            noise = np.random.default_rng([0, zlib.crc32(episode.id.encode()), frame])
            actions = policy.infer(observation, noise.standard_normal(policy.noise_shape))["actions"]
            recorded = episode.action[frame : frame + 4]
            errors += list(abs(actions[: len(recorded)] - recorded))
    assert entry["errors"]["policy"]["per_joint"] == pytest.approx(np.mean(errors, axis=0), rel=1e-4)
    assert list(entry["reliance"]) == ["images", "state", "instruction"]
    assert (result["format_version"], result["beats_hold_still"]) == (1, False)
    page = (results / "pi05/eval.html").read_text()
    assert page.count(' src="data:image/svg+xml') == 2 == page.count(" src=")
    for text in page, capsys.readouterr().out, result["summary"]:
        assert "does not beat holding still" in text

    done = project.finished_work()
    assert project.call("evaluate", "--run", "pi05") == 0
    assert project.finished_work() == done
    assert "does not beat holding still" in capsys.readouterr().out


def test_nothing_held_out_is_refused_before_training(project, capsys):
    project.edit("runs.hpt.norm_stats", "results/data/coded/norm_stats.json")
    assert project.call("evaluate", "--run", "hpt", "--set", "datasets.coded.holdout=0") == 2
    assert "datasets.coded.holdout is 0" in capsys.readouterr().err
    assert not (project.root / "results/hpt").exists()


@pytest.mark.slow
def test_a_co_trained_run_is_trained_first_and_evaluated_on_each_dataset(project, capsys):
    names = ["<b>x</b>", "[red]$\\frac$", "関節"]
    source = write_lerobot(project.root / "recordings/other", (6, 5, 6), cameras=("top",))
    edit_features(source, {"action": {"dtype": "float32", "shape": [3], "names": names}})
    project.edit("datasets.other", {"source": str(source), "actions": {"horizon": 4}})
    whole = write_lerobot(project.root / "recordings/whole", {20: 6, 21: 5}, cameras=("top",))
    project.edit("datasets.whole", {"source": str(whole), "actions": {"horizon": 4}, "holdout": 0})
    project.edit("runs.hpt.datasets", ["coded", "other", "whole"])
    project.edit("runs.hpt.norm_stats", "results/data/coded/norm_stats.json")

    assert project.call("evaluate", "--run", "hpt") == 0
    printed, result = capsys.readouterr(), result_of(project, "hpt")
    assert "train hpt: not built yet" in printed.err
    assert (list(result["datasets"]), result["not_evaluated"]) == (["coded", "other"], ["whole"])
    assert all(name in printed.out for name in names)
    assert "&lt;b&gt;x" in (project.root / "results/hpt/eval.html").read_text()

    assert project.call("evaluate", "--run", "hpt", "--dataset", "other") == 0
    assert list(result_of(project, "hpt")["datasets"]) == ["other"]


@pytest.mark.gpu
def test_a_gpu_gives_the_errors_of_the_cpu(project):
    errors = []
    for device, samples in ("cpu", 100), ("cuda", 101):  # all frames both times, under two fingerprints
        settings = [f"--set=runs.pi05.train.device={device}", f"--set=runs.pi05.evaluate.samples={samples}"]
        assert project.call("evaluate", "--run", "pi05", *settings) == 0
        errors.append(result_of(project, "pi05")["datasets"]["coded"]["errors"]["policy"]["mean"])
    assert errors[1] == pytest.approx(errors[0], rel=0.05)
