"""Learning from attempts: in rounds on the toy suite, and from a recorded folder."""

import json
import shutil
from collections import Counter
from contextlib import chdir

import numpy as np
import pytest

from egopipe import Setup, load_policy, open_store
from egopipe.config.loading import load_config
from egopipe.plan.steps import ensure_needs
from egopipe.policy.model_file import read_model_file
from egopipe.stages.improve.attempts import StoreRecorder
from egopipe.stages.table import open_dag
from egopipe.stages.train.run import training_sets
from tests.support.projects import SMALL, Project, rules_in
from tests.support.training import crash

PLAYED = {"env": "rail", "tasks": "left", "execute": 4, "batch": 1}
BASE = SMALL | {
    "datasets": "rail",
    "train": {"steps": 30, "batch_size": 8, "eval_samples": 4, "warmup_steps": 2},
}
CONFIG = {
    "datasets": {"rail": {"source": "sim:rail?tasks=left&episodes=8", "actions": {"horizon": 4}}},
    "runs": {
        "base": BASE,
        "better": BASE
        | {
            "init_from": "results/base/model.ckpt",
            "improve": PLAYED | {"rounds": 2, "episodes": 10, "seed": 500},
            "rollout": PLAYED | {"episodes": 4},
        },
    },
}


@pytest.fixture
def project(plugin, tmp_path):
    made = Project(tmp_path / "project")
    made.root.mkdir()
    assert made.call("init") == 0
    made.config.write_text(json.dumps(CONFIG))
    return made


def read(project, name):
    return json.loads((project.root / "results" / name).read_text())


def stored_attempts(project, number):
    (folder,) = project.root.glob(f"results/better/round-{number}/history/*/attempts")
    return open_store(folder)


def training_set_of(project, run):
    with chdir(project.root):
        dag = open_dag(load_config([]), threads=1)
        ensure_needs(dag.step("train", run))
        (dataset,) = training_sets(dag, run)
    return dataset


def built_by(project, *command):
    before = project.finished_work()
    project.say(*command, "--threads=1")
    new = (
        project.root / folder / "receipt.json"
        for folder, _ in project.finished_work().items() - before.items()
    )
    return {f"{json.loads(file.read_text())['recipe']['stage']} {file.parents[2].name}" for file in new}


def assert_replays(episode, seed, policy=None):
    """Check an attempt against the environment, and its own chunks against the policy that made it."""
    from egopipe_toy.simulator import Rail, drive

    rail, by_expert = Rail(Setup("left")), episode.marks["intervention"]
    rail.reset(seed)
    for frame, action in enumerate(episode.action):
        assert episode.sample_starts[frame] == (frame % 2 == 0 or by_expert[frame])
        if episode.sample_starts[frame]:
            assert episode.state[frame] == pytest.approx(rail.read("place"))
            np.testing.assert_array_equal(episode.frames("eye", [frame])[0], rail.read("eye"))
        if policy and frame % 4 == 0:
            seen = {"state": rail.read("place"), "images": {"eye": rail.read("eye")}}
            assert action == pytest.approx(policy.infer(seen)["actions"][0], abs=1e-4)
        if by_expert[frame]:
            assert action.tolist() == drive(rail)
        succeeded = rail.step(action).success
    return succeeded


def succeeding(monkeypatch, counts):
    """Make the start, and then each round's model, succeed in so many of its ten attempts."""
    commit = StoreRecorder.commit

    def scripted(recorder, attempt, _):
        number, place = divmod(attempt.start.seed - 500, 10)
        commit(recorder, attempt, place < counts[number])

    monkeypatch.setattr(StoreRecorder, "commit", scripted)


def model_of(project, run):
    return (project.root / "results" / run / "model.ckpt").read_bytes()


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("improve.seed", 99_975, ["100000 to 100003", "improve.seed"]),
        ("init_from", None, ["improve", "init_from"]),
        ("improve.robot", "rial", ["improve.robot", "rail"]),
        ("improve", None, ["no `improve` section"]),
    ],
)
def test_mistakes_are_refused_before_any_work(project, key, value, words):
    project.edit(f"runs.better.{key}", value)
    printed = project.say("improve", "--run=better", status=2)
    assert all(word in printed for word in words), printed
    assert not project.finished_work()


def test_attempts_depend_on_the_code_behind_an_outside_model(project, monkeypatch):
    (project.root / "first.ckpt").write_bytes(b"weights")
    project.edit("runs.better.init_from", "first.ckpt")

    def fingerprint(code):
        monkeypatch.setattr("egopipe.stages.rollout.step.code_behind", lambda *_: {"own.py": code})
        with chdir(project.root):
            return open_dag(load_config([]), threads=1).step("attempts", "better/round-1").recipe.fingerprint

    assert fingerprint("before") == fingerprint("before") != fingerprint("after")


@pytest.mark.slow
@pytest.mark.setting(
    "runs.*.improve", "runs.*.improve.rounds", "runs.*.improve.episodes", "runs.*.improve.seed"
)
def test_each_round_learns_from_the_attempts_of_the_one_before_and_is_kept(project, monkeypatch):
    succeeding(monkeypatch, [1, 2, 3, 4])
    project.say("improve", "--run=better", "--threads=1")
    rounds = read(project, "better/improve.json")["rounds"]
    for number, start in ((1, "base"), (2, "better/round-1"), (3, "better/round-2")):
        episodes = stored_attempts(project, number).episodes
        for seed, episode in zip(range(490 + 10 * number, 500 + 10 * number), episodes, strict=True):
            assert_replays(
                episode, seed, load_policy(project.root / f"results/{start}/model.ckpt", seed=seed)
            )
        assert rounds[number - 1]["success_rate"] == np.mean([each.succeeded for each in episodes])
    tested = read(project, "better/improve.json")["test"]
    assert tested["success_rate"] == read(project, "better/rollout.json")["success_rate"]
    assert "improve.rounds" in project.say("train", "--run=better/round-3", status=2)
    dataset = training_set_of(project, "better")
    assert sum(each.is_attempt for each in dataset.training_episodes) == 20
    assert "stale" not in project.say("status")
    with monkeypatch.context() as patch, chdir(project.root):
        patch.setattr("egopipe.stages.train.step.CREDIT_VERSION", 0)
        dag = open_dag(load_config([]), threads=1)
        assert [dag.step("train", run).is_current() for run in ("base", "better/round-1")] == [True, False]

    assert "differ" not in read(project, "better/improve.json")["summary"]
    project.edit("runs.better.rollout.execute", 1)
    assert built_by(project, "improve", "--run=better") == {"rollout better", "improve better"}
    unlike = read(project, "better/improve.json")
    assert "differ in execute" in unlike["summary"] and unlike["mood"] == "open"
    used = ["--checkpoint=results/better/model.ckpt", "--env=rail", "--seed=529", "--out=out"]
    assert "500 to 529" in project.say("rollout", *used, status=2)

    two_rounds = model_of(project, "better")
    project.edit("runs.better.improve.rounds", 3)
    assert built_by(project, "train", "--run=better") == {"train round-3", "attempts round-4", "train better"}
    assert model_of(project, "better/round-2") == two_rounds != model_of(project, "better")
    assert not (project.root / "results/better/improve.html").exists()  # it showed the earlier model
    assert 'href="../index.html"' in (project.root / "results/better/report.html").read_text()
    project.edit("runs.better.train.lr", 1e-3)
    assert "attempts round-1" not in built_by(project, "train", "--run=better")
    project.say("clean", "--delete")
    assert len(stored_attempts(project, 2).episodes) == 10 and not built_by(project, "train", "--run=better")


@pytest.mark.slow
def test_a_worse_round_does_not_become_the_runs_model(project, monkeypatch):
    succeeding(monkeypatch, [4, 3, 4, 2])
    project.edit("runs.base.train.steps", 3)
    project.edit("runs.better.train.steps", 3)
    project.edit("runs.better.improve.max_steps", 8)
    for rounds, kept, run in ((1, 0, "base"), (3, 2, "better/round-2")):
        project.edit("runs.better.improve.rounds", rounds)
        assert "keeps" in project.say("improve", "--run=better", "--threads=1")
        assert model_of(project, "better") == model_of(project, run) != model_of(project, "better/round-1")
        result = read(project, "better/improve.json")
        assert result["kept"] == kept and (result["mood"] == "bad") == (not kept)
        assert "`" not in result["summary"] and "stale" not in project.say("status")
        assert "better" in project.say("runs")


@pytest.mark.long
def test_a_start_that_would_be_judged_unfairly_is_refused(project, monkeypatch):
    commit = StoreRecorder.commit
    succeeding(monkeypatch, [1, 2, 3, 4])
    played = {"env": "rail", "execute": 4, "batch": 1, "episodes": 10, "seed": 500, "max_steps": 8}
    short = BASE | {"train": BASE["train"] | {"steps": 3}}
    project.edit("runs.base", short)
    project.edit("runs.better", short | {"init_from": "results/base/model.ckpt", "improve": played})
    project.edit("runs.again", short | {"init_from": "results/better/model.ckpt", "improve": played})
    assert "improve.seed to 520" in project.say("train", "--run=again", "--threads=1", status=2)

    # Only the attempts that judge the second round would reach the seed 500.
    early = "train", "--run=again", "--threads=1", "--set=improve.rounds=2", "--set=improve.seed=471"
    assert "improve.seed to 520" in project.say(*early, status=2)
    assert not list(project.root.glob("results/again/**/*.zarr"))

    project.edit("runs.again.improve.seed", 520)
    project.edit("runs.again.datasets", "other")
    for key, source in (("tasks", "tasks=left,right"), ("options", "tasks=left&speed=0.05")):
        project.edit(
            "datasets.other", CONFIG["datasets"]["rail"] | {"source": f"sim:rail?{source}&episodes=4"}
        )
        assert f"improve.{key}" in project.say("train", "--run=again", "--threads=1", status=2)
    assert not list(project.root.glob("results/again/**/*.zarr"))
    project.edit("runs.again.improve.options", {"speed": 0.05})
    project.say("train", "--run=again", "--threads=1")

    # The last seed played is 499, and 0.06 is the default speed.
    monkeypatch.setattr(StoreRecorder, "commit", commit)
    project.edit("datasets.other.source", "sim:rail?tasks=left&speed=0.06&episodes=4")
    project.edit("runs.again.improve", played | {"seed": 480})
    project.say("train", "--run=again", "--threads=1")


@pytest.mark.slow
def test_corrections_without_outcomes_are_refused(project, monkeypatch):
    project.edit("runs.base.train.steps", 3)
    project.edit("runs.better.improve", PLAYED | {"rounds": 1, "episodes": 2, "max_steps": 8, "expert": True})
    commit = StoreRecorder.commit
    monkeypatch.setattr(StoreRecorder, "commit", lambda recorder, attempt, _: commit(recorder, attempt, None))
    assert "improve.success" in project.say("train", "--run=better", "--threads=1", status=2)
    assert not (project.root / "results/better/model.ckpt").exists()


@pytest.mark.long
@pytest.mark.setting("runs.*.improve.expert")
def test_corrections_survive_a_crash_and_snakemake_runs_the_rest(project, monkeypatch):
    project.edit("runs.base.train.steps", 3)
    project.edit("runs.better.improve.expert", True)
    project.edit("runs.better.improve.max_steps", 40)
    commit, calls = StoreRecorder.commit, iter(range(100))
    with monkeypatch.context() as patch:
        patch.setattr(StoreRecorder, "commit", lambda *given: commit(*given) if next(calls) < 4 else crash(0))
        project.say("train", "--run=better", "--threads=1", status=1)
    kept = {path: path.stat().st_mtime_ns for path in project.root.glob("results/better/**/*.zarr")}
    assert len(kept) == 4

    page = "results/better/improve.html"
    assert rules_in(project.snakemake(target=page)) >= {"attempts", "train", "rollout", "improve"}
    assert all(path.stat().st_mtime_ns == time for path, time in kept.items())
    episodes = stored_attempts(project, 1).episodes
    for seed, episode in enumerate(episodes, 500):
        assert assert_replays(episode, seed) == episode.succeeded
    helped = sum(each.marks["intervention"].any() for each in episodes)
    assert 0 < helped == read(project, "better/improve.json")["rounds"][0]["takeovers"]
    assert "corrections" in (project.root / "results/better/round-2/train.log").read_text()
    assert "Nothing to be done" in project.snakemake(target=page)
    shutil.rmtree(next(iter(kept)))
    assert "attempts" in rules_in(project.snakemake("--dry-run", target=page))


@pytest.mark.long
@pytest.mark.setting("datasets.*.weights")
def test_a_folder_of_attempts_joins_the_demonstrations(project):
    project.say("train", "--run=base", "--threads=1")
    played = ["--checkpoint=results/base/model.ckpt", "--env=rail", "--execute=2", "--set=max_steps=6"]
    project.say("rollout", *played, "--record=tried", "--episodes=30", "--seed=0", "--threads=1")
    dataset = CONFIG["datasets"]["rail"] | {"holdout": 0.3, "accept": ["frozen_camera"]}  # the cart is coarse
    project.edit("datasets.both", dataset | {"source": [dataset["source"], "tried"]})
    project.edit("runs.tuned", BASE | {"datasets": "both", "init_from": "results/base/model.ckpt"})
    assert "value model explains" in project.say("train", "--run=tuned", "--threads=1")
    before, after = (read_model_file(project.root / f"results/{run}/model.ckpt") for run in ("base", "tuned"))
    assert after.robots[0].stats.to_dict() == before.robots[0].stats.to_dict()
    unchanged = {name for name, each in before.state_dict.items() if each.equal(after.state_dict[name])}
    assert {name for name in before.state_dict if "running_" in name} <= unchanged < before.state_dict.keys()
    assert not any(each.startswith("tried/") for each in after.provenance["held_out_episodes"]["both"])
    assert "are attempts" in project.say("evaluate", "--run=tuned", status=2)  # `base` saw the others

    tested = ["--checkpoint=results/tuned/model.ckpt", "--env=rail", "--seed=29", "--out=out"]
    assert "0 to 29" in project.say("rollout", *tested, status=2)

    project.edit("datasets.alone", dataset | {"source": "tried"})
    project.edit("runs.alone", BASE | {"datasets": "alone", "init_from": "results/base/model.ckpt"})
    limit = before.robots[0].recorded["action_step"]
    alone = training_set_of(project, "alone").robot
    assert (alone.recorded["action_step"], alone.stats.to_dict()) == (limit, before.robots[0].stats.to_dict())
    project.edit("datasets.alone.attempts", False)
    project.edit("datasets.alone.accept", ["frozen_camera", "failed_episodes"])
    project.say("train", "--run=alone", "--threads=1")
    shown = read_model_file(project.root / "results/alone/model.ckpt")
    assert shown.robots[0].recorded["action_step"] != limit
    assert shown.provenance["attempted_seeds"] == [["rail", 0, 29]]

    def odds():
        dataset = training_set_of(project, "tuned")
        (batch,) = dataset.training_loader(dataset.training_ids, batch_size=8000, steps=1, cameras=())
        counts = Counter(dataset.store.episodes[number].is_attempt for number in batch["episode"])
        return counts[True] / counts[False]

    plain = odds()
    project.edit("datasets.both.weights", {"tried": 3})
    assert odds() / plain == pytest.approx(3, rel=0.15)
    assert built_by(project, "train", "--run=tuned") == {"train tuned"}
    project.edit("datasets.both.weights", {"tired": 3})
    assert "datasets.both.weights" in project.say("train", "--run=tuned", status=2)
