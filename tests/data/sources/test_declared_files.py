"""A source's fingerprint covers the files that its reader opens, as the kernel reports them."""

import ctypes
import os
import struct
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources import registry
from egopipe.data.sources.listing import FileTree
from tests.support import formats
from tests.support.bags import write_steady
from tests.support.converting import convert, dag_for
from tests.support.lerobot import edit_tables, encoded, write_lerobot
from tests.support.numbered import numbered_frames, read, shown
from tests.support.rlds import write_numbered

IN_OPEN, IN_ISDIR = 0x20, 0x40000000


@contextmanager
def files_opened_under(root):
    """inotify also sees what FFmpeg, HDF5 and Arrow open."""
    libc, opened = ctypes.CDLL(None), set()
    if not hasattr(libc, "inotify_init1"):
        pytest.skip("needs Linux")
    watcher = libc.inotify_init1(os.O_NONBLOCK)
    folders = [root, *(path for path in root.rglob("*") if path.is_dir())]
    watched = {libc.inotify_add_watch(watcher, os.fsencode(folder), IN_OPEN): folder for folder in folders}
    yield opened
    events = b""
    with suppress(BlockingIOError):
        while True:
            events += os.read(watcher, 2**20)
    os.close(watcher)
    while events:
        watch, mask, _, size = struct.unpack_from("iIII", events)
        if not mask & IN_ISDIR:
            opened.add(watched[watch] / os.fsdecode(events[16 : 16 + size].rstrip(b"\0")))
        events = events[16 + size :]


def video(path, table=True):
    formats.write_video(path, numbered_frames(0, 0, 2))
    if table:
        formats.write_csv(path.with_suffix(".csv"), 0, 2)
    return path


def videos(root):
    for name in ("a", "b", "c"):
        video(root / f"pour/{name}.mp4")
    (root / "labels.csv").write_text("file,label")
    return root


def aloha_with_previews(root):
    for number in range(2):
        formats.write_aloha(root / f"episode_{number}.hdf5", number, 2)
    video(root / "episode_0_video.mp4", table=False)
    return root


def videos_with_foreign_hdf5(root):
    formats.h5py.File(videos(root) / "calibration.h5", "w").close()
    return root


def egoverse(root):
    for number, name in enumerate("ab"):
        spans = [{"text": "fold", "start_idx": 0, "end_idx": 2}]
        group = formats.write_egoverse(root / f"{name}.zarr", number, 2, spans=spans, block=2)
        formats.zarr.open_group(group).create_array(
            "left.obs_keypoints", data=numbered_frames(0, 0, 2)[:, 0, 0]
        )
    return root


def real_robot(root):
    buffer = formats.write_real_robot(root, [2, 2]) / "replay_buffer.zarr"
    formats.zarr.open_group(buffer).create_array("data/stage", data=formats.np.ones((4, 1)))
    return root


def lerobot_with_image_files(root):
    write_lerobot(root, [2], cameras=["top"], image_format="PNG")
    (root / "images").mkdir()
    (root / "images/0.png").write_bytes(encoded(numbered_frames(0, 0, 1)[0], "PNG"))
    cells = [{"bytes": b"", "path": "images/0.png"}] * 2
    edit_tables(root, lambda columns: columns.update({"observation.images.top": cells}))
    return root


def lerobot(version):
    def write(root):
        write_lerobot(root, (2, 2, 2), version, cameras=("top", "depth"))
        (root / "meta/stats.json").write_text("{}")
        return root

    return write


def bags(root):
    for name, storage in (("a", "mcap"), ("b", "sqlite3"), ("c.bag", "ros1")):
        write_steady(root / name, storage=storage)
    return root


SOURCES = {
    "RLDS": (write_numbered, [{"episodes": {"include": ["train/1"]}}]),
    "bags": (bags, [{"episodes": {"exclude": ["a"]}}]),
    "ManiSkill": (lambda root: formats.write_maniskill(root / "trajectory.h5"), []),
    "LeRobot v2.1": (lerobot("v2.1"), [{"episodes": {"exclude": ["0", "2"]}}, {"cameras": []}]),
    "LeRobot v3.0": (lerobot("v3.0"), [{"cameras": ["depth"]}]),
    "LeRobot with image files": (lerobot_with_image_files, []),
    "ALOHA": (aloha_with_previews, [{"episodes": {"exclude": ["episode_1"]}}]),
    "robomimic": (lambda root: formats.write_robomimic(root / "lift.hdf5", [2]), []),
    "EgoVerse": (
        egoverse,
        [{"episodes": {"exclude": ["a"]}}, {"cameras": [], "state": ["left.obs_keypoints"]}],
    ),
    "a buffer": (
        lambda root: formats.write_replay(root / "push.zarr", [2]),
        [{"cameras": [], "state": []}, {"state": ["state[0:2]"], "action": []}],
    ),
    "a zipped buffer": (
        lambda root: formats.zipped(formats.write_replay(root / "p", [2]), root / "p.zip"),
        [],
    ),
    "a real robot": (real_robot, [{"cameras": ["camera_1"], "episodes": {"include": ["1"]}}]),
    "a buffer beside its videos": (lambda root: real_robot(root) / "replay_buffer.zarr", []),
    "videos": (videos, [{"episodes": {"include": ["pour/b"]}}, {"state": [], "action": []}]),
    "videos beside foreign HDF5": (videos_with_foreign_hdf5, []),
    "one video": (lambda root: videos(root) / "pour/b.mp4", []),
}


@pytest.mark.parametrize("name", SOURCES)
def test_the_declared_files_are_the_opened_ones(tmp_path, name):
    write, choices = SOURCES[name]
    source = write(tmp_path)
    (tmp_path / "README.md").write_text("not read")
    for settings in ({}, *choices):
        tree = FileTree.on_disk(source)
        declared = registry.declare(tree, ReadSettings(**settings), FileDigests()).names
        with files_opened_under(tmp_path) as opened:
            for episode in read(source, **settings).episodes:
                episode.table()
                for camera in episode.cameras().values():
                    shown(camera)
                    assert set(camera.files()) <= set(map(tree.file, declared))
        assert set(filter(os.path.exists, map(tree.file, declared))) == opened, settings


def test_no_format_needs_a_heavy_library_to_declare_its_files(tmp_path):
    # Only HDF5 files beside videos or descriptions must be looked into.
    names = [name for name in SOURCES if name not in ("ALOHA", "ManiSkill", "videos beside foreign HDF5")]
    sources = [SOURCES[name][0](tmp_path / name) for name in names]
    script = (
        "import sys; from egopipe.config.loading import load_config;"
        "from egopipe.stages.table import open_dag;"
        "dags = [open_dag(load_config([], [f'datasets.d.source={each}'])) for each in sys.argv[1:]];"
        "[dag.step('convert', 'd').recipe for dag in dags];"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output(
        [sys.executable, "-c", script, *sources], text=True, cwd=tmp_path
    ).split()
    assert "egopipe.data.sources.formats.video" in modules
    assert not {"numpy", "av", "h5py", "pyarrow", "zarr"} & set(modules)


def is_current(source, results):
    return dag_for(source, results).step("convert", "d").is_current()


def test_the_table_beside_a_single_video_counts_and_other_files_do_not(tmp_path):
    source, results = videos(tmp_path) / "pour/b.mp4", tmp_path / "results"
    convert(source, results=results)
    formats.write_csv(tmp_path / "pour/a.csv", 5, 2)
    assert is_current(source, results)
    formats.write_csv(tmp_path / "pour/b.csv", 5, 2)
    assert not is_current(source, results)
    assert convert(source, results=results).episodes[0].state[0, 0] > 5000


def test_results_inside_the_source_are_not_recordings_but_recordings_among_them_are(tmp_path):
    results = videos(tmp_path) / "pour"
    video(results / "sources/hub/owner/name/commit/downloaded.mp4")
    video(results / "run/history/fingerprint/rollout.mp4", table=False)
    assert [each.id for each in convert(tmp_path, results=results).episodes] == ["pour/a", "pour/b", "pour/c"]
    assert is_current(tmp_path, results)
    video(results / "d.mp4")
    assert not is_current(tmp_path, results)


def test_results_that_are_the_source_are_refused(tmp_path):
    with pytest.raises(InputError, match="The results folder is the source"):
        convert(videos(tmp_path), results=tmp_path)


def test_stored_episodes_inside_the_source_are_not_taken_for_egoverse(tmp_path):
    source = egoverse(tmp_path / "data/d")
    for results in (source / "first", source / "second"):
        assert [each.id for each in convert(source, results=results).episodes] == ["a", "b"]
        assert is_current(source, results)
    with pytest.raises(InputError, match="never writes among recordings"):
        convert(source, results=tmp_path)
