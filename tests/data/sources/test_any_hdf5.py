import h5py
import numpy as np
import pytest
import yaml

from egopipe.base.errors import InputError
from egopipe.config.findings import kind_and_text
from tests.support import formats
from tests.support.converting import convert
from tests.support.files import truncate
from tests.support.numbered import assert_exact, assert_frames, fault_of, numbered_frames, read, states

NAMES = {"state": ["robot/qpos"], "action": ["command/joints"]}


def fill(group, episode, length, extra=0):
    group["robot/qpos"] = states(episode, length + extra, 6)
    group["robot/qvel"] = -states(episode, length + extra, 6)
    group["command/joints"] = states(episode, length, 6) + 0.5
    group["observation/head/rgb"] = np.array(
        [*map(formats.jpeg, numbered_frames(0, episode, length + extra))]
    )
    group["observation/wrist/rgb"] = numbered_frames(1, episode, length + extra)
    group["observation/wrist/depth"] = np.zeros((length, 8, 8))
    group["remarks"] = [b"fine"] * length


def write(folder, groups, extra=0):
    """A group of None is a file of its own."""
    folder.mkdir(exist_ok=True)
    for episode, group in enumerate(groups):
        with h5py.File(folder / ("all.h5" if group else f"take{episode}.hdf5"), "a") as file:
            fill(file.create_group(group) if group else file, episode, episode + 2, extra)
    return folder


@pytest.mark.parametrize(
    ("groups", "ids"),
    [
        ([None, None], ["take0", "take1"]),
        (["episode_2", "episode_10"], ["all/episode_2", "all/episode_10"]),
        (["data/2", "data/10"], ["all/2", "all/10"]),
    ],
)
def test_the_proposed_lines_read_the_episodes_exactly(tmp_path, groups, ids):
    with pytest.raises(InputError, match="`state` and `action` must be named") as refused:
        read(write(tmp_path, groups))
    listed, proposed = str(refused.value).split("[] chooses none.")
    assert "robot/qvel" in listed and "2 x 6 float32" in listed
    settings = yaml.safe_load(proposed)
    assert settings == {**NAMES, "cameras": ["observation/head/rgb", "observation/wrist/rgb"]}
    source = read(tmp_path, **settings)
    assert [each.id for each in source.episodes] == ids
    assert list(source.episodes[0].cameras()) == ["head", "wrist"]
    assert_exact(source, [2, 3], 6)


def test_names_find_episodes_in_any_group_and_may_be_sliced(tmp_path):
    file = write(tmp_path, ["day/monday/first", "day/tuesday/late"], extra=1) / "all.h5"
    source = read(file, **NAMES)
    assert [each.id for each in source.episodes] == ["day/monday/first", "day/tuesday/late"]
    assert_exact(source, [2, 3], 6)
    assert "one more observation than actions" in " ".join(source.notes)
    sliced = read(file, state=["robot/qpos[1:3]"], action=[]).episodes[1].table()
    np.testing.assert_array_equal(sliced.state, states(1, 4, 6)[:, 1:3])
    with pytest.raises(InputError, match="so `action` must be named"):
        read(file, state=NAMES["state"])
    with pytest.raises(InputError, match=r"has no column 'robot/qpso'.*robot/qpos"):
        read(file, **NAMES | {"state": ["robot/qpso"]})


def test_the_rate_the_task_and_success_come_from_attributes(tmp_path):
    with h5py.File(write(tmp_path, ["ep0", "ep1"]) / "all.h5", "a") as file:
        file.attrs.update(fps=np.int32(12), task="wipe")
        file["ep1/instruction"], file["ep1"].attrs["success"] = "pour café", False
    tables = [each.table() for each in read(tmp_path, **NAMES).episodes]
    assert [(t.fps, t.tasks, t.outcome) for t in tables] == [
        (12, ("wipe",), None),
        (12, ("pour café",), "failed"),
    ]


def test_other_lengths_and_damaged_files_fault_their_own_episode(tmp_path):
    truncate(write(tmp_path, [None] * 2, extra=2) / "take1.hdf5")
    uneven, damaged = read(tmp_path, **NAMES).episodes
    assert "differ in their number of rows" in fault_of(uneven)
    assert "truncated, damaged or not HDF5" in fault_of(damaged)


def test_a_rate_that_is_only_a_guess_stops_training(tmp_path):
    (warning,) = read(write(tmp_path, [None]), **NAMES).warnings
    assert kind_and_text(warning)[0] == "wrong_rate" and "`fps`" in warning
    assert not read(tmp_path, fps=12, **NAMES).warnings


def test_videos_are_read_as_before_until_arrays_are_named(tmp_path):
    formats.write_video(write(tmp_path, [None]) / "preview.mp4", numbered_frames(0, 0, 2))
    source = read(tmp_path)
    assert [each.id for each in source.episodes] == ["preview"]
    assert "Only the videos" in source.warnings[0] and "take0.hdf5" in source.warnings[0]
    assert_exact(read(tmp_path, **NAMES), [2], 6)


def test_maniskill_needs_no_names(tmp_path):
    source = read(formats.write_maniskill(tmp_path / "trajectory.rgb.h5"))
    assert_exact(source, [3, 3], 9)
    assert list(source.episodes[0].cameras()) == ["base_camera"]
    assert [(e.id, e.table().fps, e.table().outcome) for e in source.episodes] == [
        ("traj_0", 25, "failed"),
        ("traj_1", 25, "succeeded"),
    ]
    assert (
        read(formats.write_maniskill(tmp_path / "state.h5", cameras=False)).state_columns[-1]
        == "obs/extra/obj_pose"
    )


def test_an_aloha_file_may_name_jpeg_rows_outside_its_images(tmp_path):
    with h5py.File(formats.write_aloha(tmp_path / "episode_0.hdf5", 0, 2, cameras=()), "a") as file:
        file["top"] = np.array([*map(formats.jpeg, numbered_frames(0, 0, 2))])
    assert_frames(read(tmp_path, cameras=["top"], color_order="rgb").episodes[0], 0, range(2))


def test_the_real_maniskill_episode_equals_a_plain_read(recordings, tmp_path):
    (stored,) = convert(recordings / "maniskill_so101", results=tmp_path).episodes
    with h5py.File(recordings / "maniskill_so101/trajectory.h5") as file:
        np.testing.assert_array_equal(stored.state, file["traj_0/obs"][:100], strict=True)
        np.testing.assert_array_equal(stored.action, file["traj_0/actions"][:], strict=True)


def test_an_episode_beside_numbered_ones_is_not_passed_over(tmp_path):
    with h5py.File(write(tmp_path, ["episode_0", "episode_1_retry"]) / "all.h5", "a") as file:
        file["calibration/robot/offsets"] = np.zeros(6)
    assert_exact(read(tmp_path, **NAMES), [2, 3], 6)


def test_a_layout_with_action_at_its_top_may_have_one_more_observation(tmp_path):
    with h5py.File(write(tmp_path, [None], extra=1) / "take0.hdf5", "a") as file:
        file.move("command/joints", "action")
    source = read(tmp_path, state=["robot/qpos"], action=["action"])
    np.testing.assert_array_equal(source.episodes[0].table().state, states(0, 3, 6)[:2])
    assert "one more observation than actions" in " ".join(source.notes)


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
@pytest.mark.parametrize("stored_as", [bytes, np.bytes_])  # of variable and of fixed length
def test_a_task_keeps_its_accents(tmp_path, encoding, stored_as):
    with h5py.File(tmp_path / "take.h5", "w") as file:
        file["q"] = file["u"] = np.zeros((2, 3))
        file.attrs["task"] = stored_as("tâche".encode(encoding))
    assert read(tmp_path, state=["q"], action=["u"]).episodes[0].table().tasks == ("tâche",)
