"""One role for each camera decides its place in the model, its augmentation and whether it may be missing."""

import pytest
import torch

from egopipe import InputError, load_policy
from egopipe.config.cameras import Cameras, camera_roles
from egopipe.config.datasets import DatasetConfig
from egopipe.config.legacy import roles_to_hash
from egopipe.config.runs import RunConfig
from egopipe.models.pi05.cameras import slots_of
from egopipe.models.pi05.settings import CameraSlots
from egopipe.policy.model_file import read_model_file
from tests.support.models import make_robot, random_observation, write_model
from tests.support.training import make_trainer, train

SWAPPED = {"top": "wrist", "wrist": "scene"}


def moved_cameras(project, run):
    """Those whose frames augmentation changes, when it only rotates."""
    colours = [f"augment.{key}=0" for key in ("brightness", "contrast", "saturation", "hue")]
    trainer = make_trainer(project, "augment.rotation=30", *colours, run=run)
    (micro_batches,) = trainer.inputs(0, 1)
    plain, shown = micro_batches[0][0].example(trainer.model.image_size).observation.images, {}
    trainer.model.register_forward_pre_hook(lambda _, given: shown.update(given[0][0].observation.images))
    trainer.backward(0, micro_batches)
    return trainer.model, {name for name in plain if not torch.allclose(plain[name], shown[name], atol=1e-5)}


@pytest.mark.setting("datasets.*.camera_roles")
@pytest.mark.parametrize(("roles", "scene", "wrist"), [({}, "top", "wrist"), (SWAPPED, "wrist", "top")])
def test_the_role_governs_slots_sharing_and_augmentation(project, capsys, roles, scene, wrist):
    project.edit("datasets.coded.camera_roles", roles)
    pi05, moved = moved_cameras(project, "pi05")
    assert (pi05.slots["coded"], moved) == ({"base": scene, "left_wrist": wrist}, {scene})
    assert f"{wrist} (wrist)" in capsys.readouterr().err
    hpt, moved = moved_cameras(project, "hpt")
    assert (hpt.wirings["coded"].camera_stems, moved) == ({scene: 0, wrist: 1}, {scene})


def test_a_new_role_retrains_without_converting_and_reaches_the_policy(project, capsys):
    file = project.root / "results/pi05/model.ckpt"
    (project.root / "before.ckpt").write_bytes(file.read_bytes())
    before = project.finished_work()
    project.edit("datasets.coded.camera_roles", {"top": "scene"})  # as its name suggests anyway
    train(project)
    assert project.finished_work() == before

    project.edit("datasets.coded.camera_roles", SWAPPED)
    train(project)
    new = {path.parts[1] for path, _ in project.finished_work().items() - before.items()}
    assert new == {"pi05"}
    policy = load_policy(file)
    observation = random_observation(policy.robot)
    images = observation["images"]
    assert policy.infer(observation | {"images": {"wrist": images["wrist"]}})["actions"].shape == (4, 3)
    with pytest.raises(InputError, match="lacks the camera 'wrist'"):
        policy.infer(observation | {"images": {"top": images["top"]}})

    make_trainer(project, "init_from=before.ckpt")
    assert "top fed the slot base in " in capsys.readouterr().err
    project.edit("datasets.coded.camera_roles", {"tpo": "wrist"})
    train(project, status=2)
    assert "camera_roles names 'tpo'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cameras", "run", "changed"),
    [
        (["top", "left_wrist"], {"model": {"name": "pi05"}}, False),
        (["top", "hand"], {"model": {"name": "pi05"}}, True),  # it used to be cropped
        (["top", "Wrist"], {"model": {"name": "pi05"}}, True),
        (["top", "hand"], {"model": {"name": "pi05"}, "augment": {"enabled": False}}, False),
        (["top", "hand"], {"model": {"name": "pi05"}, "augment": {"colour_only": ["hand"]}}, False),
        (["top", "hand"], {"model": {"name": "pi05", "cameras": {"base": "top"}}}, False),
        (["top", "hand"], {"model": {"name": "hpt"}}, False),
        (["gripper"], {"model": {"name": "hpt"}}, False),  # it has the first encoder either way
        (["hand", "top"], {"model": {"name": "hpt"}}, True),  # it used to take the shared encoder
        (["hand", "top"], {"model": {"name": "hpt", "shared_cameras": ["top"]}}, False),
    ],
)
def test_roles_enter_a_fingerprint_only_where_names_alone_gave_another_result(cameras, run, changed):
    roles = camera_roles("d", cameras, {})
    counted = roles_to_hash(RunConfig(datasets="d", **run), [Cameras(cameras, roles)])
    assert counted == [roles if changed else None]


def test_a_role_that_leaves_the_slots_undecided_is_not_taken_for_no_change():
    cameras = ["cam_high", "cam_left_wrist", "cam_low", "cam_right_wrist"]
    roles = camera_roles("d", cameras, {"cam_left_wrist": "scene"})
    assert roles_to_hash(RunConfig(datasets="d", model={"name": "pi05"}), [Cameras(cameras, roles)]) == [
        roles
    ]


def test_a_model_file_without_roles_keeps_the_wiring_that_it_was_trained_with(tmp_path):
    cameras = dict.fromkeys(("hand", "top"), (48, 64))
    roles = {"hand": "wrist", "top": "scene"}
    file = write_model(tmp_path / "model.ckpt", [make_robot(cameras=cameras, roles=roles)], name="hpt")
    assert read_model_file(file).model().wirings["arm"].camera_stems == {"top": 0, "hand": 1}
    stored = torch.load(file, weights_only=True)
    del stored["robots"][0]["roles"], stored["robots"][0]["history"], stored["model_package"]
    torch.save(stored, file)
    assert read_model_file(file).model().wirings["arm"].camera_stems == {"hand": 0, "top": 1}


def test_umis_cameras_are_on_the_grippers_under_its_convention():
    cameras = ["camera0_rgb", "camera1_rgb", "camera2_rgb"]

    def roles(**settings):
        return camera_roles("d", cameras, DatasetConfig(source="x", **settings).stated_roles(cameras))

    assert set(roles().values()) == {"scene"}
    umi = {"actions": {"convention": "relative_pose"}}
    assert roles(**umi, camera_roles={"camera1_rgb": "scene"})["camera1_rgb"] == "scene"
    slots = slots_of(CameraSlots(), "d", Cameras(cameras, roles(**umi)))
    assert slots == {"base": "camera2_rgb", "left_wrist": "camera1_rgb", "right_wrist": "camera0_rgb"}
