"""Running `export --dataset`, and reading a LeRobot v3.0 dataset by the format's rules alone."""

import json

import av
import numpy as np
import pyarrow.parquet as pq
import yaml

from tests.support.projects import Project

_TOLERANCE = 1e-4  # LeRobot's, in seconds


def export_dataset(folder, source, *, out="out", status=0, **settings):
    """Export a source from a project in `folder`, and return what was printed."""
    project = Project(folder)
    project.config.parent.mkdir(exist_ok=True)
    source = list(map(str, source)) if isinstance(source, list) else str(source)
    project.config.write_text(yaml.safe_dump({"datasets": {"mine": {"source": source, **settings}}}))
    return project.say("export", "--dataset=mine", "--format=lerobot", f"--out={out}", status=status)


def episodes_in(root):
    """Return each episode's listing, with its columns, its frames' `task`, and its frames by camera."""
    info = json.loads((root / "meta/info.json").read_text())
    tasks = pq.read_table(root / "meta/tasks.parquet")["task"].to_pylist()
    episodes = pq.read_table(root / "meta/episodes").to_pylist()
    table = pq.read_table(root / "data")
    for each in episodes:
        rows = table.slice(each["dataset_from_index"], each["length"]).to_pydict()
        each |= rows | {"task": [tasks[number] for number in rows["task_index"]]}
        for key in (key for key, feature in info["features"].items() if feature["dtype"] == "video"):
            place = {name: each[f"videos/{key}/{name}"] for name in ("chunk_index", "file_index")}
            times = each[f"videos/{key}/from_timestamp"] + np.array(rows["timestamp"])
            frames = _frames_at(root / info["video_path"].format(video_key=key, **place), times)
            assert list(frames.shape[1:]) == info["features"][key]["shape"]
            each[key.removeprefix("observation.images.")] = frames
    return episodes


def _frames_at(path, times):
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    assert not any(frame.side_data.get("DISPLAYMATRIX") for frame in frames)
    found = [[frame for frame in frames if abs(frame.time - time) < _TOLERANCE] for time in times]
    return np.stack([frame.to_ndarray(format="rgb24") for (frame,) in found])


def packets_in(folder):
    """Return the video packets of a folder's MP4 files, in order."""
    packets = []
    for path in sorted(folder.rglob("*.mp4")):
        with av.open(str(path)) as container:
            packets += [bytes(packet) for packet in container.demux(video=0) if packet.size]
    return packets
