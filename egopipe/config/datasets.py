"""One entry under `datasets`: what `convert` reads, how it stores it, and the action settings."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from egopipe.base.addresses import checked_place
from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings, StatsSettings
from egopipe.config.base import Count, Integer, Names, Number, Positive, Section, Share
from egopipe.config.cameras import UMI_CAMERA, Role
from egopipe.config.extrinsics import Matrix
from egopipe.config.findings import Waivers
from egopipe.config.intrinsics import checked_intrinsics
from egopipe.config.urdf import UrdfSettings

Flip = Literal["horizontal", "vertical"]
Edges = tuple[float, float, float, float]
StepKind = Literal["sum", "rotation_vector", "mean", "pick"]
LIST_KEYS = ("tasks", "outcomes")
_PUBLIC_RECORDINGS = {"lerobot/metaworld_mt50", "lerobot/pusht"}  # of the built-in simulators

# Turns an empty value into null, so that both spellings have one fingerprint.
_OR_NULL = AfterValidator(lambda given: given or None)


def _quarter_turn(degrees: int) -> int:
    if degrees % 90:
        raise ValueError(f"a camera turns by 90, 180 or 270 degrees, not by {degrees}")
    return degrees % 360


def _not_zero(factor: float) -> float:
    if not factor:
        raise ValueError("it should not be 0")
    return factor


def _one_or_several(given: Any) -> Any:
    if isinstance(given, list | tuple) and given and all(type(each) in (str, int) for each in given):
        return [checked_place(str(each)) for each in given]
    if type(given) not in (str, int, float):
        raise ValueError("it should be a path or an address, or a list of one or more")
    return checked_place(str(given))


def spelled_out(source: str) -> str:
    """Return the hub address of a simulator's public recordings, given their bare name, or else `source`.

    Any other `owner/name` stays a path, so that a mistyped one never downloads a stranger's data.
    """
    is_public = source.partition("@")[0] in _PUBLIC_RECORDINGS
    return f"hf://datasets/{source}" if is_public and not os.path.lexists(source) else source


def _addresses(given: str | tuple[str, ...]) -> str | tuple[str, ...]:
    return spelled_out(given) if isinstance(given, str) else tuple(map(spelled_out, given))


def _listed(given: Any) -> Any:
    if not isinstance(given, dict | list | tuple | None):
        raise ValueError("it should be a list such as [{episodes: [6, 7], factor: 57.29578}]")
    return [given] if given and isinstance(given, dict) else given or None


def _not_blank(name: str) -> str:
    if not name.strip():
        raise ValueError("a camera needs a name. To leave one out, list the others in `cameras`")
    return name


def _file_or_texts(given: Any) -> Any:
    texts = given.values() if isinstance(given, dict) else [given or ""]
    if any(type(text) not in (str, int, float) for text in texts):
        raise ValueError('it should name a CSV file, or give episodes their texts as in {"0-9": "fold it"}')
    return given or None


def _edges(given: Any) -> Edges | None:
    """Check one crop. The whole frame becomes None, so that it has the fingerprint of no crop."""
    if given is None:
        return None
    if (
        not isinstance(given, list | tuple)
        or len(given) != 4
        or any(type(n) not in (int, float) for n in given)
    ):
        raise ValueError(
            "it should be [left, top, right, bottom], such as [0.3, 0.2, 0.9, 0.8], or that for each camera, "
            "such as {top: [0.3, 0.2, 0.9, 0.8]}"
        )
    left, top, right, bottom = given
    if not all(0 <= edge <= 1 for edge in given):
        raise ValueError(f"{list(given)} should be fractions of the frame from 0 to 1, and not pixels")
    if left >= right or top >= bottom:
        raise ValueError(
            f"{list(given)} is empty. The order is left, top, right, bottom, counted from the top left corner"
        )
    return None if (left, top, right, bottom) == (0, 0, 1, 1) else (left, top, right, bottom)


def _crops(given: Any) -> Any:
    if isinstance(given, dict):
        return {str(camera): edges for camera, own in given.items() if (edges := _edges(own))} or None
    return _edges(given)


class ImageSettings(Section):
    NEUTRAL = frozenset({"proposed"})
    UNHASHED_AT_DEFAULT = frozenset({"crop"})

    crop: Annotated[Edges | dict[str, Edges] | None, BeforeValidator(_crops)] = None
    """The part of the frames to keep: `[left, top, right, bottom]`, as fractions of the upright frame. It
    applies to all cameras, or to those named, as in `{top: [0.3, 0.2, 0.9, 0.8]}`. The model file holds it,
    so a robot sends whole frames. `inspect` proposes one."""
    proposed: Names = ()
    """Comes with a proposed crop: a hash of it, and of the videos that it was proposed for. Training stops
    if such a crop cuts away what changes in other recordings. A crop that you edit is not checked."""
    size: Count | None = 224
    """Longest side of the stored frames, after the crop. They are never enlarged; null keeps their size."""
    codec: Literal["jpeg", "raw"] | None = None
    """How frames are stored. Null is raw for lossless sources of at most 128 pixels, and otherwise JPEG."""
    quality: Annotated[Integer, Field(ge=1, le=100)] = 95
    """JPEG quality."""

    def crop_of(self, camera: str) -> Edges | None:
        return self.crop.get(camera) if isinstance(self.crop, dict) else self.crop


class EpisodeSelection(Section):
    include: Names | None = None
    """The episodes to use: ids, ranges such as "10-19", or wildcards such as "monday/*". Null is all."""
    exclude: Names = ()
    """The episodes to leave out, written in the same way."""
    exclude_failed: Annotated[bool | None, _OR_NULL] = None
    """With true, also leave out the episodes that the source marks as failed."""
    holdout: Names | None = None
    """The episodes to hold out, in place of the dataset's `holdout` fraction."""


class Rescaling(Section):
    UNHASHED_AT_DEFAULT = frozenset({"offset"})

    episodes: Names
    """The episodes that were recorded in other units, or with another zero, than the rest."""
    factor: Annotated[Number, AfterValidator(_not_zero)] = 1.0
    """The factor to multiply their values by, such as 57.29578 from radians to degrees."""
    offset: Number = 0.0
    """What to add after that."""
    state: Names | None = None
    """The state's dimensions to correct, by number or name; null is all."""
    action: Names | None = None
    """The action's dimensions to correct; null is all."""

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if self.model_fields_set.isdisjoint(("factor", "offset")):
            raise ValueError("it needs a `factor` or an `offset`")
        return self


class RecordingSettings(Section):
    """The settings that may differ between the recordings of one dataset. Null means detected."""

    UNHASHED_AT_DEFAULT = frozenset({"attempts", "intrinsics"})

    cameras: Names | None = None
    """The cameras to keep; null is every colour camera."""
    state: Names | None = None
    """The columns, slices such as `state[0:2]`, or joint names that make the state; null detects them."""
    action: Names | None = None
    """The columns, slices or joint names that make the action; null detects them."""
    fps: Positive | None = None
    """Frames per second, for formats that do not record it."""
    true_fps: Positive | None = None
    """The real rate of the recording, where the source states a wrong one."""
    task: str | None = None
    """The task text of every frame, in place of the source's."""
    color_order: Literal["rgb", "bgr"] | None = None
    """The channel order of decoded frames from ALOHA, RLDS, a bag or your own HDF5 layout. Null is rgb,
    but bgr for ALOHA's JPEG frames."""
    rename_cameras: Annotated[dict[str, Annotated[str, AfterValidator(_not_blank)]] | None, _OR_NULL] = None
    """New names for cameras, such as `{cam_high: top}`. Other settings then use the new ones."""
    turn_cameras: Annotated[dict[str, Annotated[Integer, AfterValidator(_quarter_turn)]] | None, _OR_NULL] = (
        None
    )
    """Degrees by which to rotate a camera's images clockwise, such as `{top: 180}`."""
    flip_cameras: Annotated[dict[str, Flip] | None, _OR_NULL] = None
    """The cameras to mirror, after any rotation. `{top: vertical}` swaps top and bottom."""
    intrinsics: Annotated[dict[str, Matrix] | None, BeforeValidator(checked_intrinsics)] = None
    """A camera's `[fx, fy, cx, cy]` or its 3x3 matrix, in pixels of the frames as recorded, such as
    `{top: [600, 600, 320, 240]}`. Null takes those of the source. `show` needs them to draw poses."""
    attempts: bool | None = None
    """Whether the episodes are a policy's attempts, and not demonstrations. Null is true for recordings of
    the client and of `lerobot-eval`, and for episodes with an `intervention` column."""

    def camera_view(self, recorded: str) -> tuple[str, int, Flip | None]:
        """Return the new name, rotation and flip of the camera that the source calls `recorded`."""
        renamed = self.rename_cameras or {}
        name = renamed.get(recorded, recorded)
        keys = (name,) if recorded in renamed.values() else (name, recorded)
        turn, flip = (
            next((given[key] for key in keys if given and key in given), None)
            for given in (self.turn_cameras, self.flip_cameras)
        )
        return name, turn or 0, flip  # type: ignore[return-value]


class ReadSettings(RecordingSettings):
    """The settings that decide how a source is read."""

    UNHASHED_AT_DEFAULT = RecordingSettings.UNHASHED_AT_DEFAULT | {"outcomes"}

    episodes: EpisodeSelection = EpisodeSelection()
    tasks: Annotated[dict[str, str] | str | None, BeforeValidator(_file_or_texts)] = None
    """Task texts for some episodes, such as `{"0-9": fold the towel}`, or a CSV file with the columns
    `episode` and `task`. They win over `task`."""
    outcomes: Annotated[str | None, _OR_NULL] = None
    """A CSV file with the columns `episode` and `success`. It wins over the source's own outcomes."""
    trim_idle: bool = False
    """Drop the frames at the start of each episode in which the action has not yet moved."""
    resample: Positive | None = None
    """A lower rate, in Hz, to resample the recording to."""
    action_steps: Annotated[dict[str, StepKind] | None, _OR_NULL] = None
    """How `resample` combines the actions between two kept frames, for dimensions that are not absolute
    targets, such as `{"0-2": sum, "3-5": rotation_vector}`. `mean` suits velocities, and `pick` keeps the
    frame's own value."""
    rescale: Annotated[tuple[Rescaling, ...] | None, BeforeValidator(_listed)] = None
    """A list of corrections for episodes in other units."""
    match_joints: Annotated[
        Literal["name", "position"] | None, AfterValidator(lambda how: None if how == "name" else how)
    ] = None
    """How the joints of several recordings are matched. Null is by name, where they have names."""
    recordings: Annotated[dict[str, RecordingSettings] | None, _OR_NULL] = None
    """Settings for one of several recordings, under its name. They replace the dataset's own."""
    on_bad_episode: Literal["error", "skip"] = "error"
    """With skip, damaged episodes are listed and left out."""

    def list_files(self) -> dict[str, str]:
        """Return the settings that name a CSV file with a row for each episode."""
        return {key: file for key in LIST_KEYS if isinstance(file := getattr(self, key), str)}

    def list_file(self, key: str, section: str = "") -> Path:
        """Return the path of one of `list_files`, which must exist. `section` precedes the key in errors."""
        if not (file := Path(self.list_files()[key]).expanduser()).is_file():
            other = ", or use `task` for one text that all episodes share" if key == "tasks" else ""
            raise InputError(
                f"{section}{key} names the file {file}, which does not exist. Correct the path{other}."
            )
        return file

    def of_recording(self, name: str) -> Self:
        """Return these settings with one recording's own overrides applied."""
        own = (self.recordings or {}).get(name) or RecordingSettings()
        return self.model_copy(update={key: value for key, value in own if value is not None})


class DatasetConfig(ReadSettings):
    source: Annotated[str | tuple[str, ...], BeforeValidator(_one_or_several), AfterValidator(_addresses)]
    """A path, `sample:aloha_pen`, `sim:metaworld`, `hf://datasets/owner/name[/path][@revision]`, or an `s3://`
    or `gs://` address. A list, a glob or a parent folder merges several recordings of one robot."""
    images: ImageSettings = ImageSettings()
    camera_roles: dict[str, Role] = Field(default_factory=dict)
    """Roles of cameras, such as `{cam2: wrist}`. An unlisted camera is a wrist camera if its name contains
    wrist, hand or gripper, or if it is UMI's under `convention: relative_pose`. The role decides which
    model input the camera feeds, how it is augmented, and whether an observation may lack it."""
    actions: ActionSettings = ActionSettings()
    guessed: Names = ()
    """Written by `init`: each key of `actions` that it had to guess, with a hash of its value. Training
    beside people stops until you change that value, or accept it."""
    stats: StatsSettings = StatsSettings()
    holdout: Share = 0.1
    """Fraction of the episodes that is kept out of statistics and training."""
    weights: dict[str, Annotated[Positive, Field(le=1_000_000)]] = Field(default_factory=dict)
    """How much more often training draws the frames of some recordings or episodes, such as `{monday: 3,
    "old/0-9": 0.5}`. The others have 1, and a later entry wins."""
    accept: Waivers = ()
    """Findings that do not stop training. Paste the entry that `train` gives, such as `frozen_camera/3fa2c1`,
    which covers only that finding. A kind alone covers all of that kind."""

    conversion_jobs: Annotated[Count, Field(le=10_000)] = 1
    """Snakemake jobs to split the conversion into, for a large dataset on a cluster. The store is the
    same."""

    @model_validator(mode="after")
    def _moves_are_scaled_by_step(self) -> Self:
        """Turn on `stats.per_step` under `relative`, where the first moves are tiny beside the last."""
        are_moves = self.actions.relative and not self.actions.step_size
        if are_moves and "per_step" not in self.stats.model_fields_set:
            vars(self)["stats"] = self.stats.model_copy(update={"per_step": True})
        return self

    def conversion_settings(self) -> dict[str, Any]:
        """Return the settings that the store's fingerprint covers."""
        settings = self.for_recipe({*ReadSettings.model_fields, "images"})
        del settings["episodes"]["holdout"]  # the store holds both sides of the split
        return settings

    def stated_roles(self, cameras: Iterable[str]) -> dict[str, Role]:
        """Return `camera_roles`, together with the roles that the action convention implies."""
        is_umi = self.actions.convention == "relative_pose"
        on_grippers: dict[str, Role] = {name: "wrist" for name in cameras if UMI_CAMERA.fullmatch(name)}
        return on_grippers | self.camera_roles if is_umi else self.camera_roles

    def camera_edits(self) -> dict[str, Any]:
        """Return the camera renames, rotations, flips and crops, which a policy repeats on its input."""
        keys = {"rename_cameras", "turn_cameras", "flip_cameras"}
        crop = self.images.for_recipe({"crop"})
        return self.model_dump(mode="json", include=keys, exclude_none=True) | crop

    def split_settings(self) -> dict[str, Any]:
        """Return the settings that decide which episodes are held out."""
        named = self.episodes.holdout
        return {"holdout": self.holdout} if named is None else {"episodes": {"holdout": sorted(set(named))}}

    def statistics_settings(self) -> dict[str, Any]:
        """Return the settings that the statistics' fingerprint covers. A URDF counts by its content."""
        settings = self.for_recipe({"actions", "stats"}) | self.split_settings()
        if isinstance(urdf := self.actions.urdf, UrdfSettings):
            settings["actions"]["urdf"]["file"] = hashlib.sha256(urdf.content()).hexdigest()
        return settings
