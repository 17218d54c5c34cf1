import io
import json
import zlib

import numpy as np
import pytest
from PIL import Image

from egopipe.base.errors import InputError
from egopipe.config.findings import kind_and_text
from egopipe.data.sources.io import recent
from tests.support import rlds
from tests.support.converting import convert, refusal_of, warnings_of
from tests.support.files import truncate
from tests.support.formats import jpeg
from tests.support.numbered import assert_exact, assert_frames, fault_of, numbered_frames, read, shown, states
from tests.support.rlds import STEPS, episode, tensor, write_numbered, write_rlds

SECOND_SHARD = "lab-train.tfrecord-00001-of-00002"


def one(folder, entries, steps=STEPS, name="lab", **settings):
    return read(write_rlds(folder, {"train": [[entries]]}, steps, name), **settings)


def test_shards_and_splits_are_read_exactly_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(recent, "_KEPT_BYTES", 0)
    episodes = [episode(number, number + 2) for number in range(4)]
    write_rlds(tmp_path / "lab/0.9.0", {"train": [episodes[:1]]})
    write_rlds(tmp_path / "lab/0.10.0", {"train": [episodes[:1], [], episodes[1:3]], "val": [episodes[3:]]})
    source = read(tmp_path)
    assert [each.id for each in source.episodes] == ["train/0", "train/1", "train/2", "val/0"]
    assert_exact(source, [2, 3, 4, 5], 7)
    assert source.episodes[3].table().tasks == ("tâche 3",)
    assert list(source.episodes[0].cameras()) == ["image", "wrist_image"]
    assert 'holdout: ["val/*"]' in " ".join(source.notes)


def test_jpeg_frames_are_copied_and_edits_apply(tmp_path):
    source = write_numbered(tmp_path / "lab")
    stored = convert(source, {"state": ["state[1:3]"], "fps": 4, "resample": 2}).episodes[2]
    np.testing.assert_array_equal(stored.state, states(2, 4, 7)[::2, 1:3])
    shard = (
        tmp_path / "results/data/d" / stored.record.path / stored.record.cameras["image"].shard
    ).read_bytes()
    assert [data in shard for data in episode(2, 4)["steps/observation/image"]] == [True, False, True, False]


def test_filler_is_told_by_its_images_and_not_by_a_flag_alone(tmp_path):
    black, still = [jpeg(np.zeros((16, 64, 3), np.uint8))] * 3, [jpeg(numbered_frames(1, 0, 1)[0])] * 3
    wrist, flag = "steps/observation/wrist_image", "episode_metadata/has_wrist_image"
    cases = [
        ({wrist: black}, False),
        ({wrist: [b""] * 3}, False),
        ({wrist: still, flag: np.array([0])}, False),
        ({wrist: still}, True),
        ({flag: np.array([0])}, True),
        ({wrist: black, flag: np.array([1])}, True),
    ]
    source = write_rlds(tmp_path / "lab", {"train": [[episode(n, 3) | c[0] for n, c in enumerate(cases)]]})
    store = convert(source)
    assert ["wrist_image" in each.cameras for each in store.episodes] == [kept for _, kept in cases]
    message = warnings_of(store)
    assert "wrist_image is absent" in message and "train/0, train/1, train/2." in message


def test_droid_has_openpis_columns_its_other_instructions_and_its_failures(tmp_path):
    values = states(0, 2, 8).astype(np.float64)
    columns = {
        "observation/joint_position": values[:, :7],
        "observation/gripper_position": values[:, 7:],
        "observation/cartesian_position": -values[:, :6],
        "action_dict/joint_position": values[:, :7] + 0.5,
        "action_dict/gripper_position": values[:, 7:] + 0.5,
        "action": -values[:, :7],
    }
    steps = {key: tensor(each.shape[1], dtype="float64") for key, each in columns.items()}
    steps |= {"language_instruction": {"text": {}}, "language_instruction_2": {"text": {}}}
    entries = {f"steps/{key}": each for key, each in columns.items()} | {
        "steps/language_instruction": [b"", b"first"],
        "steps/language_instruction_2": [b"second"] * 2,
        "episode_metadata/file_path": [b"/lab/failure/2023/trajectory.h5"],
    }
    table = one(tmp_path, entries, steps, "droid_100").episodes[0].table()
    np.testing.assert_array_equal(table.state, values)
    np.testing.assert_array_equal(table.action, values + 0.5)
    assert (table.fps, table.tasks, table.outcome) == (15, ("second", "first"), "failed")


def test_actions_in_parts_packed_tensors_and_depth(tmp_path):
    values, frames = states(0, 2, 7), numbered_frames(0, 0, 2)
    steps = {
        "action/gripper_closedness_action": tensor(dtype="int32"),
        "action/rotation_delta": tensor(3),
        "action/terminate_episode": tensor(),
        "action/world_vector": tensor(3, encoding="bytes"),
        "observation/natural_language_instruction": tensor(dtype="string"),
        "observation/rgb": tensor(16, 64, 3, dtype="uint8", encoding="zlib"),
        "observation/depth": rlds.image(1, "uint16"),
    }
    entries = {
        "steps/action/gripper_closedness_action": np.array([-1, 300]),
        "steps/action/rotation_delta": values[:, 3:6],
        "steps/action/world_vector": [row.tobytes() for row in values[:, :3]],
        "steps/observation/natural_language_instruction": [b"pick"] * 2,
        "steps/observation/rgb": [zlib.compress(frame.tobytes()) for frame in frames],
    }
    source = one(tmp_path, entries, steps)
    table = source.episodes[0].table()
    np.testing.assert_array_equal(table.action, np.c_[values[:, :6], [-1, 300]])
    assert table.tasks == ("pick",) and "observation/depth (depth)" in source.left_out
    assert_frames(source.episodes[0], 0, range(2))
    exchanged = read(tmp_path, color_order="bgr").episodes[0].cameras()["rgb"]
    np.testing.assert_array_equal(shown(exchanged), frames[..., ::-1])


def flip_a_byte(shard, position):
    data = bytearray(shard.read_bytes())
    data[position] ^= 1
    shard.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-9]), "truncated after 1 of 2"),
        (lambda shard: flip_a_byte(shard, -50), "its checksum is wrong"),
        (lambda shard: flip_a_byte(shard, 2), "is damaged at byte 0"),
        (lambda shard: shard.write_bytes(rlds.framed(b"", size=2**62)), "is truncated after 0"),
        (lambda shard: shard.write_bytes(rlds.framed(b"\xff" * 9) * 2), "truncated or damaged"),
        (lambda shard: shard.write_bytes(shard.read_bytes() * 2), "more than the 2 episodes"),
        (lambda shard: shard.unlink(), "is missing"),
    ],
)
def test_a_damaged_shard_faults_its_own_episodes(tmp_path, damage, message):
    damage(write_numbered(tmp_path) / SECOND_SHARD)
    sound, _, last = read(tmp_path).episodes
    assert_frames(sound, 0, range(3))
    assert message in fault_of(last) and SECOND_SHARD in fault_of(last)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps/action": np.ones(20)}, "float32 tensor of shape (7,)"),
        ({"steps/action": np.ones(14)}, "differ in their number of rows"),
        ({"steps/action": [b"x"] * 21}, "is not the float32 tensor"),
        ({"steps/observation/image": episode(0, 2)["steps/observation/image"]}, "2 frames for 3 steps"),
        ({"steps/observation/image": [b"a", b"b", b"c"]}, "is not a JPEG or PNG"),
        ({"steps/language_instruction": [b"a"]}, "not one for each step"),
    ],
)
def test_a_record_that_contradicts_its_description(tmp_path, change, message):
    assert message in fault_of(one(tmp_path, episode(0, 3) | change).episodes[0])


def test_a_fault_that_episodes_share_is_told_once(tmp_path):
    (write_numbered(tmp_path / "lab", [2] * 5) / SECOND_SHARD).unlink()
    message = refusal_of(tmp_path / "lab")
    assert message.count("is missing") == 1 and "Episodes train/1-4: " in message
    assert len(convert(tmp_path / "lab", {"on_bad_episode": "skip"}).episodes) == 1


def listing(**split):
    return json.dumps({"name": "lab", "splits": [{"name": "train", "shardLengths": ["1"], **split}]})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("features.json", None, "but not the features.json"),
        ("features.json", json.dumps(rlds.nested({"label": tensor()})), "label and no `steps`"),
        ("features.json", "{}", "does not describe the steps"),
        ("dataset_info.json", "{", "is not the JSON"),
        ("dataset_info.json", listing(shardLengths=[str(10**30)]), "the limit is 1,000,000"),
        ("dataset_info.json", listing(filepathTemplate="../{DATASET}"), "outside the dataset's folder"),
        ("dataset_info.json", '{"fileFormat": "array_record"}', "names the file format array_record"),
    ],
)
def test_wrong_metadata(tmp_path, name, text, message):
    file = write_numbered(tmp_path) / name
    file.unlink() if text is None else file.write_text(text)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_datasets_side_by_side_merge_and_an_unchosen_shard_is_not_needed(tmp_path):
    truncate(write_numbered(tmp_path / "a/1.0.0") / SECOND_SHARD)
    write_numbered(tmp_path / "b/1.0.0")
    source = read(tmp_path, episodes={"exclude": ["a/train/1-2"]})
    assert [each.id for each in source.episodes] == ["a/train/0", "b/train/0", "b/train/1", "b/train/2"]
    assert [each.table().length for each in source.episodes] == [3, 3, 2, 4]


@pytest.mark.long
def test_bridge_equals_a_plain_read(recordings, tmp_path):
    stored = {each.id: each for each in convert(recordings / "rlds_bridge", results=tmp_path).episodes}
    for split in ("train", "val"):
        (shard,) = recordings.glob(f"rlds_bridge/1.0.0/*-{split}.*")
        for number, plain in enumerate(rlds.read_plainly(shard)):
            own = stored.pop(f"{split}/{number}")
            assert own.state.tobytes() == plain["steps/observation/state"][0]
            assert own.action.tobytes() == plain["steps/action"][0]
            assert [own.tasks[n].encode() for n in own.task_index] == plain["steps/language_instruction"]
            assert own.cameras == ("image_0", "image_1", "image_2")
            for camera in own.cameras:
                frames = [Image.open(io.BytesIO(each)) for each in plain[f"steps/observation/{camera}"]]
                np.testing.assert_array_equal(own.frames(camera), np.stack(frames))
    assert not stored


def test_one_shard_as_the_source_gives_its_own_episodes(tmp_path):
    assert [each.id for each in read(write_numbered(tmp_path) / SECOND_SHARD).episodes] == [
        "train/1",
        "train/2",
    ]


def test_a_dataset_that_is_published_as_bgr_is_told_until_its_order_is_set(tmp_path):
    (warning,) = one(tmp_path, episode(0, 2), name="utaustin_mutex", fps=20).warnings
    assert "swapped in image, wrist_image" in warning
    assert not read(tmp_path, color_order="rgb", fps=20).warnings


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_an_instruction_keeps_its_accents(tmp_path, encoding):
    steps = {"action": tensor(2), "language_instruction": {"text": {}}}
    entries = {"steps/action": states(0, 2, 2), "steps/language_instruction": ["tâche".encode(encoding)] * 2}
    assert one(tmp_path, entries, steps).episodes[0].table().tasks == ("tâche",)


@pytest.mark.parametrize(("last", "flag", "length"), [(0, 1, 3), (np.nan, 1, 3), (0.5, 1, 4), (0, 0, 4)])
def test_a_last_step_is_dropped_if_its_action_is_a_placeholder(tmp_path, last, flag, length):
    entries = episode(0, 4) | {"steps/is_last": np.array([0, 0, 0, flag])}
    entries["steps/action"][-1] = last
    (found,) = one(tmp_path, entries, STEPS | {"is_last": tensor(dtype="bool")}).episodes
    np.testing.assert_array_equal(found.table().action, entries["steps/action"][:length])
    assert found.table().task_index.shape == (length,)
    assert_frames(found, 0, range(length))


def test_several_spellings_of_one_command_are_not_joined_unasked(tmp_path):
    def source(*names):
        columns = {f"action/{name}": states(number, 2, 7) for number, name in enumerate(names)}
        entries = {f"steps/{key}": each for key, each in columns.items()}
        return one(tmp_path, entries, dict.fromkeys(columns, tensor(7)), fps=15)

    taco_play = source("actions", "rel_actions_gripper", "rel_actions_world")
    np.testing.assert_array_equal(taco_play.episodes[0].table().action, states(2, 2, 7))
    assert [kind_and_text(each)[0] for each in source("absolute", "relative").warnings] == ["wrong_action"]
    assert not source("left_arm", "right_arm").warnings


@pytest.mark.parametrize(
    ("name", "given", "fps", "kinds"),
    [("lab", None, 10, ["wrong_rate"]), ("lab", 6, 6, []), ("droid", None, 15, [])],
)
def test_a_rate_that_is_only_a_guess_stops_training(tmp_path, name, given, fps, kinds):
    source = one(tmp_path, episode(0, 2), name=name, fps=given)
    assert source.episodes[0].table().fps == fps
    assert [kind_and_text(each)[0] for each in source.warnings] == kinds


def test_language_table_has_its_state_and_its_instruction(tmp_path):
    codes = np.frombuffer("pousse le carré".encode().ljust(512, b"\0"), np.uint8)
    columns = {
        "action": states(0, 2, 2) + 0.5,
        "observation/effector_translation": states(0, 2, 2),
        "observation/effector_target_translation": -states(0, 2, 2),
        "observation/instruction": np.stack([codes, codes]),
    }
    steps = dict.fromkeys(columns, tensor(2)) | {"observation/instruction": tensor(512, dtype="int32")}
    table = one(tmp_path, {f"steps/{key}": each for key, each in columns.items()}, steps).episodes[0].table()
    assert (table.tasks, table.state.tolist()) == (("pousse le carré",), states(0, 2, 2).tolist())
