"""EgoDex: a head camera's video beside an HDF5 file with a 4x4 pose a frame for it and for each joint.

The camera's axes are EgoVerse's: x right, y down and z forward. A hand's pose is built from the positions of
its joints, as EgoVerse builds it, so the axes of the joints themselves do not matter.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from egopipe.actions import rotations
from egopipe.base.errors import InputError
from egopipe.config.datasets import ReadSettings
from egopipe.config.extrinsics import SIDES
from egopipe.config.findings import stopping
from egopipe.config.intrinsics import pinhole_matrix
from egopipe.data.intrinsics import Intrinsics
from egopipe.data.sources import limits
from egopipe.data.sources.episode import Camera, Episode, Source, Table
from egopipe.data.sources.formats.choosing import choose, choose_fps, join_columns, refuse_color_order
from egopipe.data.sources.formats.hdf5 import VIDEO_CAMERA, beside, stated
from egopipe.data.sources.formats.hdf5 import datasets as hdf5
from egopipe.data.sources.formats.people import HEAD, POSE, grasp_between, pose_warnings
from egopipe.data.sources.formats.video import class_of
from egopipe.data.sources.io.arrays import read_numbers
from egopipe.data.sources.listing import FileTree, episode_filter

_USUAL_FPS = 30.0
_FULL_SIZE = 1080, 1920  # the published intrinsics are for this size, also in copies that were scaled down
_KNUCKLES = tuple(f"{finger}FingerKnuckle" for finger in ("Index", "Middle", "Ring", "Little"))
_TIPS = "ThumbTip", "IndexFingerTip"
_DETECTED = 0.5  # the wrist's least confidence
_RIGID = 0.05  # the most that an entry of R^T R may differ from the identity's
_EPISODES_SAMPLED, _RARELY = 20, 0.1
_WORKING, _RESTING = 0.1, 1 / 3  # a working hand's reach in metres, and a resting one's as a fraction of that
_NO_DESCRIPTION = ("", "none", "description unavailable.")


def recognize(tree: FileTree) -> bool:
    """Returns whether the first file that opens has the poses of a camera and of a wrist."""
    for file in hdf5.find(tree).values():
        with suppress(InputError), hdf5.opened(file) as root:
            group = hdf5.member(root, "transforms")
            joints = set(group) if isinstance(group, h5py.Group) else set()
            return "camera" in joints and any(f"{side}Hand" in joints for side in SIDES)
    return False


def read(tree: FileTree, settings: ReadSettings) -> Source:
    refuse_color_order(settings, "EgoDex data", tree.path)
    files, videos = hdf5.find(tree), beside.videos_to_read(tree, settings, has_cameras=False)
    choose(settings.cameras, [VIDEO_CAMERA] if videos else [], "camera", tree.path)
    state, action = (
        choose(given or (), (HEAD, *SIDES), "column", tree.path)
        for given in (settings.state, settings.action)
    )
    notes = []
    if not (hands := tuple(side for side in SIDES if side in (*state, *action))):
        is_chosen = episode_filter(settings, files)
        hands = _tracked_hands([file for name, file in files.items() if is_chosen(name)])
        if len(hands) == 1:
            notes.append(f"Only the {hands[0]} hand is read, since the other is hardly ever tracked.")
    state = (HEAD, *hands) if settings.state is None else state
    action = hands if settings.action is None else action

    def episode(name: str, file: Path) -> Episode:
        poses = _Episode(name, file, state, action, settings)
        return (
            beside.EpisodeWithVideo(poses, videos.get(file), _states_rate(file, settings))
            if videos
            else poses
        )

    episodes = [episode(name, file) for name, file in files.items()]
    left_out = [f"{side} (hand)" for side in SIDES if side not in (*state, *action)]
    source = Source("EgoDex", episodes, state, action, [*left_out, "the other joints"], notes)
    source.timed_by_cameras = bool(settings.resample)  # which goes by the video's rate
    return source


def _states_rate(file: Path, settings: ReadSettings) -> bool:
    with suppress(InputError), hdf5.opened(file) as root:  # its table reports the damage
        return bool(settings.fps or stated.rate_in([root]))
    return False


def _tracked_hands(files: Sequence[Path]) -> tuple[str, ...]:
    """Returns the hands that are tracked in some evenly spaced episodes, or both if that leaves none."""
    shares: dict[str, list[float]] = {side: [] for side in SIDES}
    for file in files[:: max(1, len(files) // _EPISODES_SAMPLED)]:
        with suppress(InputError):
            joints = _Joints(file)
            for side in SIDES:
                shares[side].append(_is_tracked(joints.hand(side)).mean() if joints.has(side) else 0)
    most = {side: max(own, default=0) for side, own in shares.items()}
    return tuple(side for side in SIDES if most[side] > _RARELY) or SIDES


@dataclass(frozen=True)
class _Episode:
    id: str
    file: Path
    state: tuple[str, ...]
    action: tuple[str, ...]
    settings: ReadSettings

    def cameras(self) -> Mapping[str, Camera]:
        return {}

    def table(self) -> Table:
        joints = _Joints(self.file)
        poses = {
            owner: joints.head() if owner == HEAD else joints.hand(owner)
            for owner in dict.fromkeys((*self.state, *self.action))
        }
        warnings = [*pose_warnings(poses), *_hand_warnings(joints, poses)] if poses else []
        with hdf5.opened(self.file) as root:
            fps = choose_fps(self.settings, stated.rate_in([root]), _USUAL_FPS, self.file)
            task = _description(root, self.file, warnings)
        intrinsics = joints.intrinsics(warnings)
        return Table(
            joints.length,
            fps,
            join_columns({owner: poses[owner] for owner in self.state}, self.file),
            join_columns({owner: poses[owner] for owner in self.action}, self.file),
            (task,),
            state_names=_names(self.state),
            action_names=_names(self.action),
            label=class_of(self.id),
            warnings=tuple(warnings),
            intrinsics=intrinsics,
        )


def _names(owners: Sequence[str]) -> tuple[str, ...] | None:
    parts = {owner: POSE if owner == HEAD else (*POSE, "gripper") for owner in owners}
    return tuple(f"{owner}.{part}" for owner, own in parts.items() for part in own) or None


class _Joints:
    """One file's tracking. A pose that was not tracked gets a zero quaternion, which marks it as lost."""

    def __init__(self, file: Path) -> None:
        self._file = file
        with hdf5.opened(file) as root:
            self._arrays = hdf5.arrays_in(root, file)
        self.length = self._array("transforms/camera").info.shape[0]
        limits.check_rows(self.length, file)
        if not self.length:
            raise InputError(f"{file} has no frames. Leave the episode out.")

    def has(self, side: str, joints: Sequence[str] = ("Hand", *_TIPS)) -> bool:
        return all(f"transforms/{side}{joint}" in self._arrays for joint in joints)

    def head(self) -> np.ndarray:
        """Returns the camera's x, y, z, qw, qx, qy, qz in each frame."""
        matrices, is_tracked = self._transforms("camera")
        return _rows(matrices[:, :3, 3].T, matrices[:, :3, 0].T, matrices[:, :3, 1].T, is_tracked)

    def hand(self, side: str) -> np.ndarray:
        """Returns the palm's pose and the grasp's opening in each frame.

        The pose lies at the centre of the palm, with z towards the fingers and y out of the palm.
        """
        names = ("Hand", *_TIPS, *(_KNUCKLES if self.has(side, _KNUCKLES) else ()))
        matrices, recorded = zip(*(self._transforms(side + name) for name in names), strict=True)
        # The wrist's confidence says whether the hand is detected, and a finger's is 0 where it is hidden.
        of_wrist, *of_fingers = (self._confidence(side + name) for name in names)
        is_tracked = np.all([*recorded, of_wrist >= _DETECTED, *(each > 0 for each in of_fingers)], axis=0)
        wrist, thumb, index_tip, *knuckles = (each[:, :3, 3].T for each in matrices)
        if knuckles:
            index, middle, ring, little = knuckles
            position = (wrist + index + middle + ring) / 4
            across = (index - wrist, little - wrist) if side == "right" else (little - wrist, index - wrist)
            y = rotations.unit(np.cross(*across, axis=0))
            x = np.cross(y, position - wrist, axis=0)
        else:
            position, x, y = wrist, matrices[0][:, :3, 0].T, matrices[0][:, :3, 1].T
        return np.column_stack([_rows(position, x, y, is_tracked), grasp_between(thumb, index_tip)])

    def intrinsics(self, warnings: list[str]) -> dict[str, Intrinsics]:
        """Returns the camera's intrinsics by its name. Unusable ones add a warning."""
        if not (array := self._arrays.get("camera/intrinsic")):
            return {}
        try:
            matrix = pinhole_matrix(read_numbers(array, range(min(3, array.info.shape[0]))).tolist())
        except ValueError as error:
            warnings.append(f"camera/intrinsic is not used, since {error}.")
            return {}
        is_published = (2 * matrix[1][2], 2 * matrix[0][2]) == _FULL_SIZE
        return {VIDEO_CAMERA: Intrinsics(matrix, _FULL_SIZE if is_published else None)}

    def _transforms(self, joint: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns a joint's matrices, and where they are recorded. The others, NaN or all 0, become zeros."""
        matrices = self._read(f"transforms/{joint}", (4, 4))
        is_recorded = np.isfinite(matrices).all(axis=(1, 2)) & matrices[:, :3, :3].any(axis=(1, 2))
        matrices[~is_recorded] = 0
        own = matrices[is_recorded]
        turns = own[:, :3, :3]
        is_rigid = np.allclose(turns.transpose(0, 2, 1) @ turns, np.eye(3), atol=_RIGID)
        if not (
            is_rigid and np.allclose(own[:, 3], (0, 0, 0, 1), atol=1e-4) and (np.linalg.det(turns) > 0).all()
        ):
            raise InputError(
                f"'transforms/{joint}' in {self._file} does not hold poses. Save each as a rotation with the "
                "position in its last column, above the row 0, 0, 0, 1. Transpose column-major matrices."
            )
        return matrices, is_recorded

    def _confidence(self, joint: str) -> np.ndarray:
        """Returns a joint's confidence in each frame, which is 1 in the files that record none."""
        key = f"confidences/{joint}"
        return self._read(key, ()) if key in self._arrays else np.ones(self.length)

    def _read(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        array, wanted = self._array(key), (self.length, *shape)
        if array.info.shape not in (wanted, (*wanted, 1)) or not array.info.is_numeric:
            raise InputError(
                f"{array.info} should be numbers of the shape {wanted}, and has the shape "
                f"{array.info.shape}. Copy the episode again, or leave it out."
            )
        return read_numbers(array, range(self.length)).reshape(wanted).astype(np.float64)

    def _array(self, key: str) -> hdf5.Hdf5Array:
        if key not in self._arrays:
            raise InputError(
                f"{self._file} lacks {key!r}. Leave the episode out, or choose one hand, as in "
                "`action: [right]`."
            )
        return self._arrays[key]


def _rows(position: np.ndarray, x: np.ndarray, y: np.ndarray, is_tracked: np.ndarray) -> np.ndarray:
    """Returns rows of position and quaternion, given positions and two axes as (3, frames)."""
    quaternions = rotations.from_6d(np.concatenate([x, y]))
    turns_over = (quaternions[:, 1:] * quaternions[:, :-1]).sum(axis=0) < 0
    quaternions[:, 1:] *= np.cumprod(np.where(turns_over, -1, 1))
    has_axes = np.cross(x, y, axis=0).any(axis=0)  # a hand whose joints coincide has none
    return np.concatenate([position, np.where(is_tracked & has_axes, quaternions, 0)]).T


def _is_tracked(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows[:, 3:7].any(axis=1))


def _reach(rows: np.ndarray) -> float:
    """Returns how far a hand moves while it is tracked: the diagonal of the box around its path."""
    path = rows[_is_tracked(rows), :3]
    return float(np.linalg.norm(np.ptp(path, axis=0))) if len(path) else 0.0


def _hand_warnings(joints: _Joints, poses: Mapping[str, np.ndarray]) -> Iterator[str]:
    """Warns of hands that cannot be imitated as they are read."""
    hands = [side for side in SIDES if side in poses]
    if not all(joints.has(side, _KNUCKLES) for side in hands):
        yield stopping(
            "wrong_convention",
            f"The file lacks the knuckles, such as {hands[-1]}{_KNUCKLES[0]}, so a hand's pose is its "
            "wrist's, in the headset's own axes. That does not line up with a gripper or with other people.",
        )
    for side, other in (SIDES, SIDES[::-1]):
        if hands == [side] and joints.has(other):
            reach = _reach(joints.hand(other))
            if _is_tracked(poses[side]).any() and reach > max(_WORKING, _reach(poses[side]) / _RESTING):
                yield stopping(
                    "missing_values",
                    f"The {other} hand does the work, and only the {side} is read, so a policy would learn "
                    "to rest. Leave these episodes out with `episodes.exclude`.",
                )
        elif len(hands) == 2 and _is_tracked(poses[other]).mean() < 0.5 < _is_tracked(poses[side]).mean():
            yield f"To train on one hand, give these episodes their own dataset, with `action: [{side}]`."


def _text(root: h5py.Group, name: str) -> str:
    text = stated.attribute_text(root, name)
    return "" if text.lower() in _NO_DESCRIPTION else text


def _description(root: h5py.Group, file: Path, warnings: list[str]) -> str:
    """Returns the episode's description, or else the name of its task.

    A reversible task has one for each direction, and the wrong one says the opposite of the video.
    """
    texts = {name: stated.attribute_text(root, name) for name in ("llm_type", "which_llm_description")}
    first, second = _text(root, "llm_description"), _text(root, "llm_description2")
    is_reversible = texts["llm_type"] == "reversible" or bool(second and not texts["llm_type"])
    by_number = {"1": first, "2": second}
    chosen = by_number.get(texts["which_llm_description"].removesuffix(".0")) if is_reversible else first
    if not (first or second or _text(root, "description2")):  # earlier files have only a `description`
        chosen = _text(root, "description")
    if not chosen and (first or second):
        warnings.append("which_llm_description names no description, so the task is the task's name.")
    return chosen or (stated.task_in([root]) or file.absolute().parent.name).replace("_", " ")
