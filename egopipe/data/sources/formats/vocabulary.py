"""Patterns that guess what a column, joint or camera holds from its name."""

import re
from collections.abc import Iterable


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?i)(?<![a-z])(?:{words})s?(?![a-z])")


OBJECT = _any_word("object|obj|cube|block|box|ball|peg|nut|can|mug|bowl|bottle|drawer|door|privileged|actor")
ROBOT = _any_word(
    "robot|joint|eef|ee|tcp|gripper|finger|hand|wrist|arm|head|torso|base|qpos|qvel|proprio|agent|imu|force|"
    "torque|wrench|tactile"
)
PREVIOUS_ACTION = re.compile(r"(?i)(?<![a-z])(last|prev|previous)[ _.]?action|^obs/actions?(\.[0-9]+)?$")
LABEL_IMAGE = _any_word("seg|segm|segmentation|segmented|segmap|semantic|instance|mask|label|normal")
COMMAND = _any_word("action|act|cmd|command|commanded|target|desired|setpoint|leader|master|teleop|gello")
# openpi's converter writes DROID's state as two columns, and a second view that its policies do not read.
DROID_STATE = ("joint_position", "gripper_position")
DROID_SPARE_CAMERA = "exterior_image_2_left"
PUSHT_ARRAYS = frozenset({"keypoint", "n_contacts"})  # only its replay buffer has both
# A name such as cartesian_pose says what is measured and names no object, so it describes the robot.
UNOWNED_QUANTITY = re.compile(
    r"(?i)obs/(?:(?:state|cartesian|end|effector|tool|position|pose|pos|orientation|ori|rotation|rot|quaternion|"
    r"quat|euler|velocity|vel|effort|ft|low|dim|left|right|q)s?[_./0-9]*)+"
)
_MARK = re.compile(
    r"(?i)(?:(?:next|complementary_info|infos?)[./])?(?:is[ _])?"
    r"(intervention|reward|success|awaiting_policy)(?:s|es)?"
)


def mark_columns(names: Iterable[str]) -> dict[str, str]:
    """Returns the column of each mark among `names`, such as `next.reward`. The shortest name wins."""
    matches = filter(None, map(_MARK.fullmatch, sorted(names, key=len, reverse=True)))
    return {match[1].lower(): match[0] for match in matches}
