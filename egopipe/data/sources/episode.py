"""What a source format provides. `convert`, `inspect` and `normstats --source` know nothing else of it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests, signature_of

if TYPE_CHECKING:
    import av


@dataclass(frozen=True)
class Jpeg:
    """A frame that the source holds as a JPEG in true colours, which the store can take as it is."""

    data: bytes
    may_shrink: bool = False  # in the decoder, which is faster and changes the stored pixels a little


@dataclass(frozen=True)
class Turned:
    """A frame that is yet to be turned and flipped, which is cheapest once it has been scaled."""

    frame: "Frame"
    degrees: int
    flip: str | None


# An array is uint8 RGB (H, W, 3). A video frame is upright, and stays in YUV so that one pass can scale it
# and convert its colours.
Frame: TypeAlias = "np.ndarray | Jpeg | Turned | av.VideoFrame"


@dataclass(frozen=True)
class Table:
    """Everything in an episode but its pictures, one row per frame."""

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
    # "unfinished" is for a flag in every row that is never set, which some recorders set in no episode.
    outcome: Literal["succeeded", "failed", "unfinished"] | None = None
    listed_task: str | None = None  # what the source's list of episodes says, if no row has that task
    skews: Mapping[str, float] = field(default_factory=dict)  # by topic, the greatest age of a row's message
    extrinsics: Mapping[str, Sequence[Sequence[float]]] | None = None  # as in `actions.extrinsics`


@dataclass(frozen=True)
class Footage:
    """What can be learnt of a camera's part of an episode without decoding all of it."""

    height: int
    width: int
    codec: str
    lossless: bool
    digest: str  # of the content: the same wherever the file lies and whatever other episodes it holds
    worst_skew_s: float = 0.0  # the largest gap between a row's time and its frame's
    warnings: tuple[str, ...] = ()  # without the names of episode and camera


class Camera(Protocol):
    def probe(self, digests: FileDigests) -> Footage:
        """Describes the frames, or raises InputError unless every row has one."""

    def frames(self) -> Iterator[Frame]:
        """Yields exactly one frame for each row, in order and in bounded memory."""

    def files(self) -> Iterable[Path]:
        """Returns the files that hold the frames, which must not change while the episode is converted."""


class Episode(Protocol):
    """One recording. Its methods, and those of its cameras, are called from several threads at once."""

    @property
    def id(self) -> str: ...

    @property
    def file(self) -> Path:
        """Returns the file to name in a message about this episode's table."""

    def table(self) -> Table:
        """Reads the table, without the videos if the format allows. Raises InputError if it is damaged."""

    def cameras(self) -> Mapping[str, Camera]:
        """Returns the cameras that the settings choose, by short name."""


class Snapshot:
    """The sizes and times that a source's files had before any of them was read."""

    def __init__(self, files: Iterable[Path] = ()) -> None:
        self._signatures = {file.absolute(): _signature(file) for file in files}

    @classmethod
    def of_all(cls, snapshots: Iterable["Snapshot"]) -> "Snapshot":
        joined = cls()
        for each in snapshots:
            joined._signatures |= each._signatures
        return joined

    def check(self, files: Iterable[Path]) -> None:
        """Raises InputError if one of these files has changed since then."""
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
    """An opened source. Opening reads metadata only; a fault of one episode is raised by that episode."""

    format: str  # for people, such as "LeRobot v3.0"
    episodes: Sequence[Episode]
    state_columns: tuple[str, ...] = ()
    action_columns: tuple[str, ...] = ()
    left_out: list[str] = field(default_factory=list)  # depth, audio, unused columns and cameras
    notes: list[str] = field(default_factory=list)  # assumptions, such as a frame rate or a colour order
    warnings: list[str] = field(default_factory=list)
    revision: str | None = None  # the hub commit that was read
    generated: bool = False
    snapshot: Snapshot = field(default_factory=Snapshot)  # egopipe fills in this and the two above
    # What `state` keeps of the state that the robot sends: that one's width, and the dimensions in order.
    state_cut: tuple[int, Sequence[int]] | None = None
    timed_by_cameras: bool = False  # which rows there are then depends on the cameras that are chosen
