"""Open a store and read its episodes."""

import copy
import hashlib
import io
import operator
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from egopipe.base.errors import InputError, suggest
from egopipe.base.files import natural_key
from egopipe.data.marks import MARK_TYPES, failed_among
from egopipe.data.store.manifest import (
    INTRINSICS_KEY,
    REPAIR,
    EpisodeRecord,
    Manifest,
    column_file,
    read_manifest,
)
from egopipe.data.store.shards import Shard
from egopipe.data.store.zarr_layout import CRC_SIZE
from egopipe.layout import MANIFEST

STARTS_KEY = "sample starts"  # among the findings of an episode that keeps only some of its observations


class StoredEpisode:
    """One episode of a store.

    It holds no data and no open file: each column is read and checked on access.

    Attributes:
        is_attempt: Whether a policy acted in it. Otherwise it is a demonstration.
        succeeded: Its outcome, or None if the source gives none.
    """

    def __init__(
        self,
        store_folder: Path,
        record: EpisodeRecord,
        is_attempt: bool = False,
        succeeded: bool | None = None,
    ) -> None:
        self._store_folder = store_folder
        self.record = record
        self.id = record.id
        self.fps = record.fps
        self.tasks = record.tasks
        self.label = record.label
        self.cameras = tuple(record.cameras)
        self.is_attempt, self.succeeded = is_attempt, succeeded
        self._checked: tuple[str, ...] = ()

    def __len__(self) -> int:
        return self.record.length

    def __repr__(self) -> str:
        return f"<episode {self.id!r}: {len(self)} frames>"

    @property
    def state(self) -> np.ndarray | None:
        """The recorded state as float32 (T, D), or None if there is none."""
        return self._column("state", "<f4")

    @property
    def action(self) -> np.ndarray | None:
        """The recorded action as float32 (T, D), or None if there is none."""
        return self._column("action", "<f4")

    @property
    def task_index(self) -> np.ndarray:
        """Each frame's index into `tasks`, as int32 (T,)."""
        column = self._column("task_index", "<i4")
        return np.zeros(len(self), np.int32) if column is None else column[:, 0]

    @property
    def marks(self) -> dict[str, np.ndarray]:
        """The marks that the source has, each of shape (T,).

        `intervention` (bool) is set where a person has taken over, and `awaiting_policy` (bool) where the
        client held the robot. `reward` (float32) and `success` (bool) are the result of the frame's action.
        """
        columns = {name: self._column(name, dtype) for name, dtype in MARK_TYPES.items()}
        return {name: column[:, 0] for name, column in columns.items() if column is not None}

    @property
    def interventions(self) -> np.ndarray:
        """Whether a person has taken over, for each frame. It is all False without that mark."""
        return self.marks.get("intervention", np.zeros(len(self), bool))

    @property
    def sample_starts(self) -> np.ndarray | None:
        """A mask of the frames whose observation was kept, or None if all were."""
        starts = self.record.findings.get(STARTS_KEY)
        return None if starts is None else np.isin(np.arange(len(self)), starts["frames"])

    def frames(self, camera: str, indices: Iterable[int] | None = None) -> np.ndarray:
        """Decode frames as uint8 RGB (n, H, W, 3).

        Args:
            camera: One of `cameras`.
            indices: The frames to decode. The default is all of them.
        """
        shard, record = self.open_shard(camera), self.record.cameras[camera]
        wanted = range(len(self)) if indices is None else [operator.index(index) for index in indices]
        frames = np.empty((len(wanted), record.height, record.width, 3), np.uint8)
        for index, out in zip(wanted, frames, strict=True):
            if not -len(self) <= index < len(self):
                raise IndexError(f"Episode {self.id} has {len(self)} frames, so it has no frame {index}.")
            shard.decode_into(index % len(self), out)
        return frames

    def open_shard(self, camera: str) -> Shard:
        """Return a reader for one camera's frames."""
        if camera not in self.cameras:
            raise InputError(f"Episode {self.id} has no camera {camera!r}. {suggest(camera, self.cameras)}")
        return Shard(self._store_folder, self.record, camera)

    def rows(self, name: str, start: int, stop: int) -> np.ndarray:
        """Read rows `start` to `stop` of the state, action or task_index.

        The first call verifies the whole column's checksum.
        """
        if name not in self._checked:
            whole = getattr(self, name)
            self._checked += (name,)
            return whole[start:stop]
        width = {"state": self.record.state_dim, "action": self.record.action_dim}.get(name)
        rows = np.empty((stop - start, width), "<f4") if width else np.empty(stop - start, "<i4")
        try:
            with io.FileIO(f"{self._store_folder}/{self.record.path}/{column_file(name)}") as file:
                if os.preadv(file.fileno(), [rows.data], start * rows.strides[0]) == rows.nbytes:
                    return rows
        except FileNotFoundError:
            pass
        return getattr(self, name)[start:stop]  # a full read raises the error that names the damage

    def _column(self, name: str, dtype: str) -> np.ndarray | None:
        """Read a whole column and verify its checksum. Return None if the episode has no such column."""
        written = self.record.files.get(column_file(name))
        if written is None:
            return None
        path = self._store_folder / self.record.path / column_file(name)
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            raise InputError(f"{path} (episode {self.id}) is missing. {REPAIR}") from None
        if hashlib.sha256(data).hexdigest() != written.sha256:
            raise InputError(f"{path} (episode {self.id}) is damaged: it fails its checksum. {REPAIR}")
        return np.frombuffer(memoryview(data)[:-CRC_SIZE], dtype).reshape(len(self), -1).copy()


class Store:
    """A converted dataset. All episodes have the same state and action widths; their cameras may differ."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest
        records = sorted(manifest.episodes, key=lambda record: natural_key(record.id))
        outcomes = {record.id: manifest.facts(record.id).get("outcome") for record in records}
        succeeded = {id_: True for id_, outcome in outcomes.items() if outcome == "succeeded"}
        succeeded |= dict.fromkeys(failed_among(outcomes), False)
        self.episodes = [
            StoredEpisode(
                path, each, manifest.facts(each.id).get("is_attempt", False), succeeded.get(each.id)
            )
            for each in records
        ]
        self.cameras = tuple(sorted({camera for record in records for camera in record.cameras}))
        self.state_dim = records[0].state_dim if records else None
        self.action_dim = records[0].action_dim if records else None

    def __repr__(self) -> str:
        return f"<store {self.path}: {len(self.episodes)} episodes>"

    def joined_by(self, others: Iterable["Store"]) -> "Store":
        """Return a view that also has the episodes of other stores of this robot. The manifest is its own."""
        joined = copy.copy(self)
        joined.episodes = [episode for store in (self, *others) for episode in store.episodes]
        return joined

    def intrinsics(self, episode: str) -> dict[str, np.ndarray]:
        """Return a 3x3 matrix for each camera of an episode whose intrinsics are known.

        It takes a point in the recording camera's frame (x right, y down, z forward) to homogeneous pixels of
        the stored frames, after any turn, flip, crop and scaling.
        """
        own = self.manifest.about.get(INTRINSICS_KEY, {}).get(episode, {})
        return {camera: np.array(matrix) for camera, matrix in own.items()}

    def frame_sizes(self) -> dict[str, tuple[int, int]]:
        """Return each camera's largest height and width over all episodes."""
        sizes = dict.fromkeys(self.cameras, (0, 0))
        for episode in self.episodes:
            for name, camera in episode.record.cameras.items():
                sizes[name] = max(sizes[name][0], camera.height), max(sizes[name][1], camera.width)
        return sizes


def open_store(path: str | Path) -> Store:
    """Open a store.

    Args:
        path: The folder that `egopipe convert` wrote, such as `results/data/aloha_pen`, or its manifest.
    """
    folder = Path(path).absolute()
    if folder.name == MANIFEST:
        folder = folder.parent
    return Store(folder, read_manifest(folder / MANIFEST))
