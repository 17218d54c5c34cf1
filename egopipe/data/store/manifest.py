"""The schema of `manifest.json`, which lists a store's contents with sizes and checksums."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from egopipe.base.errors import InputError, check_format_version
from egopipe.base.files import read_json, write_text
from egopipe.base.hashes import fingerprint
from egopipe.base.machine import without_garbage_collection
from egopipe.data.marks import MARK_TYPES

STORE_FORMAT_VERSION = 1
REPAIR = "Run `egopipe convert` on this dataset to repair it."
FULL_SIZE_KEY = "full_size"  # among a camera's findings: whether its frames have the recorded size
FACTS_KEY = (
    "marks"  # in `about`: by episode, what the columns do not hold, such as `outcome` and `is_attempt`
)
INTRINSICS_KEY = "intrinsics"  # in `about`: by episode and camera, the matrix for the stored frames

Codec = Literal["jpeg", "raw"]


def _stays_inside(path: str) -> str:
    if path.startswith("/") or ".." in path.split("/"):
        raise ValueError("the path leads out of the store")
    return path


InnerPath = Annotated[str, AfterValidator(_stays_inside)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


# Dataclasses, since each episode has a dozen of these and a pydantic model takes several times the memory.
@dataclass(frozen=True, slots=True)
class FileRecord:
    size: int
    sha256: str


@dataclass(frozen=True, slots=True)
class CameraRecord:
    """The size, codec and file of one camera's frames in one episode."""

    height: int
    width: int
    codec: Codec
    shard: InnerPath  # relative to the episode
    seal: str  # a hash of the shard's tail, which identifies it without reading all of it


class EpisodeRecord(_Record):
    """One stored episode. It is also kept in the attributes of the episode's zarr group."""

    id: str
    path: InnerPath  # relative to the store
    length: int
    fps: float
    tasks: tuple[str, ...]
    label: str | None
    state_dim: int | None
    action_dim: int | None
    cameras: dict[str, CameraRecord]
    files: dict[InnerPath, FileRecord]  # relative to the episode
    findings: dict[str, Any] = {}  # what conversion measured, for the report


class Manifest(_Record):
    """A store's episodes, and how they were converted."""

    format_version: int = STORE_FORMAT_VERSION
    generated: bool = False
    state_names: tuple[str, ...] | None = None
    action_names: tuple[str, ...] | None = None
    about: dict[str, Any] = {}  # source, settings, warnings and provenance
    episodes: tuple[EpisodeRecord, ...]

    @property
    def tables_fingerprint(self) -> str:
        """A hash of everything that the normalization statistics depend on."""
        tables = {
            episode.id: [
                episode.length,
                *(_sha256(episode, column_file(name)) for name in ("state", "action")),
            ]
            for episode in self.episodes
        }
        return fingerprint([tables, self.state_names, self.action_names])

    @property
    def frames_fingerprint(self) -> str:
        """A hash of the rest of what training reads: images, tasks, frame rates, the state's selection, and
        the marks of a store that holds attempts.
        """
        hashed = fingerprint(
            {
                episode.id: [
                    {name: _sha256(episode, camera.shard) for name, camera in episode.cameras.items()},
                    episode.fps,
                    episode.tasks,
                    _sha256(episode, column_file("task_index")),
                ]
                for episode in self.episodes
            }
        )
        if cut := self.about.get("state_cut"):
            hashed = fingerprint([hashed, cut])
        if any(self.facts(episode.id).get("is_attempt") for episode in self.episodes):
            marks = {
                episode.id: [
                    *(self.facts(episode.id).get(key) for key in ("is_attempt", "outcome")),
                    *(_sha256(episode, column_file(name)) for name in MARK_TYPES),
                ]
                for episode in self.episodes
            }
            hashed = fingerprint([hashed, marks])
        return hashed

    def facts(self, episode: str) -> dict[str, Any]:
        """Return the fields of an episode's source table that its columns do not hold."""
        return self.about.get(FACTS_KEY, {}).get(episode, {})


def column_file(name: str) -> str:
    """Return the path of a numeric array's single chunk, relative to its episode."""
    return f"{name}/c.0" if name == "task_index" or name in MARK_TYPES else f"{name}/c.0.0"


def _sha256(episode: EpisodeRecord, file: str) -> str | None:
    return episode.files[file].sha256 if file in episode.files else None


def write_manifest(path: Path, manifest: Manifest) -> None:
    write_text(path, manifest.model_dump_json(indent=1) + "\n")


@without_garbage_collection()  # it would scan all records again and again while they are made
def read_manifest(path: Path) -> Manifest:
    """Read and validate a manifest."""
    stored = read_json(path, "Run `egopipe convert` to write the store.")
    version = stored.get("format_version") if isinstance(stored, dict) else None
    check_format_version(version, STORE_FORMAT_VERSION, path)
    try:
        return Manifest.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is damaged at {where}: {first['msg']}. {REPAIR}") from error
