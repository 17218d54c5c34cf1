"""Opens an RLDS dataset, and chooses its state, action, cameras and instructions."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from egopipe.base.errors import InputError
from egopipe.base.text import some
from egopipe.config.datasets import ReadSettings
from egopipe.config.findings import stopping
from egopipe.data.sources import limits
from egopipe.data.sources.episode import Source
from egopipe.data.sources.formats import rlds, vocabulary
from egopipe.data.sources.formats.choosing import choose_keys, last_words, plain_camera_names
from egopipe.data.sources.formats.rlds.episode import ReadPlan, RldsEpisode
from egopipe.data.sources.formats.rlds.features import StepFeature, step_features
from egopipe.data.sources.formats.rlds.records import AGAIN, RecordFile
from egopipe.data.sources.io.recent import RecentCache
from egopipe.data.sources.io.timeline import guessed_rate
from egopipe.data.sources.listing import NEVER_CAMERAS, FileTree, episode_filter

_GUESSED_FPS = 10.0
_PUBLISHED_RATES = {"bridge": 5.0, "droid": 15.0, "r2d2": 15.0, "fractal": 3.0}  # by the start of the name
# OpenVLA's preparation swaps red and blue in these: in all cameras, or in the one that is named.
_PUBLISHED_AS_BGR = {
    "stanford_hydra": None,
    "utaustin_mutex": None,
    "berkeley_fanuc": None,
    "berkeley_autolab_ur5": "hand_image",
}
_DROID_ACTION = ("action_dict/joint_position", "action_dict/gripper_position")
_STATES = (
    ("state",),
    ("proprio",),
    ("robot_state",),
    ("robot_obs",),
    ("joint_position", "gripper_position"),
    ("base_pose_tool_reached", "gripper_closed"),
    ("effector_translation",),
)
_TACO_PLAY_ACTION = "action/rel_actions_world"  # its other two actions spell the same command
_INSTRUCTION = re.compile(r"(observation/)?((natural_)?language_)?instruction(_[0-9])?")
_POSE_WIDTH = 6
_SIDE = re.compile("left|right")
_BOOKKEEPING = ("is_first", "is_last", "is_terminal", "reward", "discount")


def read(tree: FileTree, settings: ReadSettings) -> Source:
    folder, *others = rlds.find(tree)
    if others:
        raise InputError(f"{tree.path} holds several RLDS datasets: {some([folder, *others])}. Give one.")
    info_file, features_file = (tree.file(posixpath.join(folder, n)) for n in (rlds.INFO, rlds.FEATURES))
    if lacking := [file.name for file in (info_file, features_file) if not file.exists()]:
        raise InputError(
            f"Records were found, but not the {' and '.join(lacking)} that an RLDS dataset keeps beside "
            f"them. Download what is missing into {info_file.parent}, and give that folder as the source."
        )
    info, features = _json(info_file), step_features(_json(features_file), features_file)
    if (container := info.get("fileFormat", "tfrecord")) != "tfrecord":
        raise InputError(f"{info_file} names the file format {container}. Build the dataset as tfrecord.")
    shards = rlds.shards(tree, info, folder, info_file)

    name = str(info.get("name"))
    fps = next((rate for start, rate in _PUBLISHED_RATES.items() if name.startswith(start)), None)
    plan = _read_plan(features, settings, settings.fps or fps or _GUESSED_FPS, features_file)
    episodes = []
    for shard in shards:
        records = RecordFile(tree.file(shard.name), len(shard.numbers))
        episodes += [RldsEpisode(id_, records, place, plan) for place, id_ in enumerate(shard.ids())]
    used = {*plan.state, *plan.action, *plan.cameras.values(), *plan.instructions, *plan.marks.values()}
    unused = [each for each in features.values() if each not in used and each.key not in _BOOKKEEPING]
    splits = list(dict.fromkeys(shard.split for shard in shards))
    return Source(
        f"RLDS, {info.get('name')} {info.get('version', '')}".rstrip(),
        episodes,
        state_columns=tuple(each.key for each in plan.state),
        action_columns=tuple(each.key for each in plan.action),
        left_out=[f"{each.key} ({each.describe()})" for each in unused],
        notes=[*_assumptions(name, fps, plan, settings, splits), *_filler_note(episodes, settings)],
        warnings=[
            *_color_warnings(name, plan, settings),
            *_joining_warnings(plan, settings),
            *([] if fps or settings.fps or settings.true_fps else [guessed_rate(plan.fps)]),
        ],
    )


def _json(file: Path) -> dict[str, Any]:
    limits.check_metadata_file(file)
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{file} is not the JSON that RLDS keeps there: {error}. {AGAIN}") from error


def _read_plan(
    features: Mapping[str, StepFeature], settings: ReadSettings, fps: float, file: Path
) -> ReadPlan:
    """Chooses the features that the settings name, or else the default ones."""
    numeric = [key for key, each in features.items() if each.is_numbers and not each.is_color]
    vectors = [key for key in numeric if len(features[key].shape) <= 1]

    def columns(named: Sequence[str] | None, detected: Sequence[str], what: str) -> list[StepFeature]:
        keys = choose_keys(detected if named is None else named, numeric, "column", file, last_words)
        chosen = [features[key] for key in keys.values()]
        limits.check_dimensions(sum(each.width for each in chosen), what, file)
        return chosen

    colour = [
        key
        for key, each in features.items()
        if each.is_color and not any(word in key.lower() for word in NEVER_CAMERAS)
    ]
    detected = [key for key in colour if not vocabulary.LABEL_IMAGE.search(key)]
    wanted = detected if settings.cameras is None else settings.cameras
    cameras = choose_keys(wanted, colour, "camera", file, plain_camera_names)
    marks = vocabulary.mark_columns(key for key in numeric if features[key].width == 1)
    return ReadPlan(
        columns(settings.state, _state_keys(vectors), "state"),
        columns(settings.action, _action_keys(vectors), "action"),
        {name: features[key] for name, key in cameras.items()},
        [
            each
            for key, each in features.items()
            if (each.kind == "text" or each.is_coded_text) and _INSTRUCTION.fullmatch(key)
        ],
        {mark: features[key] for mark, key in marks.items()},
        fps,
        settings.color_order == "bgr",
        RecentCache(lambda record: record.size),
    )


def _state_keys(vectors: Sequence[str]) -> Sequence[str]:
    """Returns the default state: the first known set of keys, or else those named like a robot's sensors."""
    for names in _STATES:
        if set(keys := [f"observation/{name}" for name in names]) <= set(vectors):
            return keys
    return [
        key
        for key in vectors
        if key.startswith("observation/") and vocabulary.ROBOT.search(key) and "action" not in key
    ]


def _action_keys(vectors: Sequence[str]) -> Sequence[str]:
    """Returns the default action: DROID's joint targets, one `action` vector, or its parts."""
    if set(_DROID_ACTION) <= set(vectors):
        return _DROID_ACTION
    if whole := [key for key in ("action", "actions", _TACO_PLAY_ACTION) if key in vectors]:
        return whole[:1]
    parts = [key for key in vectors if key.startswith("action/") and "terminate" not in key]
    motion = ["action/world_vector", "action/rotation_delta"]
    return [*motion, *(key for key in parts if "gripper" in key)] if set(motion) <= set(parts) else parts


def _assumptions(
    name: str, published_fps: float | None, plan: ReadPlan, settings: ReadSettings, splits: Sequence[str]
) -> Iterator[str]:
    if published_fps and settings.fps is None and settings.true_fps is None:
        yield f"RLDS records no frame rate, so {plan.fps:g} is assumed. Set `fps` if that is wrong."
    if name.startswith("bridge"):
        yield "BridgeData's episodes begin with an action of no motion, which is kept."
    if settings.action is None and tuple(each.key for each in plan.action) == _DROID_ACTION:
        yield "The action is DROID's joint targets and gripper. `action: [action]` takes its Cartesian ones."
    elif settings.action is None and len(plan.action) > 1:
        yield f"The action joins {some(each.key for each in plan.action)}. `action` chooses other parts."
    if "train" in splits and (others := [split for split in splits if split != "train"]):
        listed = ", ".join(f'"{split}/*"' for split in others)
        yield (
            f"The splits are {', '.join(splits)}, and an episode's id begins with its own. "
            f"`episodes: {{holdout: [{listed}]}}` trains on train alone."
        )


def _color_warnings(name: str, plan: ReadPlan, settings: ReadSettings) -> Iterator[str]:
    """Yields a warning for datasets known to be published as BGR.

    The channels are not swapped automatically, since a corrected copy has the same name.
    """
    for start, only in _PUBLISHED_AS_BGR.items():
        cameras = [camera for camera in plan.cameras if only in (None, camera)]
        if name.startswith(start) and cameras and settings.color_order is None:
            yield stopping(
                "swapped_colors",
                f"Open X-Embodiment publishes {name} with red and blue swapped in {some(cameras)}. If the "
                "report shows that, set `color_order: bgr`, which applies to all chosen cameras. If it does "
                "not, set `color_order: rgb`.",
            )


def _joining_warnings(plan: ReadPlan, settings: ReadSettings) -> Iterator[str]:
    """Yields a warning if the default action joins parts of which several could be the whole command."""
    whole = [each.key for each in plan.action if each.width >= _POSE_WIDTH and not _SIDE.search(each.key)]
    if settings.action is None and len(whole) > 1:
        yield stopping(
            "wrong_action",
            f"The action joins {some(whole)}, which may spell one command in several ways. List the parts "
            f"that the robot takes, as in `action: [{whole[0]}]`.",
        )


def _filler_note(episodes: Sequence[RldsEpisode], settings: ReadSettings) -> Iterator[str]:
    """Yields a note if the first episode has placeholder cameras.

    The survey reports those of other episodes.
    """
    is_chosen = episode_filter(settings)
    first = next((each for each in episodes if is_chosen(each.id)), None)
    with suppress(InputError):  # the episode reports it
        if first and first.filler:
            yield (
                f"In episode {first.id}, {some(sorted(first.filler))} shows only a placeholder. A camera "
                "is left out of each episode in which it does."
            )
