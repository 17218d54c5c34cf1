"""No episode changes sides, and no score counts one that the model has seen."""

import json
import shutil

import h5py
import numpy as np
import pytest
import torch

from egopipe import load_policy, open_store
from egopipe.config.loading import load_config
from egopipe.data.split import held_out_ids
from egopipe.policy.model_file import read_model_file
from egopipe.stages.convert.split import split_of
from egopipe.stages.table import open_dag
from egopipe.stages.train.joint_order import BY_NAME
from tests.support.converting import convert, dag_for, stop_of
from tests.support.motions import following, mirrored, wave, write_demos, write_motions
from tests.support.projects import SMALL, Project
from tests.support.training import stop

JOINTS = ["hip", "knee", "ankle"]


def motions(seeds, idle=0, frames=40):
    episodes = []
    for seed in seeds:
        positions = wave(seed, frames + seed % 5, 3)
        episodes.append(following(np.vstack([positions[:1]] * idle + [positions])))
    return episodes


def record(path, episodes):
    if path.suffix != ".hdf5":
        return write_motions(path, episodes, JOINTS, cameras=("top",))
    return write_demos(path, [{"obs/joint_pos": state, "actions": action} for state, action in episodes])


def held_out(results, source, **settings):
    """The held-out episodes, each known by its last action's direction, which none of the edits changes."""
    store = convert(source[0] if isinstance(source, list) else source, settings | where(source), results)
    with dag_for("", results, settings | where(source)) as dag:
        ids = split_of(dag, "d").held_out
    return {last_row(each.action) for each in store.episodes if each.id in ids}


def where(source):
    return {"source": [*map(str, source)] if isinstance(source, list) else str(source), "holdout": 0.3}


def last_row(action):
    return tuple(np.round(action[-1] / np.linalg.norm(action[-1]), 3).tolist())


@pytest.mark.parametrize("suffix", ["", ".hdf5"])
def test_episodes_keep_their_sides_when_merged_renamed_trimmed_and_rescaled(tmp_path, suffix):
    first, results = motions(range(12), idle=6), tmp_path / "results"
    monday = record(tmp_path / f"monday{suffix}", first)
    tuesday = record(tmp_path / f"tuesday{suffix}", motions(range(20, 26)))
    own = {last_row(action) for _, action in first}
    before = held_out(results, monday)
    assert 0 < len(before) < 12

    assert held_out(results, [monday, tuesday]) & own == before
    degrees = [{"episodes": ["*"], "factor": 57.3}]
    assert held_out(results, [monday, tuesday], rescale=degrees) & own == before
    renamed = monday.rename(tmp_path / f"week1{suffix}")
    assert held_out(results, [tuesday, renamed], trim_idle=True) & own == before


@pytest.mark.parametrize("mobile", [False, True])
def test_alohas_mirror_episodes_lie_beside_their_originals_which_keep_their_sides(tmp_path, mobile):
    (tmp_path / "aloha").mkdir()
    for number in range(12):
        (state, action), base = following(wave(number, 41, 14)), wave(number + 50, 40, 2)
        mirror = mirrored(state), mirrored(action), base * np.float32([1, -1])
        for name, arrays in {"episode": (state, action, base), "mirror_episode": mirror}.items():
            with h5py.File(tmp_path / f"aloha/{name}_{number}.hdf5", "w") as file:
                file["observations/qpos"], file["action"] = arrays[:2]
                if mobile:
                    file["base_action"] = arrays[2]
    assert not stop_of(tmp_path / "aloha", {"holdout": 0.3})
    with dag_for(tmp_path / "aloha", tmp_path / "results", {"holdout": 0.3}) as dag:
        split = split_of(dag, "d")
    originals = held_out_ids([f"episode_{number}" for number in range(12)], 0.3)
    mirrors = {f"mirror_{each}" for each in originals}
    assert split.held_out == originals | mirrors and split.repeats(split.held_out) == mirrors


def as_release_two(results):
    """Take out what this release adds to a store: the split's files, and its fact in the receipts."""
    shutil.rmtree(results / "data/d/splits")
    for file in [results / "data/d/.convert.json", *results.glob("data/d/history/*/receipt.json")]:
        receipt = json.loads(file.read_text())
        receipt["facts"].pop("split", None)
        file.write_text(json.dumps(receipt))


@pytest.mark.parametrize("leaks", [False, True])
def test_an_old_store_keeps_its_split_unless_it_leaks(tmp_path, leaks):
    episodes, results = motions(range(12)), tmp_path / "results"
    old = held_out_ids([*map(str, range(12))], 0.3)
    copied, trained = min(old), min({*map(str, range(12))} - old)
    if leaks:
        episodes[int(trained)] = episodes[int(copied)]
    source = record(tmp_path / "monday", episodes)
    held_out(results, source)
    as_release_two(results)

    with dag_for("", results, where(source)) as dag:
        assert split_of(dag, "d").held_out == (old - {copied} if leaks else old)
        assert (len(dag.step("normstats", "d").recipe.inputs) == 2) == leaks
    as_release_two(results)
    merged = held_out(results, [source, record(tmp_path / "tuesday", motions([30]))])
    expected = {last_row(episodes[int(each)][1]) for each in old if not (leaks and each == copied)}
    assert merged - {last_row(motions([30])[0][1])} == expected


@pytest.fixture
def project(tmp_path, no_report):
    """A model that trained on monday, as start.ckpt."""
    project = Project(tmp_path)
    project.config.parent.mkdir()
    record(tmp_path / "monday", motions(range(8), idle=6))
    record(tmp_path / "tuesday", motions(range(20, 24)))
    dataset = {"source": "monday", "actions": {"horizon": 4}, "holdout": 0.3, "accept": ["idle_start"]}
    run = SMALL | {"datasets": "d", "norm_stats": "stats.json", "evaluate": {"samples": 40}}
    project.config.write_text(json.dumps({"datasets": {"d": dataset, "e": dataset}, "runs": {"r": run}}))
    figures = {"mean": [0] * 3, "std": [1] * 3, "q01": [-1] * 3, "q99": [1] * 3}
    (tmp_path / "stats.json").write_text(json.dumps({"norm_stats": {"state": figures, "actions": figures}}))
    project.edit("runs.r.train.steps", 2)
    project.say("train", "--run=r")
    shutil.copy(tmp_path / "results/r/model.ckpt", tmp_path / "start.ckpt")
    return project


def scored(project, file="results/r/eval.json"):
    return json.loads((project.root / file).read_text())["datasets"]["e"]["episodes"]


def trained_on(project):
    provenance = torch.load(project.root / "start.ckpt", weights_only=True)["provenance"]
    return {f"monday/{each}" for each in provenance["datasets"]["d"]["trained_on"]}


@pytest.mark.parametrize("release", ["0.2", "today"])
def test_no_score_counts_what_the_start_trained_on(project, release, monkeypatch):
    if release == "0.2":
        stored = torch.load(project.root / "start.ckpt", weights_only=True)
        del stored["provenance"]["episode_signatures"]
        torch.save(stored, project.root / "start.ckpt")
    seen = trained_on(project)
    unseen = {*(f"monday/{n}" for n in range(8)), *(f"tuesday/{n}" for n in range(4))} - seen
    project.edit("datasets.e.source", ["monday", "tuesday"])
    project.edit("datasets.e.trim_idle", True)
    project.say("evaluate", "--checkpoint=start.ckpt", "--dataset=e", "--out=out")
    assert set(scored(project, "out/eval.json")) == unseen

    project.edit("runs.r.datasets", "e")
    project.edit("runs.r.init_from", "start.ckpt")
    project.edit("datasets.e.episodes.holdout", sorted(seen))
    assert "init_from" in project.say("evaluate", "--run=r", status=2)
    project.edit("datasets.e.episodes.holdout", [*sorted(seen), "tuesday/1"])
    project.say("evaluate", "--run=r")
    assert scored(project) == ["tuesday/1"]
    provenance = torch.load(project.root / "results/r/model.ckpt", weights_only=True)["provenance"]
    assert provenance["held_out_episodes"] == {"e": ["tuesday/1"]}  # the held-out loss reads these
    monkeypatch.chdir(project.root)
    assert open_dag(load_config()).step("evaluate", "r").is_current()

    # The new model has seen all but one episode, some of them only through its start.
    project.say("evaluate", "--checkpoint=results/r/model.ckpt", "--dataset=e", "--out=again")
    assert scored(project, "again/eval.json") == ["tuesday/1"]
    project.say("show", "--run=r", "--dataset=e", f"--episode={min(seen)}", "--out=page.html")
    assert "fps, held out" not in (project.root / "page.html").read_text()


def test_no_score_counts_what_the_export_in_model_weights_trained_on(project):
    project.edit("runs.r.model", {"name": "pi05", "size": "tiny"})
    project.edit("runs.r.datasets", "d")
    project.say("export", "--run=r", "--format=openpi", "--nonstandard", "--out=first")
    seen = sorted(trained_on(project))[0]
    project.edit("runs.r.model.weights", "first")
    project.edit("runs.r.model.tokenizer", "bytes")
    project.edit("runs.r.datasets", "e")
    project.edit("datasets.e.source", ["monday", "tuesday"])
    project.edit("datasets.e.episodes.holdout", [seen, "tuesday/1"])
    project.say("evaluate", "--run=r")
    assert scored(project) == ["tuesday/1"]
    project.say("evaluate", "--checkpoint=results/r/model.ckpt", "--dataset=e", "--out=again")
    assert scored(project, "again/eval.json") == ["tuesday/1"]


def test_another_dataset_of_the_run_may_not_train_on_a_scored_episode(project):
    project.edit("datasets.d.holdout", 0)
    project.edit("datasets.e.source", ["monday", "tuesday"])
    project.edit("datasets.e.episodes.holdout", ["monday/2", "tuesday/2"])
    project.edit("runs.r.datasets", ["d", "e"])
    project.say("evaluate", "--run=r")
    assert scored(project) == ["tuesday/2"]


def test_no_score_counts_a_mirror_of_a_seen_episode_or_two_twins(project, monkeypatch):
    seen = motions(range(8), idle=6)[int(min(trained_on(project)).removeprefix("monday/"))]
    new, other, third = motions([40, 41, 42])
    cut = tuple(rows[3:] for rows in other)
    record(
        project.root / "friday",
        [tuple(map(mirrored, seen)), new, tuple(map(mirrored, new)), cut, other, third],
    )
    project.edit("datasets.e.source", "friday")
    project.say("evaluate", "--checkpoint=start.ckpt", "--dataset=e", "--out=out")
    assert scored(project, "out/eval.json") == ["1", "4", "5"]

    project.edit("runs.r.datasets", "e")
    project.edit("datasets.e.episodes.holdout", ["1-4"])
    assert "leaves out 2, 3" in project.say("evaluate", "--run=r")
    assert scored(project) == ["1", "4"]
    monkeypatch.chdir(project.root)
    for holdout, has_repeats in (["1-4"], True), (["5"], False):  # only a result that changes is stale
        project.edit("datasets.e.episodes.holdout", holdout)
        dag = open_dag(load_config())
        repeats = ["repeat" in str(dag.step(stage, "r").recipe.inputs) for stage in ("train", "evaluate")]
        assert repeats == [False, has_repeats]


@pytest.mark.parametrize("start", ["init_from", "an export"])
def test_joints_in_another_order_than_the_starts_are_matched_by_name(project, start):
    """A fine-tuning on shuffled joints must give the model that one on the start's order gives."""
    if start == "an export":
        project.edit("runs.r.model", {"name": "pi05", "size": "tiny", "tokenizer": "bytes"})
        project.say("export", "--run=r", "--format=openpi", "--nonstandard", "--out=first")
    project.edit(
        *{"init_from": ("runs.r.init_from", "start.ckpt")}.get(start, ("runs.r.model.weights", "first"))
    )
    project.edit("runs.r.datasets", "e")
    image, state, chunks = np.full((32, 64, 3), 99, np.uint8), np.float32([0.1, -0.5, 0.9]), []
    for in_state, in_action in ([0, 1, 2], [0, 1, 2]), ([1, 2, 0], [2, 0, 1]):
        project.edit("datasets.e.state", [JOINTS[n] for n in in_state])
        project.edit("datasets.e.action", [JOINTS[n] for n in in_action])
        project.say("train", "--run=r")
        policy = load_policy(project.root / "results/r/model.ckpt")
        prompt = policy.robot.tasks[0]
        chunk = policy.infer({"state": state, "images": {"top": image}, "prompt": prompt})["actions"]
        chunks.append(chunk[:, np.argsort(in_action)])
    np.testing.assert_allclose(*chunks, atol=1e-5)
    if start == "an export":
        refusal = project.say("export", "--run=r", "--format=openpi", "--nonstandard", "--out=next", status=2)
        assert "order of its start" in refusal
        (project.root / "first/egopipe_episodes.json").unlink()  # as in release 0.2
        assert "maybe_seen" in project.say("evaluate", "--run=r", status=2)


def test_a_stopped_fine_tuning_keeps_the_order_of_its_joints(project, mishaps):
    project.edit("runs.r.init_from", "start.ckpt")
    project.edit("runs.r.datasets", "e")
    project.edit("datasets.e.action", ["ankle", "hip", "knee"])
    project.edit("runs.r.train.steps", 4)
    mishaps[2] = stop
    project.say("train", "--run=r", status=1)
    file = project.root / "results/r/snapshots/step-2.ckpt"
    project.say("snapshot", "--run=r")
    assert read_model_file(file).robots[0].joint_order == {"action": [1, 2, 0]}

    (record,) = (each for each in project.root.glob("results/r/**/*.json") if BY_NAME in each.read_text())
    today = record.read_text()
    record.write_text(today.replace(BY_NAME, "unused"))  # as release 0.2 began it, by position
    assert "--force" in project.say("train", "--run=r", status=2)
    record.write_text(today)
    project.say("train", "--run=r")


def test_a_model_that_does_not_list_its_episodes_gets_no_score_until_the_config_vouches(project):
    stored = torch.load(project.root / "start.ckpt", weights_only=True)
    del stored["provenance"]["episode_signatures"], stored["provenance"]["datasets"]  # as in release 0.1
    torch.save(stored, project.root / "start.ckpt")
    project.say("evaluate", "--checkpoint=start.ckpt", "--dataset=d", "--out=own")
    own = json.loads((project.root / "own/eval.json").read_text())["datasets"]["d"]["episodes"]
    assert own == stored["provenance"]["held_out_episodes"]["d"]

    project.edit("datasets.e.source", "tuesday")
    project.edit("runs.r.datasets", "e")
    project.edit("runs.r.init_from", "start.ckpt")
    commands = [("--checkpoint=start.ckpt", "--dataset=e", "--out=out"), ("--run=r",)]
    for options in commands:
        assert "accept: [maybe_seen]" in project.say("evaluate", *options, status=2)
    project.say("train", "--run=r")
    provenance = torch.load(project.root / "results/r/model.ckpt", weights_only=True)["provenance"]
    assert provenance["held_out_episodes"] == {"e": []}  # the held-out loss reads these
    project.edit("datasets.e.accept", ["maybe_seen"])
    for options in commands:
        project.say("evaluate", *options)
    assert len(scored(project, "out/eval.json")) == 4 and scored(project)


def test_a_change_shows_while_another_recording_is_gone(tmp_path):
    project = Project(tmp_path)
    project.config.parent.mkdir()
    project.config.write_text("datasets: {d: {source: [monday.hdf5, tuesday.hdf5]}}")
    record(tmp_path / "monday.hdf5", motions(range(2)))
    record(tmp_path / "tuesday.hdf5", motions(range(2, 4)))
    project.say("convert", "--dataset=d")
    (tmp_path / "monday.hdf5").rename(tmp_path / "archived")
    project.say("convert", "--dataset=d")
    record(tmp_path / "tuesday.hdf5", motions(range(2, 5)))
    assert "monday.hdf5 does not exist" in project.say("convert", "--dataset=d", status=2)
    (tmp_path / "archived").rename(tmp_path / "monday.hdf5")
    project.say("convert", "--dataset=d")
    assert len(open_store(tmp_path / "results/data/d").episodes) == 5
