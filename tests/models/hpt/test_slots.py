"""The names of the actions that share a head."""

import pytest

from egopipe.base.errors import InputError
from egopipe.models.hpt.settings import HptSettings
from tests.support.motions import remedy_in
from tests.support.statistics import space_of

WITHOUT_GRIPPERS = [0, 1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 12]
PERSON = space_of(21, 14, convention="egocentric").names(None, None)[1]
EVA = space_of(16, 16, convention="camera_frame", extrinsics="x5Dec13_2").names(None, None)[1]
PARTS = ("x", "y", "z", "qw", "qx", "qy", "qz", "gripper")
AS_RECORDED = [f"{side}.{part}" for side in ("left", "right") for part in PARTS]


def checked(robot, human=PERSON, **settings):
    return HptSettings(heads="shared", **settings).check(None, {"robot": robot, "human": human})


def test_the_default_is_refused_with_the_slots_that_line_up():
    with pytest.raises(InputError, match="right_x with left_gripper") as refused:
        checked(EVA)
    assert remedy_in(str(refused.value), "action_slots") == {"action_slots": {"human": WITHOUT_GRIPPERS}}
    assert checked(EVA, action_slots={"human": WITHOUT_GRIPPERS}) == []
    assert HptSettings().check(None, {"robot": EVA, "human": PERSON}) == []


@pytest.mark.setting("runs.*.model.match_slots")
def test_slots_whose_names_disagree_are_refused_unless_they_go_by_position():
    slots = {"action_slots": {"human": WITHOUT_GRIPPERS}}
    with pytest.raises(InputError, match=r"left_yaw with left\.qw.*camera_frame"):
        checked(AS_RECORDED, **slots)
    assert checked(AS_RECORDED, **slots, match_slots="position") == []
    assert checked([f"action_{n}" for n in range(14)], **slots) == []


def test_poses_in_another_frame_have_other_names():
    relative = space_of(16, 16, convention="relative_pose", rotation="euler").names(None, AS_RECORDED)[1]
    with pytest.raises(InputError, match="left_x with left_x_relative"):
        checked(relative, action_slots={"human": WITHOUT_GRIPPERS})


def test_one_hand_finds_its_own_side():
    right = space_of(14, 7, convention="egocentric").names(None, AS_RECORDED[8:15])[1]
    with pytest.raises(InputError) as refused:
        checked(EVA, right)
    assert remedy_in(str(refused.value), "action_slots") == {"action_slots": {"human": [7, 8, 9, 10, 11, 12]}}
