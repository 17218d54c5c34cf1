"""Parses a dataset's `meta/` folder. Where it disagrees with the data files, those are trusted."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from egopipe.base.errors import InputError
from egopipe.base.files import read_json
from egopipe.base.text import decode, truth_of
from egopipe.data.lerobot_files.layout import ABOUT
from egopipe.data.sources import limits
from egopipe.data.sources.io.parquet import read_rows

VERSIONS = ("v2.0", "v2.1", "v3.0")
RESTORE = "Correct the file, or copy or download it again."

_Share = Annotated[float, Field(ge=0, le=1)]
_Model = TypeVar("_Model", bound=BaseModel)


class LenientModel(BaseModel):
    """A pydantic model that ignores extra fields, since recorders add their own."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class InfoFeature(LenientModel):
    dtype: Any = None
    shape: Any = None
    names: Any = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None


class Info(LenientModel):
    codebase_version: str
    features: dict[str, InfoFeature]
    fps: Annotated[float, Field(gt=0)] | None = None
    chunks_size: int | None = None
    data_path: str | None = None
    video_path: str | None = None
    total_episodes: Any = None
    total_frames: Any = None

    @property
    def shares_files(self) -> bool:
        """Returns whether a file may hold several episodes."""
        return self.codebase_version == "v3.0"


class VideoPlace(LenientModel):
    """The video file and time span that the v3.0 episode list gives one camera of one episode."""

    chunk_index: int = 0
    file_index: int = 0
    from_timestamp: float | None = None
    to_timestamp: float | None = None


def _as_texts(value: Any) -> Any:
    return [value] if isinstance(value, str) else value or []


class EpisodeEntry(LenientModel):
    """One row of the list of episodes."""

    episode_index: Annotated[int, Field(ge=0, lt=2**63)]
    length: int | None = None
    tasks: Annotated[tuple[str, ...], BeforeValidator(_as_texts)] = ()
    chunk_index: int = Field(0, alias="data/chunk_index")
    file_index: int = Field(0, alias="data/file_index")
    dataset_from_index: int | None = None
    dataset_to_index: int | None = None
    videos: dict[str, VideoPlace] = Field({}, alias="videos/")
    success: Annotated[bool | None, BeforeValidator(truth_of)] = Field(
        None, validation_alias=AliasChoices("success", "is_success", "episode_success")
    )
    is_attempt: Annotated[bool | None, BeforeValidator(truth_of)] = None


class _Task(LenientModel):
    task_index: int
    task: str


class _Crop(LenientModel):
    edges: tuple[_Share, _Share, _Share, _Share]
    whole: tuple[PositiveInt, PositiveInt]


class FrameEdit(LenientModel):
    """What `rollout --record` has done to one camera's frames."""

    turn: int = 0
    flip: str | None = None
    crop: _Crop | None = None


class _About(LenientModel):
    frame_edits: dict[str, FrameEdit] = {}
    env: str | None = None  # this and `seeds` are those of `rollout --record`
    seeds: tuple[int, int] | None = None
    attempted_seeds: list[tuple[str, int, int]] = []  # an export's, which may hold several rollouts


def read_attempted_seeds(root: Path) -> list[tuple[str, int, int]]:
    """Returns the environment, first seed and last seed of each recorded rollout in a dataset."""
    path = root / ABOUT
    about = validated(_About, read_object(path), path) if path.exists() else _About()
    return [(about.env, *about.seeds)] if about.env and about.seeds else about.attempted_seeds


def read_frame_edits(root: Path) -> dict[str, FrameEdit]:
    path = root / ABOUT
    return validated(_About, read_object(path), path).frame_edits if path.exists() else {}


def read_info(root: Path) -> Info:
    path = root / "meta/info.json"
    stored = read_object(path)
    version = "v" + str(stored.get("codebase_version")).removeprefix("v")
    if version not in VERSIONS:
        raise unsupported_version(path, stored.get("codebase_version"))
    if (storage := stored.get("storage_format")) not in (None, "lerobot"):
        raise InputError(
            f"{path} has the storage_format {storage!r}, which egopipe does not read. Save the dataset in "
            "LeRobot's default format, with parquet tables."
        )
    return validated(Info, {**stored, "codebase_version": version}, path)


def unsupported_version(path: Path, version: object) -> InputError:
    return InputError(
        f"{path} has the unsupported codebase_version {version!r}; egopipe reads {', '.join(VERSIONS)}. "
        "Convert an older dataset with LeRobot's scripts, or upgrade egopipe for a newer one."
    )


def read_object(path: Path) -> dict[str, Any]:
    limits.check_metadata_file(path)
    stored = read_json(path, RESTORE)
    if not isinstance(stored, dict):
        raise InputError(f"{path} should hold a JSON object. {RESTORE}")
    return stored


def validated(model: type[_Model], value: object, where: object) -> _Model:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "the entry"
        raise InputError(f"{where}: {field} is not valid: {first['msg']}. {RESTORE}") from error


def read_listings(root: Path, info: Info, warn: Callable[[str], None]) -> list[EpisodeEntry]:
    """Reads the episode list, from parquet in v3.0 and from JSON lines before."""
    if info.shares_files:
        where = root / "meta/episodes"
        files = sorted(file for file in where.rglob("*.parquet") if not file.name.startswith("."))
        if not files:
            raise InputError(
                f"{where} holds no list of episodes. A recorder writes it when it finishes, so the "
                "recording may have been interrupted. Copy or download the dataset again."
            )
        rows = [(file, _nest_videos(row)) for file in files for row in read_rows(file, skip_prefix="stats/")]
    else:
        where = root / "meta/episodes.jsonl"
        rows = _read_json_lines(where)

    limits.check_episodes(len(rows), where)
    listings: dict[int, EpisodeEntry] = {}
    for place, row in rows:
        listing = validated(EpisodeEntry, row, place)
        if earlier := listings.get(listing.episode_index):
            twice = f"{where} lists episode {listing.episode_index} twice"
            if info.shares_files and earlier != listing:
                raise InputError(f"{twice}, differently. Remove the wrong row.")
            warn(f"{twice}. It is used once.")
        listings[listing.episode_index] = listing
    return list(listings.values())


def _nest_videos(row: dict[str, Any]) -> dict[str, Any]:
    """Groups a row's flat `videos/KEY/FIELD` columns by camera."""
    videos: dict[str, dict[str, Any]] = {}
    for column, value in row.items():
        if column.startswith("videos/") and value is not None:
            key, _, field = column.removeprefix("videos/").rpartition("/")
            videos.setdefault(key, {})[field] = value
    return {**row, "videos/": videos}


def read_tasks(root: Path, info: Info) -> dict[int, str]:
    """Returns the text of each `task_index`, or nothing if the dataset has no list of tasks."""
    table, lines = root / "meta/tasks.parquet", root / "meta/tasks.jsonl"
    if table.exists() and (info.shares_files or not lines.exists()):
        # The text is the index of a pandas table, whose column has a name only in later releases.
        rows = [
            (table, {"task": row.get("__index_level_0__"), "task_index": number, **row})
            for number, row in enumerate(read_rows(table))
        ]
    else:
        rows = _read_json_lines(lines) if lines.exists() and lines.stat().st_size else []
    tasks = (validated(_Task, row, place) for place, row in rows)
    return {task.task_index: task.task for task in tasks}


def _read_json_lines(path: Path) -> list[tuple[Any, Any]]:
    """Returns each line's place, for messages, and its value."""
    limits.check_metadata_file(path)
    data = path.read_bytes()
    limits.check_episodes(data.count(b"\n"), path)
    rows = []
    place = str(path)
    try:
        for number, line in enumerate(decode(data).split("\n"), start=1):
            place = f"{path}, line {number}"
            if line.strip():
                rows.append((place, json.loads(line)))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place} is not valid JSON: {error}. {RESTORE}") from error
    return rows
