"""`egopipe rollout --checkpoint`: its files, and the mistakes that it explains."""

import base64
import io
import json
from pathlib import Path

import av
import numpy as np
import pytest
from bs4 import BeautifulSoup
from scipy import stats

from egopipe import load_policy
from egopipe.cli import main
from tests.support.models import write_model
from tests.support.rollouts import TOY, plain_toy_episodes, see_toy, toy_robot


@pytest.fixture
def command(capsys):
    """Run the command on model.ckpt, with these keys of the section, and return all that it printed."""

    def run(*flags, status=0, env=TOY["env"], **keys):
        sets = [f"--set={key}={json.dumps(value)}" for key, value in (TOY | keys).items()]
        with pytest.raises(SystemExit) as exited:
            main(
                [
                    "rollout",
                    "--checkpoint=model.ckpt",
                    "--out=out",
                    "--threads=1",
                    "--env",
                    env,
                    *sets,
                    *flags,
                ]
            )
        printed = "".join(capsys.readouterr())
        assert exited.value.code == status, printed
        return printed

    write_model(Path("model.ckpt"), [toy_robot()], name="hpt")
    return run


def result():
    return json.loads(Path("out/rollout.json").read_text())


def page():
    return BeautifulSoup(Path("out/rollout.html").read_text(), "html.parser")


@pytest.mark.setting("runs.*.rollout.env")
def test_the_metrics_and_the_videos_are_those_of_a_plain_loop(command):
    printed = command("--episodes=7", "--delay=1")
    expected = plain_toy_episodes(lambda seed: load_policy("model.ckpt", seed=seed), range(40, 47), delay=1)
    scores, successes = [each["score"] for each in expected], sum(each["success"] for each in expected)
    assert result()["episodes"] == expected
    assert (result()["score"], result()["success_rate"]) == pytest.approx((np.mean(scores), successes / 7))
    wilson = stats.binomtest(successes, 7).proportion_ci(method="wilson")
    assert result()["success_interval"] == pytest.approx(list(wilson))
    assert f"the score is {np.mean(scores):.3f} (95% interval" in printed

    ranked = sorted(expected, key=lambda each: each["score"])
    for label, episode in (("worst", ranked[0]), ("typical", ranked[3]), ("best", ranked[6])):
        image = page().find(id=label)
        with av.open(io.BytesIO(base64.b64decode(image["src"].partition(",")[2]))) as video:
            frames = list(video.decode(video=0))
        assert [frame.time for frame in frames] == pytest.approx(np.arange(episode["steps"] + 1) / 10)
        assert f"seed {episode['seed']}," in image.parent.text
        start = 200 - 200 * np.random.default_rng(episode["seed"]).random(2)[[0, 1, 0]]
        assert frames[0].to_ndarray(format="rgb24")[4, 4] == pytest.approx(start, abs=8)
    assert "replay" not in page().text


@pytest.mark.setting("runs.*.rollout.robot", "runs.*.rollout.prompt")
def test_a_cotrained_pi05_gets_its_robot_and_prompt_and_no_neighbours(command):
    """Its prompts are padded to the batch's longest, so it has to run alone."""
    write_model(Path("model.ckpt"), [toy_robot(), toy_robot("other", tasks=["up", "down"])])
    assert "--robot" in command(status=2)
    assert "Name one in rollout.prompt" in command("--robot=other", status=2)
    command("--robot=other", prompt="down", batch=4, episodes=2, max_steps=4)
    assert result()["episodes"] == plain_toy_episodes(
        lambda seed: load_policy("model.ckpt", dataset="other", seed=seed),
        [40, 41],
        make={"max_episode_steps": 4},
        see=lambda *seen: see_toy(*seen) | {"prompt": "down"},
    )


@pytest.mark.setting("runs.*.rollout.fps")
def test_every_misfit_is_named_at_once(command):
    robot = toy_robot(state_dim=5, action_dim=3, fps=30, cameras={"front": (8, 8), "top": (8, 8)})
    write_model(Path("model.ckpt"), [robot], name="hpt")
    printed = command(env="toy_env:Endless-v0", options={"width": 16}, cameras={"tpo": "x"}, status=2)
    for fault in (
        "reads a state of 5, and x + y has 2",
        "pixels/front is 8 pixels high and 16 wide",
        "Nothing feeds the camera 'top'. Give its key in rollout.cameras, from: pixels/front, pixels/side",
        "names 'tpo', which the policy does not read. Did you mean 'top'?",
        "gives actions of 3, and the environment takes 2",
        "30 frames a second, and the environment takes 10",
        "Set rollout.max_steps",
    ):
        assert fault in printed
    assert "frames a second" not in command(fps=30, status=2)
    assert not Path("out/rollout.json").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env": "push-t"}, "Did you mean 'pusht'?"),
        ({"env": "absent_package:Task-v0"}, "No module named 'absent_package'"),
        ({"env": "CartPole-v1"}, "takes actions from Discrete(2)"),
        ({"state": None}, "rollout.state, from: x (1), y (1)."),
        ({"state": ["x", "z"]}, "names 'z', which the observation lacks"),
        ({"delay": 5}, "more than the 7 actions"),
        ({"excute": 5}, "Did you mean 'execute'?"),
        ({"options": {"colour": 1}}, "unexpected keyword argument 'colour'"),
        ({"options": {"fault": "raises"}}, "toy_env.py with RuntimeError: the arm fell off"),
        ({"options": {"fault": "dies"}}, "died with status 7"),
        ({"options": {"fault": "nan"}}, "a reward that is not finite in the episode with seed 40"),
    ],
)
def test_a_mistake_is_explained(command, keys, message):
    assert message in command(status=2, **keys)
    assert not Path("out/rollout.json").exists()


def test_a_success_that_never_comes_is_named_and_costs_no_result(command):
    assert "had 'won' in its info" in command(success="won")
    assert (result()["success_rate"], len(result()["episodes"])) == (None, 5)


def test_a_missing_simulator_is_named(command):
    Path("gym_pusht.py").write_text("import a_package_that_is_absent")
    printed = command(env="pusht", status=2)
    assert "needs the package a_package_that_is_absent" in printed
    assert "egopipe[sim]" in printed


def test_what_the_environment_leaves_open_is_said(command):
    printed = command(
        options={"says": "done", "fault": "unseeded"}, cameras={"front": "pixels/side"}, episodes=1
    )
    assert "reported no success or failure" in printed
    assert (result()["success_rate"], result()["score_interval"]) == (None, None)
    assert "The seed does not decide all" in page().text


@pytest.mark.parametrize("name", ["rollout.json", "rollout.html", "rollout.log"])
def test_a_file_of_the_user_is_left_alone(command, name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert f"{name} is not as" in command(status=2)
    assert {path.name: path.read_text() for path in Path("out").iterdir()} == {name: "mine"}


def test_a_result_is_computed_once_and_never_lost(command):
    assert "runs now" in command(episodes=1)
    first = result()
    assert "runs now" not in command(episodes=1)
    assert "it is forced" in command("--force", episodes=1)
    with Path("toy_env.py").open("a") as source:
        source.write("Swirl.metadata['render_modes'] = []\n")
    assert "the environment's toy_env.py changed" in command(episodes=1)
    assert page().find("video")  # from the policy's camera
    assert first in [json.loads(path.read_text()) for path in Path("out").glob("history/*/rollout.json")]
    Path("out/rollout.html").write_text("my notes")
    assert "left alone" in command(episodes=2, status=2)
