import gzip
import json
import time

import pytest
import torch

from egopipe.config.runs import ProfileSettings
from egopipe.stages.profile.measuring import Stepper, Variant, measure
from egopipe.training.feed import Feed
from egopipe.training.trainer import Trainer
from tests.support.training import make_trainer, options

SHORT = ("profile.warmup=1", "profile.steps=2", "profile.traced_steps=1", "profile.variants=[]")


def profile(project, *settings, status=0):
    assert project.call("profile", "--run", "hpt", *options("hpt", (*SHORT, *settings))) == status
    return json.loads((project.root / "results/hpt/profile.json").read_text())


@pytest.mark.long
@pytest.mark.setting("runs.*.profile.variants", "runs.*.profile.max_ops")
def test_a_cpu_profile_compares_variants_and_holds_a_budget(project, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    settings = ("train.device=cpu", "profile.variants=[per-image, compiled]", "profile.max_ops=100")
    result = profile(project, *settings, status=1)
    assert "profile.max_ops allows 100" in capsys.readouterr().err

    per_image, batched = result["variants"].values()
    assert (result["variant"], list(result["skipped_variants"])) == ("batched", ["compiled"])
    assert result["kernel_launches_per_step"] is None
    assert (
        per_image["phases"]["augmentation"]["ops_per_step"]
        > 3 * batched["phases"]["augmentation"]["ops_per_step"]
    )
    assert per_image["phases"]["forward"]["ops_per_step"] == batched["phases"]["forward"]["ops_per_step"]
    assert (batched["syncs_per_step"], per_image["syncs_per_step"] > 0) == (0, True)
    assert "torchvision" in per_image["sync_lines"][0]["line"]
    flops = {phase: figures["flops"] for phase, figures in result["phases"].items()}
    assert flops["backward"] / flops["forward"] == pytest.approx(2, abs=0.2)
    assert (
        f"{result['ops_per_step']:,.0f} operators" in (project.root / "results/hpt/profile.html").read_text()
    )


@pytest.mark.long
@pytest.mark.setting("runs.*.profile.warmup", "runs.*.profile.steps", "runs.*.profile.traced_steps")
def test_a_slow_loader_is_found_and_steps_are_timed_with_the_profiler_off(project, monkeypatch):
    profiled, real_step, real_feed = [], Trainer.step, Feed.training

    def step(*arguments):
        profiled.append(torch.autograd._profiler_enabled())
        return real_step(*arguments)

    def slow_feed(*arguments):
        for passes in real_feed(*arguments):
            time.sleep(0.3)
            yield passes

    monkeypatch.setattr(Trainer, "step", step)
    monkeypatch.setattr(Feed, "training", slow_feed)
    result = profile(project, "profile.warmup=2", "profile.steps=3", "profile.traced_steps=2")

    assert result["bound"] == "data"
    assert len(result["timed_steps_ms"]) == 3
    assert profiled == [False] * 5 + [True] * 3
    trace = json.loads(gzip.decompress((project.root / "results/hpt/profile.trace.json.gz").read_bytes()))
    assert (
        sum(
            event.get("cat") == "user_annotation" and event["name"] == "clip"
            for event in trace["traceEvents"]
        )
        == 2
    )


def test_variants_take_turns_so_that_a_machine_that_slows_down_cannot_misorder_them(
    project, monkeypatch, tmp_path
):
    trainer, taken = make_trainer(project, run="hpt"), []
    costs = {"slow": 1.3, "fast": 1.0}

    def drifting(steps, _):
        for _ in steps:
            taken.append({"step_s": costs[trainer.augmenter] * (1 + len(taken) / 80), "data_s": 0})
            yield taken[-1]

    monkeypatch.setattr(trainer, "timed", lambda *arguments: list(drifting(*arguments)))
    monkeypatch.setattr(Stepper, "counts", lambda *_: {})
    variants = {name: Variant(name, False, tmp_path) for name in costs}
    found = measure(trainer, variants, ProfileSettings(warmup=1, steps=40))
    assert found["slow"]["step_ms"] / found["fast"]["step_ms"] == pytest.approx(1.3, abs=0.06)


def test_a_launch_budget_is_refused_on_a_cpu(project, capsys):
    assert (
        project.call(
            "profile", "--run", "hpt", *options("hpt", ["train.device=cpu", "profile.max_launches=9"])
        )
        == 2
    )
    assert "cannot be checked on a CPU" in capsys.readouterr().err
