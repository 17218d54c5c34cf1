"""Each kind of wrong data stops training until its own remedy mends it, and similar sound data does not."""

import re

import h5py
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from egopipe.actions import ActionSpace
from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings
from egopipe.config.findings import stopping
from egopipe.data.checks.finding import Finding, unaccepted
from egopipe.stages.convert.legacy import with_kinds
from egopipe_client.recording import EpisodeRecorder
from tests.support.converting import convert, stop_of
from tests.support.formats import write_replay
from tests.support.lerobot import edit_table, edit_tables, table_file, write_lerobot
from tests.support.motions import following, notes_on, remedy_in, said_by, wave, write_demos, write_motions

FORMATS = ["lerobot", "robomimic", "aloha"]


def record(folder, kind, episodes):
    """Write (state, action) pairs in one of `FORMATS`, and return the source."""
    folder /= "source"
    if kind == "lerobot":
        names = [[f"joint_{n}" for n in range(rows.shape[1])] for rows in episodes[0]]
        return write_motions(folder, episodes, *names)
    if kind == "robomimic":
        return write_demos(folder / "a.hdf5", [{"obs/joint_pos": s, "actions": a} for s, a in episodes])
    folder.mkdir()
    for number, (state, action) in enumerate(episodes):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["observations/qpos"], file["action"] = state, action
    return folder


def kinds_in(text):
    return re.findall(r"^  (\w+): ", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("kind", "factor", "count", "width"),
    [("lerobot", np.pi / 180, 12, 6), ("robomimic", 1000, 5, 3), ("aloha", 0.01, 30, 14)],
)
def test_other_units(tmp_path, kind, factor, count, width):
    true = [following(30 * wave(number, 61, width) + 60) for number in range(count)]
    source = record(tmp_path, kind, [*true[:-2], *((s * factor, a * factor) for s, a in true[-2:])])
    stop = stop_of(source)
    assert kinds_in(stop) == ["other_units"]
    mended = remedy_in(stop, "rescale")
    assert stop_of(source, mended) == ""
    for episode, tables in zip(convert(source, mended).episodes, true, strict=True):
        np.testing.assert_allclose([episode.state, episode.action], tables, rtol=1e-5)


@pytest.mark.parametrize("is_short", [True, False])
def test_small_steps_are_other_units_only_if_the_robot_moves_as_far(tmp_path, is_short):
    paths = [0.6 + 0.2 * wave(number, 61, 3) for number in range(8)]
    steps = [np.diff(each, axis=0) for each in paths]
    for number in (2, 5):
        steps[number] /= 100
        if is_short:
            paths[number] = 0.6 + (paths[number] - 0.6) / 100
    episodes = [(path[:-1], step) for path, step in zip(paths, steps, strict=True)]
    assert kinds_in(stop_of(record(tmp_path, "lerobot", episodes))) == ([] if is_short else ["other_units"])


def pointing_down(seed, frames, sway):
    """The rotations of a gripper that points down, where w is near 0, and wobbles by `sway` radians."""
    return Rotation.from_euler("xyz", [np.pi, 0, 0] + sway * wave(seed, frames, 3))


@pytest.mark.parametrize(
    ("kind", "scalar_first", "decimals", "delta"),
    [("lerobot", False, 7, None), ("robomimic", True, 3, None), ("aloha", True, 7, "0-6")],
)
def test_quaternions_that_flip(tmp_path, kind, scalar_first, decimals, delta):
    rotations = [pointing_down(number, 91, 0.1) for number in range(3)]
    poses = [
        np.hstack([wave(9 + n, 91, 3), each.as_quat(True, scalar_first=scalar_first), np.zeros((91, 1))])
        for n, each in enumerate(rotations)
    ]
    source = record(tmp_path, kind, [following(each.round(decimals)) for each in poses])
    stop = stop_of(source, {"actions.delta": delta})
    assert kinds_in(stop) == ["quaternion_flips"]
    actions = {"horizon": 90, "delta": delta, **remedy_in(stop, "actions")["actions"]}
    assert stop_of(source, {"actions": actions}) == ""

    space = ActionSpace(ActionSettings(**actions), 8, 8)
    space = ActionSpace(
        ActionSettings.model_validate_json(space.settings.model_dump_json()), 8, 8
    )  # as served
    for episode, true in zip(convert(source).episodes, rotations, strict=True):
        assert np.abs(np.diff(episode.action, axis=0)).max() > 1.9
        chunks = space.encode_actions(episode.state, np.tile(episode.action, (90, 1, 1)))
        assert np.ptp(space.encode_state(episode.state)[:, 3:7], axis=0).max() < 0.12
        assert np.ptp(chunks[..., 3:7], axis=(0, 1)).max() < 0.24
        played = space.decode_actions(episode.state, chunks)[7, :, 3:7]
        assert (
            Rotation.from_quat(played, scalar_first=scalar_first) * true[1:].inv()
        ).magnitude().max() < 3e-3


@pytest.mark.parametrize("other_sign", [False, True])
def test_quaternions_of_one_sign_are_sound_unless_an_episode_has_the_other(tmp_path, other_sign):
    poses = [pointing_down(number, 41, 0.1).as_quat() for number in range(3)]
    poses[1] *= -1 if other_sign else 1
    stop = stop_of(record(tmp_path, "lerobot", list(map(following, poses))))
    assert kinds_in(stop) == ["quaternion_flips"] * other_sign


@pytest.mark.parametrize(
    ("entry", "around", "words"),
    [("0-2", [1, 0, 0, 0], "four in a row"), ("0-3", 1, "four for a quaternion"), ("0-3", [0] * 4, "four")],
)
def test_a_quaternion_needs_four_dimensions_and_four_numbers(entry, around, words):
    with pytest.raises((InputError, ValueError), match=words):
        ActionSpace(ActionSettings(wrap={entry: {"unit": "quaternion", "around": around}}), 4, 4)


@pytest.mark.parametrize(
    ("kind", "width", "commands"), [(FORMATS[0], 6, 6), (FORMATS[1], 14, 7), (FORMATS[2], 2, 2)]
)
def test_the_action_inside_the_state(tmp_path, kind, width, commands):
    targets = [following(wave(number, 41, width)) for number in range(3)]
    true = [(0.99 * reached, action) for reached, action in targets]
    source = record(tmp_path, kind, [(np.hstack([a[:, :commands], s]), a) for s, a in true])
    stop = stop_of(source)
    assert kinds_in(stop) == ["action_in_state"]
    mended = remedy_in(stop, "state")
    assert stop_of(source, mended) == ""
    for episode, (state, _) in zip(convert(source, mended).episodes, true, strict=True):
        np.testing.assert_array_equal(episode.state, state)


def test_an_action_that_is_the_state_stops_unless_the_config_says_so(tmp_path):
    source = record(tmp_path, "lerobot", [(wave(number, 40, 3),) * 2 for number in range(3)])
    assert kinds_in(stop_of(source)) == ["action_in_state"]
    assert stop_of(source, dict.fromkeys(("state", "action"), "observation.state")) == ""


def test_one_episode_whose_action_is_its_state_is_left_out(tmp_path):
    episodes = [following(wave(number, 41, 3)) for number in range(3)]
    source = record(tmp_path, "lerobot", [*episodes, (wave(3, 40, 3),) * 2])
    assert remedy_in(stop_of(source), "episodes") == {"episodes": {"exclude": ["3"]}}


def test_a_gripper_that_reports_its_command_is_harmless(tmp_path):
    episodes = [following(wave(number, 41, 7)) for number in range(3)]
    episodes = [(np.hstack([state[:, :6], action[:, 6:]]), action) for state, action in episodes]
    (note,) = notes_on(record(tmp_path, "lerobot", episodes))
    assert "joint_6" in note


@pytest.mark.parametrize(
    ("kind", "every", "scale", "stops"),
    [("lerobot", 3, 1, True), ("aloha", 2, 57, True), ("robomimic", 20, 1, True), ("lerobot", 70, 1, False)],
)
def test_readings_that_drop_to_zero(tmp_path, kind, every, scale, stops):
    episodes = [following(scale * (1 + wave(number, 121, 6) / 3)) for number in range(3)]
    episodes[1] = (np.where(np.arange(120)[:, None] % every == 1, 0, episodes[1][0]), episodes[1][1])
    source = record(tmp_path, kind, episodes)
    stop = stop_of(source)
    assert kinds_in(stop) == ["jumping_values"] * stops
    if stops:
        assert [each.id[-1] for each in convert(source, remedy_in(stop, "episodes")).episodes] == ["0", "2"]


def film(folder, count, seed, edit):
    """Episodes of one scene, each with its own noise."""
    scene = np.random.default_rng(0).integers(40, 200, (4, 4, 3)).repeat(6, axis=0).repeat(8, axis=1)
    folder.mkdir(parents=True)
    for number in range(count):
        noise = np.random.default_rng([seed, number]).integers(0, 30, (12, *scene.shape))
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["observations/qpos"], file["action"] = following(wave(10 * seed + number, 13, 3))
            file["observations/images/top"] = edit(np.uint8(scene + noise))
    return folder


@pytest.mark.parametrize(
    ("edit", "kind"),
    [
        (lambda frames: np.rot90(frames, 2, (1, 2)), "turned_camera"),
        (lambda frames: np.rot90(frames, 1, (1, 2)), "turned_camera"),
        (lambda frames: frames[:, :, ::-1], "turned_camera"),
        (lambda frames: frames[..., ::-1], "swapped_colors"),
        (lambda frames: frames // 2, None),
        (lambda frames: np.roll(frames, 8, axis=2), None),
    ],
    ids=["upside down", "on its side", "mirrored", "BGR", "darker", "moved"],
)
def test_a_recording_whose_camera_is_turned_or_swapped(tmp_path, edit, kind):
    days = [film(tmp_path / "monday", 3, 1, np.copy), film(tmp_path / "tuesday", 2, 2, edit)]
    merged = {"source": list(map(str, days))}
    stop = stop_of(days[0], merged)
    assert kinds_in(stop) == [kind] * bool(kind)
    if kind:
        mended = merged | remedy_in(stop, "recordings")
        assert stop_of(days[0], mended) == ""
        true = convert(film(tmp_path / "true/tuesday", 2, 2, np.copy)).episodes[-1].frames("top")
        np.testing.assert_array_equal(convert(days[0], mended).episodes[-1].frames("top"), true)


def test_noise_and_key_presses_are_no_jumps(tmp_path):
    random = np.random.default_rng(0)
    keys = (random.random((3, 300, 1)) < 0.1).repeat(2, axis=2).astype(np.float32)
    assert stop_of(record(tmp_path, "lerobot", [(random.random((300, 2)), each) for each in keys])) == ""


@pytest.mark.parametrize("outcomes", [(True, False, None, False), (False, False)])
def test_the_clients_failed_trials_stop_only_as_demonstrations(tmp_path, outcomes):
    source = tmp_path / "source"
    about = {"default_prompt": "reach", "state_names": [*"abc"], "action_names": [*"abc"]}
    recorder = EpisodeRecorder(source, about, 10, "arm")
    for number, success in enumerate(outcomes):
        for state, action in zip(*following(wave(number, 21, 3)), strict=True):
            recorder.add({"state": state, "images": {}}, action, False, False)
        recorder.finish(success)
    assert stop_of(source) == ""
    assert [each.succeeded for each in convert(source).episodes] == list(outcomes)
    stop = stop_of(source, {"attempts": False})
    assert kinds_in(stop) == ["failed_episodes"] and remedy_in(stop, "attempts") == {"attempts": True}
    if True in outcomes:
        mended = remedy_in(stop, "episodes") | {"attempts": False}
        assert stop_of(source, mended) == ""
        assert [each.id for each in convert(source, mended).episodes] == ["0", "2"]


@pytest.mark.parametrize(("lost", "stops"), [(1, False), (15, True)])
def test_only_a_long_gap_between_rows_stops(tmp_path, lost, stops):
    source = write_lerobot(tmp_path / "source", (200, 200, 200), cameras=())
    times = np.float32(np.arange(200) + lost * (np.arange(200) > 99)) / 30
    edit_table(table_file(source, 1), lambda columns: columns.update(timestamp=times))
    stop = stop_of(source)
    assert kinds_in(stop) == ["uneven_rows"] * stops
    if stops:
        assert remedy_in(stop, "episodes") == {"episodes": {"exclude": ["1"]}}


@pytest.mark.parametrize(("rate", "stops"), [(29, False), (20, True)])
def test_timestamps_at_another_rate_stop_unless_the_recorder_merely_lags(tmp_path, rate, stops):
    source = write_lerobot(tmp_path / "source", (100, 100), cameras=())
    edit_tables(source, lambda columns: columns.update(timestamp=5 + np.array(columns["frame_index"]) / rate))
    stop = stop_of(source)
    assert kinds_in(stop) == ["wrong_rate"] * stops
    if stops:
        mended = remedy_in(stop, "true_fps")
        assert stop_of(source, mended) == "" and convert(source, mended).episodes[0].fps == rate


def test_episodes_at_two_rates_cannot_be_accepted(tmp_path):
    source = write_lerobot(tmp_path / "source", (30, 30), cameras=())
    edit_table(table_file(source, 1), lambda columns: columns.update(timestamp=np.arange(30) / 10))
    stop = stop_of(source)
    assert "accept" not in stop.replace(str(tmp_path), "")
    mended = remedy_in(stop, "resample")
    assert stop_of(source, mended) == "" and {each.fps for each in convert(source, mended).episodes} == {10}


@pytest.mark.parametrize(
    ("stored", "kind"),
    [
        (
            "a.hdf5 marks its images as OpenGL's, upside down. `flip_cameras: {top: vertical}`",
            "turned_camera",
        ),
        ("The rows were recorded at 20 Hz by their timestamps, and are labelled 30. Where", "wrong_rate"),
        ("The rows were recorded at 29 Hz by their timestamps, and are labelled 29.97. Where", None),
        (
            "Open X-Embodiment publishes stanford_hydra with red and blue exchanged in image.",
            "swapped_colors",
        ),
        ("Frames are read with `color_order: rgb`. Set bgr if red and blue look exchanged.", None),
        ("Camera top is absent from episode 1.", None),
    ],
)
def test_the_warnings_in_a_store_of_an_earlier_release_get_their_kinds(stored, kind):
    """The texts are quoted from release 0.2."""
    (finding,) = map(Finding.of_warning, with_kinds([stored]))
    assert (finding.kind, finding.text) == (kind, stored)


def test_a_waiver_follows_what_a_finding_is_about_and_not_its_wording():
    def waivers(text, episodes, camera):
        return list(unaccepted([Finding(text, None, episodes, "frozen_camera", camera)], ()))

    given = waivers("Frozen.", ["1", "2"], "top")
    assert waivers("Stuck.", ["2", "1"], "top") == given
    assert given not in (waivers("Frozen.", ["1", "3"], "top"), waivers("Frozen.", ["1", "2"], "wrist"))


def test_a_reader_cannot_make_up_a_kind():
    with pytest.raises(ValueError, match="wrong_rate"):
        stopping("wrong_rates", "Set `fps`.")


@pytest.mark.long
@pytest.mark.parametrize("name", ["agilex_v21", "g1_v21", "rlds_bridge", "coded_v30"])
def test_sound_real_recordings_do_not_stop(recordings, tmp_path, name):
    (tmp_path / "source").symlink_to(recordings / name)
    assert stop_of(tmp_path / "source", {"images.size": 64}) == ""


@pytest.mark.long
def test_the_real_push_t_stops_until_its_block_is_left_out(recordings, tmp_path):
    (tmp_path / "source").symlink_to(recordings / "pusht.zarr")
    stop = stop_of(tmp_path / "source")
    assert kinds_in(stop) == ["privileged_input"] and remedy_in(stop, "state") == {"state": ["state[0:2]"]}
    assert stop_of(tmp_path / "source", remedy_in(stop, "state")) == ""


PUSH_T = {"state": [0, 1, 2, 3, 4], "action": [5, 6], "keypoint": [2, 3], "n_contacts": [4]}


@pytest.mark.parametrize(
    ("arrays", "settings", "named"),
    [
        (PUSH_T, {}, "state.2, state.3, state.4"),
        (PUSH_T, {"state": ["state[0:2]", "keypoint"]}, "keypoint"),
        (PUSH_T, {"state": ["state[0:2]"]}, None),
        (PUSH_T, {"cameras": []}, None),
        (["state", "action"], {}, None),
    ],
)
def test_push_ts_block_is_privileged_beside_a_camera(tmp_path, arrays, settings, named):
    source = write_replay(tmp_path / "a.zarr", [9, 8], columns={key: PUSH_T[key] for key in arrays})
    for said in (stop_of(source, settings), said_by("inspect", source, settings)):
        assert f"object poses: {named}. " in said if named else "privileged_input" not in said
