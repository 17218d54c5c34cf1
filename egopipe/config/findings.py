"""The kinds of finding that stop training, and how a reader's warning or a config names one."""

import re
from typing import Annotated

from pydantic import AfterValidator

from egopipe.base.errors import suggest
from egopipe.config.base import Names

# Configs and stores name these, so none is ever renamed. A finding without a kind is harmless.
KINDS = (
    "action_in_state",
    "black_camera",
    "cropped_out",
    "failed_episodes",
    "frozen_camera",
    "guessed_calibration",
    "idle_start",
    "joint_order",
    "jumping_values",
    "maybe_demonstrations",
    "maybe_seen",
    "missing_values",
    "other_units",
    "other_zero",
    "out_of_sync",
    "privileged_input",
    "quaternion_flips",
    "small_frames",
    "swapped_colors",
    "turned_camera",
    "uneven_rows",
    "unread_instructions",
    "wrapped_angle",
    "wrong_action",
    "wrong_convention",
    "wrong_delta",
    "wrong_rate",
    "wrong_task",
    "wrong_video",
)
UNUSABLE = "unusable"  # the kind of what training cannot work with at all, so that no config can accept it
_TAG = re.compile(rf" \[({'|'.join(KINDS)}|{UNUSABLE})\]$")


def stopping(kind: str, text: str) -> str:
    """Return a reader's warning that stops training. `text` gives the cause, and the line that mends it.

    The kind goes at the end of the text, so that it survives prefixes, caches and the manifest.
    """
    if kind not in (*KINDS, UNUSABLE):
        raise ValueError(f"There is no kind of finding {kind!r}. {suggest(kind, KINDS)}")
    return f"{text} [{kind}]"


def kind_and_text(warning: str) -> tuple[str | None, str]:
    """Undo `stopping`. The kind of any other warning is None."""
    tag = _TAG.search(warning)
    return (tag[1], warning[: tag.start()]) if tag else (None, warning)


def _known_kinds(waivers: tuple[str, ...]) -> tuple[str, ...]:
    for waiver in waivers:
        if (kind := waiver.partition("/")[0]) not in KINDS:
            raise ValueError(f"there is no kind of finding {kind!r}. {suggest(kind, KINDS)}")
    return waivers


Waivers = Annotated[Names, AfterValidator(_known_kinds)]
