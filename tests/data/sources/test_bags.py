import importlib
import io
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pytest
import yaml
from PIL import Image

from egopipe.base.errors import InputError
from egopipe.data.sources.limits import NotInstalled
from tests.support.bags import JOINTS, TOP, WRIST, frame, joint_values, recording, write_steady
from tests.support.coded import code, read_code
from tests.support.converting import convert, refusal_of, warnings_of
from tests.support.files import truncate
from tests.support.formats import jpeg, write_video
from tests.support.numbered import assert_frames, fault_of, read, shown

STORAGES = {"mcap": "run", "sqlite3": "run", "ros1": "run.bag"}


def latest(times, moment):
    return max(number for number, time in times.items() if time <= moment)


def only_table(path, **settings):
    return read(path, **settings).episodes[0].table()


@pytest.mark.parametrize("storage", STORAGES)
def test_jitter_dropped_messages_and_changing_order_convert_exactly(tmp_path, storage):
    random = np.random.default_rng(7)

    def jittered(count, period, start, dropped=()):
        times = start + period * (np.arange(count) + random.uniform(-0.15, 0.15, count))
        return {number: round(time, 3) for number, time in enumerate(times) if number not in dropped}

    top, wrist = jittered(30, 100 / 3, 20, dropped=[11]), jittered(17, 200 / 3, -30)
    joints, commands = jittered(110, 10, 0, dropped=[50]), jittered(55, 20, 3)
    with recording(tmp_path / "bags" / STORAGES[storage], storage) as bag:
        for number, time in top.items():
            bag.compressed(TOP, time, jpeg(frame(0, 0, number)))
        for number, time in wrist.items():
            bag.raw(WRIST, time, frame(1, 0, number)[..., ::-1], "bgr8", padding=3)
        for topic, times, shift in (("/joint_states", joints, 0), ("/leader/joint_states", commands, 0.125)):
            for number, time in times.items():
                order = random.permutation(len(JOINTS))
                bag.joints(topic, time, np.take(JOINTS, order), np.take(joint_values(number + shift), order))
    store = convert(tmp_path / "bags")

    rows = sorted([*top.values(), (top[10] + top[12]) / 2])
    (episode,) = store.episodes
    assert (episode.id, episode.fps, len(episode), store.manifest.state_names) == ("run", 30, 30, JOINTS)
    assert episode.state.tolist() == [joint_values(latest(joints, row)) for row in rows]
    assert episode.action.tolist() == [joint_values(latest(commands, row) + 0.125) for row in rows]
    assert [*map(read_code, episode.frames("top"))] == [*range(11), 10, *range(12, 30)]
    np.testing.assert_array_equal(episode.frames("wrist"), [frame(1, 0, latest(wrist, row)) for row in rows])
    message = warnings_of(store)
    assert f"{TOP} lacks 1" in message and f"gap is {top[12] - top[10]:.0f} ms" in message
    assert "/joint_states lacks 1 of its messages" in warnings_of(store)
    skew = max(row - joints[latest(joints, row)] for row in rows)
    assert f"{skew:.1f} ms on /joint_states (run)" in " ".join(store.manifest.about["notes"])


@pytest.mark.parametrize(
    ("storage", "compression"),
    [("mcap", "STORAGE"), ("sqlite3", "FILE"), ("sqlite3", "MESSAGE"), ("sqlite3", None), ("ros1", "LZ4")],
)
def test_compressed_bags_in_an_odd_folder(tmp_path, storage, compression):
    write_steady(tmp_path / "plain" / STORAGES[storage], 3, storage=storage, compression=compression)
    assert_frames(read((tmp_path / "plain").rename(tmp_path / "day #1 100%")).episodes[0], 3, range(4))


def test_a_folder_a_file_and_a_glob_name_their_episodes(tmp_path):
    for number in (2, 10):
        write_steady(tmp_path / f"run_{number}", number)
    for source in (tmp_path, tmp_path / "run_*"):
        assert [each.id for each in read(source).episodes] == ["run_2", "run_10"]
    for source in (tmp_path / "run_2", next(tmp_path.glob("run_2/*.mcap"))):
        (episode,) = read(source).episodes
        assert episode.id.startswith("run_2")
        assert_frames(episode, 2, range(4))


def test_joints_from_two_publishers_and_other_commands_and_tasks(tmp_path):
    with recording(tmp_path / "run") as bag:
        for number in range(10):
            time = 100 * number
            bag.joints("/joint_states", time, ["b", "a"], [number + 0.5, number], stamped=False)
            if number % 2 == 0:
                bag.joints("/joint_states", time - 10, ["finger"], [-number], stamped=False)
            bag.raw(WRIST, time + 5, frame(0, 0, number))
            bag.array("/arm_controller/commands", time, [number, 2 * number])
            vectors = (bag.make("geometry_msgs/Vector3", number, 0, z) for z in (1, 2))
            bag.add("/cmd_vel", time, bag.make("geometry_msgs/Twist", *vectors))
        bag.add("/teleop/enabled", 0, bag.make("std_msgs/Bool", True))
        for time, text in ((50, "reach"), (450, "lift")):
            bag.add("/task", time, bag.make("std_msgs/String", text))
    table = only_table(tmp_path)
    assert table.state_names == ("a", "b", "finger")
    assert table.state.tolist() == [[n, n + 0.5, -(n // 2 * 2)] for n in range(10)]
    assert table.action.tolist() == [[n, 2 * n, n, 0, 1, n, 0, 2] for n in range(10)]
    assert table.action_names[1:3] == ("arm_controller/commands.1", "cmd_vel.linear.x")
    assert [table.tasks[n] for n in table.task_index] == ["reach"] * 5 + ["lift"] * 5
    chosen = only_table(tmp_path, state=["finger", "a"], action=["/joint_states.velocity"])
    assert (chosen.state[3].tolist(), chosen.action[3].tolist()) == ([-2, 3], [-3, -3.5, 2])


def test_the_detected_state_leaves_out_the_topics_that_action_names(tmp_path):
    with recording(tmp_path / "bag") as bag:
        for number in range(4):
            bag.joints("/arm/joint_states", 100 * number, JOINTS, joint_values(number))
            bag.joints("/arm/joint_ctrl", 100 * number, JOINTS, joint_values(number + 0.5))
    table = read(tmp_path / "bag", action=["/arm/joint_ctrl"]).episodes[0].table()
    np.testing.assert_array_equal(table.state, table.action - 0.5)


def test_trajectories_give_one_target_and_two_arms_keep_their_joints_apart(tmp_path):
    def write(path, points):
        with recording(path) as bag:
            for n in range(3):
                for sign, arm in ((1, "left"), (-1, "right")):
                    bag.joints(f"/{arm}/joint_states", 100 * n, ["b", "a"], [sign * n, sign])
                wait, none = bag.make("builtin_interfaces/Duration", 0, 0), np.zeros(0)
                point = bag.make(
                    "trajectory_msgs/JointTrajectoryPoint", np.array([n, 9.0]), none, none, none, wait
                )
                message = bag.make(
                    "trajectory_msgs/JointTrajectory", bag.header(None), ["b", "a"], [point] * points
                )
                bag.add("/arm/joint_trajectory", 100 * n - 1, message)
        return path

    table = only_table(write(tmp_path / "one", 1))
    assert table.state_names[1:3] == ("left/joint_states.b", "right/joint_states.a")
    assert (table.state[2].tolist(), table.action[2].tolist()) == ([1, 2, -1, -2], [9, 2])
    assert "trajectories of 2 points" in fault_of(read(write(tmp_path / "two", 2)).episodes[0])


def test_a_camera_on_another_clock_goes_by_receipt_and_a_late_frame_is_not_a_lost_one(tmp_path):
    with recording(tmp_path / "run") as bag:
        for number in range(12):
            late = 60_000 + 70 * (number == 5)
            bag.compressed(TOP, 100 * number + 5 - 60_000, jpeg(frame(0, 0, number)), late=late)
            bag.joints("/joint_states", 100 * number, JOINTS, joint_values(number))
    (episode,) = read(tmp_path).episodes
    assert_frames(episode, 0, range(12))
    assert episode.table().state[:, 0].tolist() == [*range(12)]
    (warning,) = episode.table().warnings
    assert warning.startswith(f"The stamps on {TOP} are 60.00 s from")


def test_rows_last_while_all_topics_do_and_statistics_see_the_same_rows(tmp_path):
    with recording(tmp_path / "run") as bag:
        for number in range(30):
            bag.raw(WRIST, 100 * number, frame(0, 0, number))
        for number in range(100):
            bag.joints("/joint_states", 20 * number, JOINTS, joint_values(number))
        bag.array("/gripper_cmd", 950, [1])
    (episode,) = read(tmp_path).episodes
    assert_frames(episode, 0, range(10, 21))
    first, last = episode.table().warnings[-2:]
    assert "first 0.9 s are dropped, since /gripper_cmd" in first
    assert "last 0.9 s are dropped, since /joint_states" in last
    np.testing.assert_array_equal(only_table(tmp_path, tables_only=True).state, episode.table().state)
    assert only_table(tmp_path, cameras=[]).fps == 50
    steady = only_table(tmp_path, cameras=[], fps=4)
    assert (steady.fps, steady.state[:, 0].tolist()) == (4, [(950 + 250 * n) // 20 for n in range(5)])


def test_image_encodings_and_what_is_no_camera(tmp_path):
    image, png = frame(0, 0, 5), io.BytesIO()
    Image.fromarray(image).save(png, "PNG")
    yuv = 16 + np.asarray(Image.fromarray(image).convert("YCbCr")) * (219 / 255)
    chroma = np.where(np.arange(64) % 2, yuv[..., 2], yuv[..., 1])
    mosaic = image[..., 1:2].copy()
    mosaic[::2, ::2, 0], mosaic[1::2, 1::2, 0] = image[::2, ::2, 0], image[1::2, 1::2, 2]
    Image.fromarray(mosaic[..., 0]).save(packed_mosaic := io.BytesIO(), "PNG")
    yuyv = np.stack([yuv[..., 0], chroma], axis=-1).round().astype(np.uint8)
    with recording(tmp_path / "run") as bag:
        for time in (0, 100):
            bag.raw("/a/image_raw", time, np.dstack([image[..., ::-1], image[..., :1]]), "bgra8")
            bag.raw("/b/image_raw", time, yuyv, "yuv422_yuy2")
            bag.raw("/c/image_raw", time, yuyv[..., ::-1], "yuv422")
            bag.compressed("/d/image_raw/compressed", time, png.getvalue(), "png")
            bag.compressed("/e/compressed", time, jpeg(image[..., ::-1]), "rgb8; jpeg compressed rgb8")
            bag.raw("/d/image_raw", time, image)
            bag.raw("/g/image_raw", time, mosaic, "bayer_rggb8")
            bag.raw("/h/image_raw", time, image[..., ::-1], "8UC3")
            bag.compressed("/i/compressed", time, packed_mosaic.getvalue(), "bayer_rggb8; png compressed ")
            bag.raw("/f/image_rect_raw", time, image[..., :2], "16UC1")
            bag.raw("/infra/image_raw", time, image[..., :1], "mono8")
    source = read(tmp_path)
    assert list(source.episodes[0].cameras()) == [*"abcdeghi"]
    assert "/h/image_raw is 8UC3" in source.episodes[0].table().warnings[0]
    for camera in source.episodes[0].cameras().values():
        pixels = shown(camera)[0]
        assert (
            read_code(pixels) == code(0, 0, 5)
            and np.abs(pixels[14, 16] - image[14, 16].astype(int)).max() < 25
        )
    assert source.left_out == [
        "/d/image_raw (camera)",
        "/f/image_rect_raw (depth)",
        "/infra/image_raw (grey)",
    ]
    grey, raw = (
        read(tmp_path, cameras=["infra", "/d/image_raw"], color_order="bgr").episodes[0].cameras().values()
    )
    np.testing.assert_array_equal(shown(grey)[0], image[..., [0, 0, 0]])
    np.testing.assert_array_equal(shown(raw)[0], image[..., ::-1])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda bag: bag.raw(WRIST, 9000, frame(0, 0, 9)), "is silent for 8.6 s"),
        (lambda bag: bag.raw(WRIST, 450, frame(0, 0, 9)[:8]), "8x64, and the first is 16x64"),
        (lambda bag: bag.raw(WRIST, 450, frame(0, 0, 9), "rgba8"), "no rgba8 image"),
        (lambda bag: bag.raw(WRIST, 450, frame(0, 0, 9), "nv21"), "has the encoding 'nv21'"),
        (lambda bag: bag.joints("/joint_states", 450, ["a"], [1, 2]), "2 values for the joints a"),
        (lambda bag: bag.array("/cmd", 20_000, [1]), "/cmd begins after"),
        (lambda bag: [bag.array("/cmd", n, [1] * n) for n in (1, 2)], "differ in length"),
    ],
)
def test_faults_of_one_bag(tmp_path, spoil, message):
    with recording(tmp_path / "run") as bag:
        for number in range(5):
            bag.raw(WRIST, 100 * number, frame(0, 0, number))
            bag.joints("/joint_states", 100 * number, JOINTS, joint_values(number))
        spoil(bag)
    assert message in fault_of(read(tmp_path).episodes[0])


@pytest.mark.parametrize("storage", STORAGES)
def test_a_truncated_bag_is_named_once_or_skipped(tmp_path, storage):
    for day in "ab":
        bag = write_steady(tmp_path / "bags" / day / STORAGES[storage], storage=storage)
    truncate(bag if bag.is_file() else next(bag.glob("run*")))
    message = refusal_of(tmp_path / "bags")
    assert message.count(f"{bag} is truncated") == 1
    assert [each.id for each in convert(tmp_path / "bags", {"on_bad_episode": "skip"}).episodes] == ["a/run"]
    with pytest.raises(InputError, match="is truncated"):
        read(bag)


def test_a_type_whose_definition_is_unusable_is_named(tmp_path):
    from rosbags.rosbag2 import Writer

    with Writer(tmp_path / "run", version=8) as writer:
        connection = writer.add_connection("/arm", "lab/msg/Arm", msgdef="not a definition (", rihs01="0")
        writer.write(connection, 1, b"\0\1\0\0")
    with pytest.raises(InputError, match=r"no camera.*/arm \(lab/Arm.*not define"):
        read(tmp_path)
    with pytest.raises(InputError, match=r"lab/msg/Arm.*no numbers"):
        read(tmp_path, state=["/arm"])


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "rosbags", None)
    monkeypatch.delitem(sys.modules, "egopipe.data.sources.formats.bags.storage", raising=False)
    with pytest.raises(NotInstalled, match=r"egopipe\[ros\]"):
        importlib.import_module("egopipe.data.sources.formats.bags.storage")


def test_a_bag_without_messages(tmp_path):
    with recording(tmp_path / "run"):
        pass
    with pytest.raises(InputError, match="holds no messages"):
        read(tmp_path)


@pytest.mark.parametrize("ahead", [400, -400])
def test_a_clock_that_is_a_little_ahead_shows_no_future_and_one_behind_is_told(tmp_path, ahead):
    with recording(tmp_path / "run") as bag:
        for number in range(12):
            bag.compressed(TOP, 100 * number + 5 + ahead, jpeg(frame(0, 0, number)), late=25 - ahead)
            bag.joints("/joint_states", 100 * number, JOINTS, joint_values(number))
    table = only_table(tmp_path)
    if ahead > 0:
        assert table.state[:, 0].tolist() == [*range(12)]
    assert TOP in table.warnings[0] and "clock" in table.warnings[0]


def test_messages_that_arrive_in_bursts_keep_their_rate(tmp_path):
    with recording(tmp_path / "run") as bag:
        for number in range(60):
            bag.joints("/joint_states", number // 3 * 60 + number % 3, ["a"], [number], stamped=False)
    table = only_table(tmp_path)
    assert (table.fps, table.state[:, 0].tolist(), table.warnings) == (50, [*range(60)], ())


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_a_split_bag_is_read_in_its_listed_order_and_no_part_is_passed_over(tmp_path, storage):
    folder = tmp_path / "b"
    for name, numbers in (("b", range(3)), ("a", range(3, 6))):
        with recording(tmp_path / name, storage) as bag:
            for number in numbers:
                bag.raw(WRIST, 100 * number, frame(0, 0, number))
    (later,) = tmp_path.glob("a/a*")
    later = later.rename(folder / later.name)
    with pytest.raises(InputError, match=r"which its metadata\.yaml does not list"):
        read(folder)
    metadata = yaml.safe_load((folder / "metadata.yaml").read_text())
    metadata["rosbag2_bagfile_information"]["relative_file_paths"].append(later.name)
    (folder / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    assert_frames(read(folder).episodes[0], 0, range(6))
    later.unlink()
    with pytest.raises(InputError, match="files are missing"):
        read(folder)


def test_a_video_named_after_its_folder_keeps_its_id_beside_a_bag(tmp_path):
    for name in "ab":
        write_video(write_steady(tmp_path / name) / f"{name}.mp4", [frame(0, 0, 0)] * 2)
    assert [each.id for each in read(tmp_path / "*").episodes] == ["a/a", "b/b"]


def test_messages_in_a_write_ahead_log_are_not_passed_over(tmp_path):
    (file,) = write_steady(tmp_path / "run", storage="sqlite3").glob("*.db3")
    with closing(sqlite3.connect(file, isolation_level=None)) as recorder:
        recorder.execute("PRAGMA journal_mode=WAL")
        recorder.execute("UPDATE messages SET timestamp = timestamp + 1")
        with pytest.raises(InputError, match="was not closed"):
            read(tmp_path)
    assert only_table(tmp_path).length == 4
