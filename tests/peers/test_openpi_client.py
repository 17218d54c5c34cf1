"""The real openpi-client, in its own environment, against `egopipe serve`."""

import itertools
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from egopipe import load_policy, open_store
from egopipe.cli import main
from egopipe.policy.model_file import read_model_file
from tests.support.models import make_robot, random_noise, random_observation, write_model
from tests.support.serving import OPENPI_PYTHON, server_process, through_openpi_client

pytestmark = [
    pytest.mark.peer,
    pytest.mark.skipif(not OPENPI_PYTHON.exists(), reason="EGOPIPE_OPENPI_PYTHON names no interpreter"),
]

CLIENTS, KEY = 8, "s3cret"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The policy, the process and its URL."""
    robot = make_robot(cameras=dict.fromkeys(make_robot().cameras, (168, 224)))
    file = write_model(tmp_path_factory.mktemp("served") / "model.ckpt", [robot], sampling_steps=1)
    options = f"--api-key={KEY}", "--max-message-mb=1", "--device=cpu", "--threads=1"
    with server_process(file, *options, stderr=subprocess.DEVNULL) as (process, url):
        yield load_policy(file, device="cpu"), process, url


def resident_megabytes(process):
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1000


def test_a_held_out_episode_of_real_recordings_gets_load_policys_actions(recordings, tmp_path):
    settings = [
        f"datasets.g1.source={recordings / 'g1_v30'}",
        "datasets.g1.episodes.include=[0, 1]",
        "datasets.g1.actions.delta=0-13",
        "runs.pi05.model.sampling_steps=2",
        "runs.pi05.train.steps=3",
        "runs.pi05.train.batch_size=2",
    ]
    with pytest.raises(SystemExit, match="0"):
        main(["train", "pi05", "--dataset=g1", f"--results={tmp_path}", *(f"--set={s}" for s in settings)])
    file = tmp_path / "pi05/model.ckpt"
    (held_out,) = read_model_file(file).provenance["held_out_episodes"]["g1"]
    (episode,) = (each for each in open_store(tmp_path / "data/g1").episodes if each.id == held_out)
    frames = episode.frames("cam_high", range(len(episode)))
    observations = [
        {"state": state, "images": {"cam_high": frame}, "prompt": episode.tasks[0]}
        for state, frame in zip(episode.state, frames, strict=True)
    ]

    # After three steps on one episode, the model's actions are wild enough to be refused.
    with server_process(file, "--seed=7", "--device=cpu", "--threads=1", "--no-strict") as (_, url):
        (answers,) = through_openpi_client(url, observations, letterbox=224)

    policy = load_policy(file, device="cpu", seed=7)
    expected = [policy.infer(observation)["actions"] for observation in observations]
    assert np.shape(expected) == (len(episode), 50, 26)
    np.testing.assert_allclose([answer["actions"] for answer in answers], expected, atol=1e-5)


def test_the_broker_steps_through_a_chunk(served):
    policy, _, url = served
    observation, noise = random_observation(policy.robot), random_noise(policy.noise_shape)
    request = observation | {"noise": noise}
    (steps,) = through_openpi_client(url, [request], [[0] * 6], api_key=KEY, broker_steps=6)
    expected = policy.infer(observation, noise)["actions"]
    np.testing.assert_allclose([step["actions"] for step in steps], expected, atol=1e-5)


def test_a_wrong_key_is_turned_away(served):
    with pytest.raises(AssertionError, match="HTTP 401"):
        through_openpi_client(served[2], [{}], api_key="guess")


def test_eight_clients_and_a_thousand_requests_lose_no_reply_and_leave_memory_flat(served):
    policy, process, url = served
    cases = []  # each request, with its actions or the words of its error
    for seed in range(13):
        observation, noise = random_observation(policy.robot, seed), random_noise(policy.noise_shape, seed)
        cases.append((observation | {"noise": noise}, policy.infer(observation, noise)["actions"]))
    cases[::4] = [
        (observation | {"state": np.full(14, np.nan)}, "NaN"),
        (observation | {"state": np.zeros(3)}, "shape (3,)"),
        (observation | {"images": {"side": np.zeros((3, 9, 9))}}, "no camera 'side'"),
        (observation | {"images": {"cam_high": np.zeros((720, 960, 3), np.uint8)}}, "the limit is 1"),
    ]
    numbers = itertools.cycle(range(len(cases)))

    def send(count):
        orders = [[next(numbers) for _ in range(count // CLIENTS)] for _ in range(CLIENTS)]
        answers = through_openpi_client(url, [request for request, _ in cases], orders, api_key=KEY)
        for number, answer in zip(itertools.chain(*orders), itertools.chain(*answers), strict=True):
            expected = cases[number][1]
            if isinstance(expected, str):
                assert expected in answer["error"]
            else:
                np.testing.assert_allclose(answer["actions"], expected, atol=1e-5)

    send(200)
    settled = resident_megabytes(process)
    send(1000)
    print(f"Resident: {settled:.0f} MB before and {resident_megabytes(process):.0f} MB after.")
    assert resident_megabytes(process) - settled < 25  # the requests add up to 500 MB
