"""UMI, and people beside robots, from their recordings to a model."""

import json

import numpy as np
import pytest

from egopipe import load_policy
from tests.support.poses import somewhere, write_eva, write_person, write_umi
from tests.support.projects import CONFIG, SMALL, Project
from tests.support.training import make_trainer

pytestmark = pytest.mark.long


def project_with(root, datasets, run):
    project = Project(root)
    project.config.parent.mkdir()
    project.config.write_text(json.dumps({"datasets": datasets, "runs": {"r": run}}))
    return project


def test_umi_trains_on_the_same_batches_wherever_the_tags_lay(tmp_path):
    write_umi(tmp_path / "here", [20] * 3, arms=2)
    write_umi(tmp_path / "there", [20] * 3, arms=2, world=somewhere)
    umi = {"source": "here", "actions": {"convention": "relative_pose", "horizon": 4, "stride": 3}}
    project, batches = project_with(tmp_path, {"d": umi}, SMALL | {"datasets": "d"}), []
    for source in ("here", "there"):
        project.edit("datasets.d.source", source)
        (micro_batches,) = make_trainer(project, run="r").inputs(0, 1)
        batches.append(micro_batches[0][0])
    np.testing.assert_allclose(*(each.actions for each in batches), atol=2e-3)
    np.testing.assert_allclose(*(each.observation.state for each in batches), atol=2e-3)

    assert "camera0_rgb (wrist)" in project.say("train", "r")
    project.say("evaluate", "--run", "r")
    assert '"robot1_angle"' in (tmp_path / "results/r/eval.json").read_text()
    project.say("show", "--dataset", "d", "--run", "r")
    policy = load_policy(tmp_path / "results/r/model.ckpt")
    assert policy.guard.recorded["targets"] == [*range(14)] and policy.robot.rate == pytest.approx(19.98)


def test_a_robot_and_a_person_who_look_alike_to_their_cameras_share_a_head(tmp_path):
    cameras = {"left": somewhere(1), "right": somewhere(2)}
    extrinsics = {side: each.tolist() for side, each in cameras.items()}
    for number in range(2):
        write_person(tmp_path / f"human/{number}.zarr", number, 12, head=somewhere(3 + number))
        write_eva(tmp_path / f"robot/{number}.zarr", number, 12, cameras, extrinsics=extrinsics)
    chunks, slots = {"window": 4, "horizon": 6}, [0, 1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 12]
    datasets = {
        "human": {"source": "human", "actions": chunks | {"convention": "egocentric"}},
        "robot": {"source": "robot", "actions": {"horizon": 6}},
    }
    model = {"name": "hpt", "size": "tiny", "heads": "shared", "action_slots": {"human": slots}}
    run = CONFIG["runs"]["hpt"] | {"datasets": ["human", "robot"], "model": model}
    project = project_with(tmp_path, datasets, run)
    assert "left_yaw with left.qw" in project.say("train", "r", status=2)

    project.edit("datasets.robot.actions", chunks | {"convention": "camera_frame", "extrinsics": extrinsics})
    assert "shared head" not in project.say("train", "r")
    human, robot = (
        load_policy(tmp_path / "results/r/model.ckpt", dataset=name).robot.stats.actions for name in datasets
    )
    assert robot.width == 14
    for figure, values in human.statistics.items():
        np.testing.assert_allclose(robot.statistics[figure][slots], values, atol=1e-4)
    project.say("evaluate", "--run", "r")
    assert '"right_gripper"' in (tmp_path / "results/r/eval.json").read_text()
