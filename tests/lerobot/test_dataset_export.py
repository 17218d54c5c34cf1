"""Stock LeRobot loads, trains on and edits what `export --dataset` writes."""

import json

import numpy as np
import pytest
import torch
from lerobot.datasets.dataset_tools import delete_episodes
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.utils.import_utils import get_safe_default_video_backend
from safetensors.numpy import load_file

from benchmarks.lerobot_step import logged_steps
from tests.support import rlds
from tests.support.coded import code, coded_state, read_code
from tests.support.exported_datasets import export_dataset
from tests.support.hub_projects import logged_in_hub
from tests.support.lerobot import TASKS, write_lerobot
from tests.support.lerobot_policies import SMALL

TOP = "observation.images.top"
SOURCES = {
    "copied, with B-frames": {"b_frames": 2, "gop": 4},
    "copied AV1 from a shared file": {"version": "v3.0", "codec": "libsvtav1"},
    "encoded at 29.97 Hz": {"image_format": "JPEG", "fps": 30_000 / 1001},
    "lossless": {"image_format": "PNG"},
}


def code_of(image):
    return read_code(image.permute(1, 2, 0).numpy() * 255)


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
@pytest.mark.parametrize("case", SOURCES)
def test_every_row_has_its_values_its_frames_and_its_task(tmp_path, case, backend):
    if backend == "torchcodec" != get_safe_default_video_backend():
        pytest.skip("torchcodec needs the system's FFmpeg")
    source = write_lerobot(
        tmp_path / "source", [6, 4, 7, 5], cameras=["top"], per_video_file=[4], **SOURCES[case]
    )
    export_dataset(tmp_path, source, episodes={"exclude": [1]})
    dataset = LeRobotDataset("local/out", tmp_path / "out", video_backend=backend)
    rows = [(episode, frame) for episode, length in ((0, 6), (2, 7), (3, 5)) for frame in range(length)]
    assert len(dataset) == len(rows)
    for index in np.random.default_rng(0).permutation(len(rows)).tolist():
        (episode, frame), item = rows[index], dataset[index]
        np.testing.assert_array_equal(item["observation.state"], coded_state(episode, [frame])[0])
        assert (code_of(item[TOP]), item["task"]) == (code(0, episode, frame), TASKS[episode % 2])


def test_real_videos_are_the_sources_to_the_pixel(tmp_path, recordings):
    export_dataset(tmp_path, recordings / "g1_v30", episodes={"include": [5]})
    theirs = LeRobotDataset("local/g1", recordings / "g1_v30", episodes=[5])
    ours = LeRobotDataset("local/out", tmp_path / "out")
    assert len(ours) == len(theirs)
    for index in (0, 101, len(ours) - 1):
        for key in ("observation.state", "action", *theirs.meta.video_keys):
            torch.testing.assert_close(ours[index][key], theirs[index][key], rtol=0, atol=0)


def test_lerobot_trains_with_quantiles_on_rlds_that_was_uploaded(tmp_path, tool, monkeypatch, capfd):
    with logged_in_hub(monkeypatch, tmp_path):
        source = rlds.write_numbered(tmp_path / "source")
        export_dataset(tmp_path, source, out="hf://datasets/lab/pick", fps=5)
        modes = {"VISUAL": "MEAN_STD", "STATE": "QUANTILES", "ACTION": "QUANTILES"}
        policy = SMALL["act"] | {"chunk_size": 2, "n_action_steps": 2, "normalization_mapping": modes}
        tool(
            "lerobot-train",
            "--dataset.repo_id=lab/pick",
            f"--dataset.root={tmp_path / 'download'}",
            *("--policy.type=act", "--policy.push_to_hub=false", "--policy.device=cpu"),
            *(f"--policy.{key}={json.dumps(value)}" for key, value in policy.items()),
            "--log_freq=1",
            *("--steps=1", "--batch_size=2", "--num_workers=0", f"--output_dir={tmp_path / 'trained'}"),
        )
    (seconds,) = logged_steps(capfd.readouterr().err)  # which the benchmark relies on
    assert seconds > 0
    (file,) = (tmp_path / "trained/checkpoints/last/pretrained_model").glob("policy_post*.safetensors")
    actions = np.concatenate([rlds.episode(*each)["steps/action"] for each in enumerate((3, 2, 4))])
    np.testing.assert_allclose(load_file(file)["action.q99"], np.quantile(actions, 0.99, axis=0), rtol=1e-6)


def test_lerobots_own_tool_deletes_an_episode_and_keeps_the_quantiles(tmp_path):
    export_dataset(tmp_path, write_lerobot(tmp_path / "source", cameras=["top"]))
    rest = delete_episodes(LeRobotDataset("local/out", tmp_path / "out"), [1], tmp_path / "rest")
    assert code_of(rest[5][TOP]) == code(0, 2, 0)
    assert [rest.meta.stats["action"][name][0] for name in ("q01", "q99")] == [0.5, 2.5]
