import tracemalloc

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.data.sources.episode import Jpeg
from egopipe.data.sources.limits import NotInstalled
from tests.support.files import truncate
from tests.support.formats import jpeg, padded, write_aloha
from tests.support.numbered import assert_exact, digests, fault_of, numbered_frames, read, shown, states

HIGH = "observations/images/cam_high"


@pytest.fixture
def folder(tmp_path):
    for episode in range(3):
        write_aloha(tmp_path / f"episode_{episode}.hdf5", episode, 4)
    return tmp_path


def replace_array(path, key, values=None, **options):
    with h5py.File(path, "a") as file:
        file.pop(key, None)
        if options:
            file.create_dataset(key, **options)
        elif values is not None:
            file[key] = values


@settings(max_examples=10)
@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=4),
    st.sampled_from(["raw", "padded", "ragged"]),
    st.integers(1, 5),
)
def test_every_row_and_frame_is_exact(tmp_path_factory, lengths, layout, chunk):
    folder = tmp_path_factory.mktemp("aloha")
    for episode, length in enumerate(lengths):
        write_aloha(folder / f"episode_{8 + episode}.hdf5", episode, length, layout, chunk=chunk)
    source = read(folder)
    assert [episode.id for episode in source.episodes] == [f"episode_{8 + n}" for n in range(len(lengths))]
    assert_exact(source, lengths, 14)


def test_what_is_chosen_and_assumed_is_said(folder):
    replace_array(folder / "episode_0.hdf5", f"{HIGH}_depth", np.zeros((4, 8, 8), np.uint16))
    source = read(folder)
    table = source.episodes[0].table()
    assert (source.format, table.fps, table.state_names[6]) == ("ALOHA HDF5", 50, "left.gripper")
    assert list(source.episodes[0].cameras()) == ["cam_high", "cam_left_wrist"]
    assert source.left_out == [f"{HIGH}_depth (depth)", "observations/qvel (14 a frame)"]
    assert "`color_order: rgb`" in source.notes[0] and "own, 50" in source.notes[1]


def test_the_mobile_base_follows_the_arms(tmp_path):
    file = write_aloha(tmp_path / "episode_0.hdf5", 0, 3, mobile=True)
    table = read(file).episodes[0].table()
    assert table.action[:, 14:].tolist() == [[0.25, -0.75]] * 3
    assert table.action_names[13:] == ("right.gripper", "base.linear", "base.angular")
    assert read(file, action="action").episodes[0].table().action.shape == (3, 14)


@pytest.mark.setting("datasets.*.color_order")
@pytest.mark.parametrize(("layout", "order"), [("raw", "bgr"), ("padded", "rgb")])
def test_the_other_colour_order_exchanges_red_and_blue(tmp_path, layout, order):
    file = write_aloha(tmp_path / "episode_0.hdf5", 0, 2, layout)
    usual, other = read(file).episodes[0], read(file, color_order=order).episodes[0]
    exchanged = shown(other.cameras()["cam_high"])[..., ::-1].astype(int)
    assert np.abs(exchanged - shown(usual.cameras()["cam_high"])).max() <= 2
    assert digests(usual) != digests(other)


def test_true_colour_jpeg_is_passed_on_without_its_padding(folder):
    pieces = [jpeg(frame) for frame in numbered_frames(0, 0, 4)]
    replace_array(folder / "episode_0.hdf5", HIGH, padded(pieces))
    camera = read(folder, color_order="rgb").episodes[0].cameras()["cam_high"]
    assert list(camera.frames()) == [Jpeg(piece) for piece in pieces]


def test_settings_choose_by_short_or_full_name(folder):
    episode = read(folder, cameras="cam_left_wrist", state=["qvel", "observations/qpos"], fps=30).episodes[1]
    assert (list(episode.cameras()), episode.table().fps) == (["cam_left_wrist"], 30)
    np.testing.assert_array_equal(episode.table().state, np.hstack([-states(1, 4, 14), states(1, 4, 14)]))
    with pytest.raises(InputError, match=r"no camera 'cam_hihg'.*'cam_high'"):
        read(folder, cameras="cam_hihg")
    with pytest.raises(InputError, match=r"'qpos' of .* is chosen twice"):
        read(folder, state=["qpos", "observations/qpos"])


def test_digests_follow_the_images_alone(folder, tmp_path_factory):
    before = digests(read(folder).episodes[1])
    moved = write_aloha(tmp_path_factory.mktemp("moved") / "other.h5", 1, 4, chunk=3)
    assert digests(read(moved).episodes[0]) == before
    with h5py.File(moved, "a") as file:
        file[HIGH][3, 0, 0, 0] ^= 1
    after = digests(read(moved).episodes[0])
    assert after[0] != before[0] and after[1] == before[1]


def test_a_camera_of_few_episodes_is_left_out_with_a_warning(folder):
    replace_array(folder / "episode_0.hdf5", "observations/images/cam_low", numbered_frames(0, 0, 4))
    source = read(folder)
    assert "cam_low is left out" in source.warnings[0] and "1 of 3" in source.warnings[0]
    assert_exact(source, [4, 4, 4], 14)


def with_jpegs(*pieces):
    return lambda path: replace_array(
        path, HIGH, padded([jpeg(numbered_frames(0, 0, 1)[0])] * 3 + list(pieces))
    )


def link_outside(path, through_soft_link=False):
    replace_array(path, "action", h5py.ExternalLink("episode_1.hdf5", "/action"))
    if through_soft_link:
        with h5py.File(path, "a") as file:
            file.move("action", "compress_len")  # a name that the reader passes over
            file["action"] = h5py.SoftLink("/compress_len")


def make_virtual(path):
    layout = h5py.VirtualLayout((4, 14), "f4")
    layout[:] = h5py.VirtualSource(path.with_name("episode_1.hdf5"), "action", (4, 14))
    with h5py.File(path, "a") as file:
        del file["action"]
        file.create_virtual_dataset("action", layout)


def store_outside(path):
    outside = path.with_name("private.txt")
    outside.write_bytes(bytes(224))
    replace_array(path, "action", shape=(4, 14), dtype="f4", external=[(outside, 0, 224)])


def stop_recording(path):
    replace_array(path, HIGH, shape=(4, 16, 64, 3), dtype="u1", chunks=(1, 16, 64, 3))
    with h5py.File(path, "a") as file:
        file[HIGH][:3] = 7


def use_unknown_filter(path):
    replace_array(
        path,
        "action",
        shape=(4, 14),
        dtype="f4",
        chunks=(4, 14),
        compression=32999,
        allow_unknown_filter=True,
    )
    with h5py.File(path, "a") as file:
        file["action"].id.write_direct_chunk((0, 0), b"packed")


FAULTS = {
    "is truncated, damaged or not HDF5": truncate,
    "is a Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    f"lacks '{HIGH}' for episode episode_0": lambda path: replace_array(path, HIGH),
    "has 3 frames, and the episode has 4 rows": lambda path: replace_array(
        path, HIGH, numbered_frames(0, 0, 3)
    ),
    "has 5 frames, and the episode has 4 rows": lambda path: replace_array(
        path, HIGH, numbered_frames(0, 0, 5)
    ),
    "observations/qpos has 4, action has 3": lambda path: replace_array(path, "action", states(0, 3, 14)),
    "does not hold numbers": lambda path: replace_array(path, "action", [b"a"] * 4),
    "no colour images": lambda path: replace_array(path, HIGH, np.zeros((4, 16, 64), "u2")),
    "is a truncated JPEG": with_jpegs(jpeg(numbered_frames(0, 0, 1)[0])[:-40]),
    "not a JPEG or PNG": with_jpegs(b""),
    "is 8x8, and the first frame is 16x64": with_jpegs(jpeg(np.zeros((8, 8, 3), "u1"))),
    "it has 3 of its 4 chunks": stop_recording,
    "it has 0 of its 1 chunks": lambda path: replace_array(path, "action", shape=(4, 14), dtype="f4"),
    "9000x9000 pixels, and the limit": lambda path: replace_array(
        path, HIGH, shape=(4, 9000, 9000, 3), dtype="u1"
    ),
    "has 1,000,000,000 dimensions": lambda path: replace_array(path, "action", shape=(4, 10**9), dtype="f4"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_and_spares_the_other_episodes(folder, message):
    FAULTS[message](folder / "episode_0.hdf5")
    broken, sound, _ = read(folder).episodes
    assert message in fault_of(broken) and "episode_0.hdf5" in fault_of(broken)
    assert sound.table().length == len(shown(sound.cameras()["cam_high"])) == 4


def test_a_missing_filter_is_no_fault_of_the_episode(folder):
    use_unknown_filter(folder / "episode_0.hdf5")
    with pytest.raises(NotInstalled, match="filter 32999"):
        read(folder).episodes[0].table()


@pytest.mark.parametrize(
    "link", [link_outside, lambda path: link_outside(path, True), make_virtual, store_outside]
)
def test_data_in_other_files_is_refused(folder, link):
    link(folder / "episode_0.hdf5")
    assert "links to another file" in fault_of(read(folder).episodes[0])


def test_an_endless_episode_is_refused_at_once(tmp_path):
    file = tmp_path / "episode_0.hdf5"
    replace_array(file, "action", shape=(10**11, 14), dtype="f4", chunks=(10, 14))
    message = fault_of(read(file).episodes[0])
    assert "100,000,000,000 frames" in message and "limit is 10,000,000" in message


def test_a_folder_of_pointers_is_reported_as_that(tmp_path):
    (tmp_path / "episode_0.hdf5").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in fault_of(read(tmp_path, cameras="cam_high").episodes[0])


@pytest.mark.long
def test_memory_does_not_grow_with_the_episode(tmp_path):
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        frames = file.create_dataset(
            HIGH, (150, 480, 640, 3), "u1", chunks=(1, 480, 640, 3), compression="lzf"
        )
        frames[0] = 1
        _, packed = frames.id.read_direct_chunk((0, 0, 0, 0))
        for row in range(1, 150):
            frames.id.write_direct_chunk((row, 0, 0, 0), packed)
    camera = read(tmp_path).episodes[0].cameras()["cam_high"]
    tracemalloc.start()
    try:
        camera.probe(FileDigests())
        assert sum(1 for _ in camera.frames()) == 150
        assert tracemalloc.get_traced_memory()[1] < 50e6  # of 138 MB
    finally:
        tracemalloc.stop()
