"""What an HDF5 file states, or keeps beside it, comes before what its format assumes."""

import h5py
import numpy as np
import pytest

from egopipe.base.errors import InputError
from tests.support import formats
from tests.support.converting import convert
from tests.support.files import edit_json
from tests.support.lerobot import write_lerobot
from tests.support.numbered import assert_exact, assert_frames, fault_of, numbered_frames, read, states

NAMES = {"state": ["state/arm"], "action": ["action/arm"]}


def write_own(path, episode, length):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file["state/arm"], file["action/arm"] = states(episode, length, 6), states(episode, length, 6) + 0.5
    return path


def write_aloha(path, episode, length):
    return formats.write_aloha(path, episode, length, cameras=())


STATEMENTS = {
    "attribute": lambda file: file.attrs.update(fps=10),
    "text": lambda file: file.attrs.update(FPS="10"),
    "dataset": lambda file: file.update({"additional_info/frequency": 10, "imu/frequency": 200}),
    "attribute of a group": lambda file: file.create_group("metadata").attrs.update(control_hz=10.0),
    "seconds": lambda file: file.update(timestamp=1.7e9 + np.arange(6) / 10.1),
    "nanoseconds": lambda file: file.update(timestamps=17 * 10**17 + np.arange(6) * 10**8),
}


@pytest.mark.parametrize("how", STATEMENTS)
@pytest.mark.parametrize(("write", "names"), [(write_aloha, {}), (write_own, NAMES)], ids=["aloha", "own"])
def test_a_stated_rate_is_used(tmp_path, write, names, how):
    with h5py.File(write(tmp_path / "a.hdf5", 0, 6), "a") as file:
        STATEMENTS[how](file)
        file.attrs["task"] = "wipe"
    source = read(tmp_path, **names)
    assert (source.episodes[0].table().fps, source.episodes[0].table().tasks) == (10, ("wipe",))
    assert "assumed" not in " ".join(source.notes)


def test_the_usual_rate_stays_without_a_statement_and_a_setting_cannot_contradict_one(tmp_path):
    with h5py.File(write_aloha(tmp_path / "a.hdf5", 0, 6), "a") as file:
        file["imu/frequency"], file["time"] = 200, np.arange(6)
    assert read(tmp_path).episodes[0].table().fps == 50
    with h5py.File(tmp_path / "a.hdf5", "a") as file:
        file.attrs["fps"] = 10
    with pytest.raises(InputError, match="true_fps"):
        read(tmp_path, fps=50)


def test_a_group_named_action_is_not_alohas(tmp_path):
    with h5py.File(write_own(tmp_path / "a.hdf5", 0, 3), "a") as file:
        file["vision/head/colors"] = np.array([*map(formats.jpeg, numbered_frames(0, 0, 3))])
    assert_exact(read(tmp_path, **NAMES), [3], 6)


@pytest.mark.parametrize(
    ("write", "names", "width", "suffix", "spare"),
    [(write_own, NAMES, 6, ".mp4", 0), (write_aloha, {}, 14, ".mkv", 1)],
)
def test_each_file_gets_the_video_of_its_name(tmp_path, write, names, width, suffix, spare):
    for episode in range(2):
        file = write(tmp_path / "source" / f"{episode}.hdf5", episode, episode + 3)
        formats.write_video(
            file.with_suffix(suffix), numbered_frames(0, episode, episode + 3 + spare), fps=12
        )
    source = read(file.parent, **names)
    assert_exact(source, [3, 4], width)
    assert source.episodes[0].table().fps == 12
    assert_frames(read(file, **names, cameras=["video"]).episodes[0], 1, range(4))
    assert not read(file, **names, cameras=[]).episodes[0].cameras()

    before = convert(file.parent, names).episodes[1].record.path
    formats.write_video(file.with_suffix(suffix), numbered_frames(1, 1, 4), fps=12)
    assert convert(file.parent, names).episodes[1].record.path != before
    formats.write_video(file.with_suffix(suffix), numbered_frames(0, 1, 9), fps=12)
    assert "has 9 frames" in fault_of(read(file.parent, **names).episodes[1])
    file.with_suffix(suffix).unlink()
    assert "no video of the same name" in fault_of(read(file.parent, **names).episodes[1])


def test_a_video_beside_a_file_with_cameras_is_a_preview(tmp_path):
    formats.write_video(
        formats.write_aloha(tmp_path / "a.hdf5", 0, 3).with_suffix(".mp4"), numbered_frames(0, 0, 9)
    )
    assert "video" not in read(tmp_path).episodes[0].cameras()


def test_lerobot_in_another_storage_format_is_named(tmp_path):
    edit_json(write_lerobot(tmp_path, [2], cameras=[]) / "meta/info.json", storage_format="lance")
    with pytest.raises(InputError, match="storage_format 'lance'"):
        read(tmp_path)
