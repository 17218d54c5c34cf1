"""`rollout --record`, against a plain loop over the same environment."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest

from egopipe import InputError, load_policy
from egopipe.cli import main
from egopipe.config.rollout import RolloutSettings
from egopipe.stages.rollout.step import record_attempts
from tests.support.converting import convert, refusal_of
from tests.support.rollouts import TOY, plain_episode, see_toy, toy_robot, write_toy_model


def roll_out(capsys, *arguments, status=0):
    sets = [f"--set={key}={json.dumps(value)}" for key, value in TOY.items() if key != "env"]
    with pytest.raises(SystemExit) as exited:
        main(["rollout", "--checkpoint=model.ckpt", f"--env={TOY['env']}", "--threads=1", *sets, *arguments])
    printed = "".join(capsys.readouterr())
    assert exited.value.code == status, printed
    return printed


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def plain(seed, marked=False, **options):
    """Return an episode's observations, actions, rewards and infos."""
    seen = []

    def see(*given):
        seen.append(see_toy(*given))
        return seen[-1]

    env = gymnasium.make("Swirl-v0", disable_env_checker=True, marked=marked)
    return seen, *plain_episode(load_policy("model.ckpt", seed=seed), env, seed, see, **options)


def test_the_dataset_holds_what_a_plain_loop_sees_and_does(capsys):
    robot = toy_robot(recorded={}, state_names=["x", "y"])
    write_toy_model(Path("model.ckpt"), robot, steering=False)  # these random weights win only some episodes
    roll_out(capsys, "--out=out", "--record=attempts", "--delay=2")
    result = json.loads(Path("out/rollout.json").read_text())
    store = convert(Path("attempts").absolute())
    assert store.manifest.state_names == ("x", "y")
    assert {each["success"] for each in result["episodes"]} == {True, False}
    for episode, entry in zip(store.episodes, result["episodes"], strict=True):
        seen, actions, rewards, infos = plain(entry["seed"], delay=2)
        assert (episode.fps, episode.succeeded, episode.is_attempt) == (10, entry["success"], True)
        np.testing.assert_array_equal(episode.action, actions)
        np.testing.assert_array_equal(episode.state, np.float32([each["state"] for each in seen]))
        np.testing.assert_array_equal(episode.frames("front"), [each["images"]["front"] for each in seen])
        np.testing.assert_array_equal(episode.marks["reward"], np.float32(rewards))
        assert episode.marks["success"].tolist() == [info["is_success"] for info in infos]

    before = contents("attempts")
    capsys.readouterr()
    assert "runs now" not in roll_out(capsys, "--out=out", "--record=attempts", "--delay=2")
    assert "left alone" in roll_out(capsys, "--record=attempts", "--seed=7", status=2)
    assert contents("attempts") == before


def test_frames_and_state_are_those_that_the_models_dataset_stores():
    intake = {
        "names": {"front": "eye"},
        "crops": {"eye": {"edges": [0, 0, 0.5, 0.75], "whole": [8, 8]}},
        "views": {"eye": [0, "horizontal"]},
        "state_width": 2,
        "state_kept": [1],
    }
    robot = toy_robot(recorded={}, cameras={"eye": (6, 4)}, state_dim=1, intake=intake)
    model = write_toy_model(Path("model.ckpt"), robot)
    settings = RolloutSettings(**TOY | {"episodes": 1, "options": {"says": "nothing", "marked": True}})
    record_attempts(model, settings, Path("attempts"), "cpu", 1)
    source, flipped = Path("attempts").absolute(), {"flip_cameras": {"eye": "horizontal"}}
    (episode,), (seen, *_) = convert(source, flipped).episodes, plain(40, marked=True)
    np.testing.assert_array_equal(
        episode.frames("eye"), [each["images"]["front"][:6, :3:-1] for each in seen]
    )
    np.testing.assert_array_equal(episode.state, np.float32([each["state"][1:] for each in seen]))
    assert episode.succeeded is None  # since the environment does not say

    # The crop is not taken twice, and a model that trains on them takes it from a robot's whole frames.
    for stated in None, [0, 0, 0.5, 0.75]:
        store = convert(source, flipped | {"images.crop": stated})
        assert store.episodes[0].frames("eye").shape[1:3] == (6, 4)
        assert store.manifest.about["crops"] == intake["crops"]
    assert "images.crop" in refusal_of(source, flipped | {"images.crop": [0, 0, 0.5, 0.5]})
    assert "flip_cameras" in refusal_of(source)

    # Beside whole frames, under the settings of the model's own dataset
    as_sent = replace(robot, cameras={"eye": (8, 8)}, intake=intake | {"crops": {}, "views": {}})
    record_attempts(write_toy_model(Path("other.ckpt"), as_sent), settings, Path("whole"), "cpu", 1)
    both = flipped | {"source": [str(source.with_name("whole")), str(source)]}
    assert "images.crop" in refusal_of(source, both)
    merged = convert(source, both | {"images.crop": [0, 0, 0.5, 0.75]})
    np.testing.assert_array_equal(*(each.frames("eye")[0] for each in merged.episodes))


@pytest.mark.slow
def test_a_recording_that_was_cut_short_starts_again(monkeypatch):
    model, settings = write_toy_model(Path("model.ckpt")), RolloutSettings(**TOY)
    move = Path.replace

    def dies_before_the_list(path, target):
        if "episodes" in Path(target).parts:
            raise KeyboardInterrupt
        return move(path, target)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Path, "replace", dies_before_the_list)
        patched.setattr(shutil, "rmtree", lambda *_, **__: None)
        record_attempts(model, settings, Path("attempts"), "cpu", 1)
    record_attempts(model, settings.model_copy(update={"episodes": 2}), Path("attempts"), "cpu", 1)
    assert len(list(Path("attempts/videos").rglob("*.mp4"))) == 2
    assert len(pq.read_table("attempts/data")) == len(plain(40)[1]) + len(plain(41)[1])
    assert not list(Path("attempts").glob(".*/partial-*"))


def test_what_cannot_be_recorded_is_refused_before_anything_is_written(capsys):
    model = write_toy_model(Path("model.ckpt"))
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    assert "left alone" in roll_out(capsys, "--record=mine", status=2)
    assert "is a file" in roll_out(capsys, "--record=mine/notes.txt", status=2)
    assert "of its own" in roll_out(capsys, "--record=new", "--out=new", status=2)
    assert "--record" in roll_out(capsys, "--expert", "--out=new", status=2)
    assert "--out" in roll_out(capsys, "--expert", "--record=new", "--out=other", status=2)
    with pytest.raises(InputError, match="no expert"):
        record_attempts(model, RolloutSettings(**TOY), Path("new"), expert=True)
    assert contents("mine") == {Path("mine/notes.txt"): b"mine"} and not Path("new").exists()
