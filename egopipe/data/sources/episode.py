"""The interface between a format's reader and the rest of egopipe: sources, episodes, tables and cameras."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests, signature_of
from egopipe.data.intrinsics import Intrinsics
from egopipe.images import Crop

if TYPE_CHECKING:
    import av

    from egopipe.data.sources.io.video_file import VideoFile


@dataclass(frozen=True)
class Jpeg:
    """A frame that the source holds as an RGB JPEG. The store can keep it without encoding it again."""

    data: bytes
    may_shrink: bool = False  # the decoder may downscale it, which is faster and changes the pixels a little


@dataclass(frozen=True)
class Turned:
    """A frame with a rotation and flip still to apply. They cost less after it has been scaled down."""

    frame: "Frame"
    degrees: int
    flip: str | None


@dataclass(frozen=True)
class Rendered:
    """A simulator's frame that is not drawn yet. Ask for only the part and the size that are needed."""

    height: int
    width: int
    # Takes the pixels (left, top, right, bottom), and the height and width to give them. Returns uint8 RGB.
    render: Callable[[tuple[int, int, int, int], int, int], np.ndarray]


# An array is uint8 RGB (H, W, 3). A video frame is upright, and stays in YUV so that one pass can scale it
# and convert its colours.
Frame: TypeAlias = "np.ndarray | Jpeg | Rendered | Turned | av.VideoFrame"
# "unfinished" means that a per-row success flag is never set. Some recorders never set it, so it is not
# "failed".
Outcome: TypeAlias = Literal["succeeded", "failed", "unfinished"]


@dataclass(frozen=True)
class Table:
    """The states, actions and tasks of one episode, with one row per frame."""

    length: int
    fps: float
    state: np.ndarray | None  # float32 (length, D)
    action: np.ndarray | None  # float32 (length, D)
    tasks: tuple[str, ...] = ()
    task_index: np.ndarray | None = None  # (length,) into `tasks`; None gives every frame the first task
    state_names: tuple[str, ...] | None = None
    action_names: tuple[str, ...] | None = None
    label: str | None = None  # the class folder of a clip
    trimmed: int = 0  # the idle frames that were dropped from its start
    warnings: tuple[str, ...] = ()  # without the episode's name: equal ones are reported together
    outcome: Outcome | None = None  # None takes it from the marks
    listed_task: str | None = None  # the task in the source's episode list, if no row has that task
    skews: Mapping[str, float] = field(default_factory=dict)  # by topic, the greatest age of a row's message
    extrinsics: Mapping[str, Sequence[Sequence[float]]] | None = None  # as in `actions.extrinsics`
    # Any of "intervention", "reward" and "success", each with one number for each row.
    marks: Mapping[str, np.ndarray] = field(default_factory=dict)
    is_attempt: bool | None = (
        None  # whether a policy acted; None means that it did if there is "intervention"
    )
    intrinsics: Mapping[str, Intrinsics] = field(default_factory=dict)  # by camera
    may_be_demonstration: bool = False  # only an "intervention" that is never set makes it an attempt


@dataclass(frozen=True)
class Footage:
    """The size, codec and content hash of one camera's frames in one episode, found without decoding them
    all.
    """

    height: int
    width: int
    codec: str
    lossless: bool
    digest: str  # of the frames alone, not of the file's path or of other episodes in the file
    worst_skew_s: float = 0.0  # the largest gap between a row's time and its frame's
    warnings: tuple[str, ...] = ()  # without the names of episode and camera
    crop: Crop | None = None  # if the frames are already a crop of the camera's, as in a recorded rollout


class Camera(Protocol):
    """One camera's frames in one episode."""

    def probe(self, digests: FileDigests) -> Footage:
        """Describes the frames, or raises InputError unless every row has one."""

    def frames(self) -> Iterator[Frame]:
        """Yields exactly one frame for each row, in order and in bounded memory."""

    def files(self) -> Iterable[Path]:
        """Returns the files that hold the frames, which must not change while the episode is converted."""


def frames_at(camera: Camera, rows: Sequence[int]) -> Iterator[Frame]:
    """Yields the frames of a few ascending rows. A camera that can skip the others has such a method."""
    if hasattr(camera, "frames_at"):
        return camera.frames_at(rows)
    return (frame for row, frame in enumerate(islice(camera.frames(), rows[-1] + 1)) if row in rows)


@dataclass(frozen=True)
class VideoExcerpt:
    """The frames of a video file that a camera yields without any change."""

    file: "VideoFile"
    frames: np.ndarray  # for each row, before any trimming
    trimmed: int = 0


def video_excerpt(camera: Camera) -> VideoExcerpt | None:
    """Returns where a camera's frames could be copied from. A camera that can say so has such a method."""
    return camera.video_excerpt() if hasattr(camera, "video_excerpt") else None


def dimensions_text(width: int, columns: Sequence[str]) -> str:
    """Describes a state or an action by its width, and by its columns if the reader names them."""
    return f"{width} dimensions from {', '.join(columns)}" if columns else f"{width} dimensions"


class Episode(Protocol):
    """One demonstration or attempt. Several threads call its methods, and its cameras', at once."""

    @property
    def id(self) -> str: ...

    @property
    def file(self) -> Path:
        """Returns the file to name in a message about this episode's table."""

    def table(self) -> Table:
        """Reads the table, without the videos if the format allows. Raises InputError if it is damaged."""

    def cameras(self) -> Mapping[str, Camera]:
        """Returns the cameras that the settings choose, by short name."""


class FileTimes:
    """The sizes and modification times of a source's files before reading, to detect later changes."""

    def __init__(self, files: Iterable[Path] = ()) -> None:
        self._signatures = {file.absolute(): _signature(file) for file in files}

    @classmethod
    def of_all(cls, parts: Iterable["FileTimes"]) -> "FileTimes":
        """Returns the union of several recordings' file times."""
        joined = cls()
        for each in parts:
            joined._signatures |= each._signatures
        return joined

    def check(self, files: Iterable[Path]) -> None:
        """Raises InputError if one of these files has changed since its times were recorded."""
        for file in set(files):
            now = _signature(file)
            if self._signatures.get(file.absolute(), now) != now:
                raise InputError(f"{file} changed during conversion. Run the command again.")


def _signature(file: Path) -> list[int] | None:
    try:
        return signature_of(file.stat())
    except OSError:
        return None


@dataclass
class Source:
    """An opened source: its episodes, and what the reader chose or assumed.

    Opening reads metadata only. A damaged episode raises its error when it is read, so that the others stay
    usable.
    """

    format: str  # shown to the user, such as "LeRobot v3.0"
    episodes: Sequence[Episode]
    state_columns: tuple[str, ...] = ()  # the source's own names for what was read as the state
    action_columns: tuple[str, ...] = ()
    left_out: list[str] = field(default_factory=list)  # depth, audio, unused columns and cameras
    notes: list[str] = field(default_factory=list)  # assumptions, such as a frame rate or a colour order
    warnings: list[str] = field(default_factory=list)
    revision: str | None = None  # the hub commit that was read
    generated: bool = False
    file_times: FileTimes = field(default_factory=FileTimes)  # egopipe fills in this and the two above
    # If `state` slices the robot's state: the full width, and the kept dimensions in order.
    state_cut: tuple[int, Sequence[int]] | None = None
    timed_by_cameras: bool = False  # whether the choice of cameras changes which rows there are
    # The environment, first seed and last seed of each recorded rollout in it.
    attempted_seeds: Sequence[tuple[str, int, int]] = ()
    reader_code: str = ""  # egopipe fills in a hash of it, if a plug-in read the source
