"""Small stores, written directly."""

from dataclasses import dataclass, field

import numpy as np
import simplejpeg

from egopipe.data.store import open_store
from egopipe.data.store.manifest import Manifest, write_manifest
from egopipe.data.store.writing import EpisodeWriter, episode_path


@dataclass
class Recorded:
    id: str
    state: np.ndarray | None
    action: np.ndarray | None
    images: dict = field(default_factory=dict)  # camera -> uint8 (T, H, W, 3)
    fps: float = 10.0
    tasks: tuple = ("a task",)
    task_index: np.ndarray | None = None
    label: str | None = None
    marks: dict = field(default_factory=dict)
    is_attempt: bool = False
    outcome: str | None = None

    def __len__(self):
        return next(
            len(rows) for rows in (self.state, self.action, *self.images.values()) if rows is not None
        )


def random_episodes(lengths, cameras=("top",), width=3, frame_shape=(8, 12), seed=0, **details):
    rng = np.random.default_rng(seed)
    return [
        Recorded(
            id=str(number),
            state=rng.normal(size=(length, width)).astype(np.float32),
            action=rng.normal(size=(length, width)).astype(np.float32),
            images={camera: rng.integers(0, 256, (length, *frame_shape, 3), np.uint8) for camera in cameras},
            **details,
        )
        for number, length in enumerate(lengths)
    ]


def write_store(folder, episodes, codec="raw", **manifest_fields):
    records = []
    for episode in episodes:
        with EpisodeWriter(folder, episode_path(episode.id, "0"), len(episode)) as writer:
            for camera, frames in episode.images.items():
                encoded = (simplejpeg.encode_jpeg(f, 95) if codec == "jpeg" else f.tobytes() for f in frames)
                writer.add_camera(camera, encoded, *frames.shape[1:3], codec)
            table = (episode.state, episode.action, episode.tasks, episode.task_index, episode.label)
            records.append(writer.commit(episode.id, episode.fps, *table, marks=episode.marks))
    facts = {e.id: {"is_attempt": e.is_attempt, "outcome": e.outcome} for e in episodes}
    if facts := {id_: own for id_, own in facts.items() if any(own.values())}:
        manifest_fields["about"] = {**manifest_fields.get("about", {}), "marks": facts}
    write_manifest(folder / "manifest.json", Manifest(episodes=records, **manifest_fields))
    return open_store(folder)
