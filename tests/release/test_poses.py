"""The EgoVerse and DROID stores of 0.1 stay as they are, and a warning names what is better."""

import pytest

from egopipe import open_store
from tests.commands.serve.test_dialects import EXAMPLES, write_example
from tests.release.test_curation import made_by
from tests.support.formats import write_egoverse
from tests.support.numbered import states

pytestmark = pytest.mark.long


def write_robot_without_commands(source):
    numbers = {"left.obs_ee_pose": states(0, 5, 7), "left.obs_gripper": states(1, 5, 1)}
    write_egoverse(source / "a.zarr", 0, 5, numbers, block=5, embodiment="eva_left_arm")


def write_droid(source):
    write_example(source, *EXAMPLES["droid"][:2])


@pytest.mark.parametrize(
    ("write", "then", "now"),
    [(write_robot_without_commands, (7, 1), (8, 1)), (write_droid, (None, 3), (8, 2))],
)
def test_a_store_keeps_its_state_and_cameras_until_it_is_forced(release_0_1, tmp_path, write, then, now):
    def robot():
        store = open_store(tmp_path / "results/data/d")
        return store.state_dim, len(store.cameras)

    write(tmp_path / "source")
    project = made_by(release_0_1, tmp_path, "convert")
    before = project.finished_work()
    assert "convert --force" in project.say("convert", "--dataset", "d") and project.finished_work() == before
    project.edit("datasets.d.task", "lift")
    project.say("convert", "--dataset", "d")
    assert robot() == then
    assert "convert --force`" not in project.say("convert", "--dataset", "d", "--force")
    assert robot() == now
