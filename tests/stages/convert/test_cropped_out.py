"""The crop that `init` writes, and recordings that are added later, in which it is known where things are."""

import base64
import html
import re

import av
import numpy as np
import pytest
import simplejpeg
import yaml

from egopipe.commands.first_dataset import first_dataset
from egopipe.config.datasets import DatasetConfig
from tests.support.converting import convert, stop_of
from tests.support.lerobot import write_lerobot
from tests.support.motions import said_by

HEIGHT, WIDTH, LENGTH = 120, 200, 12
LYING, PASSING, FAR = (150, 70, range(LENGTH)), (30, 16, [7]), (190, 110, range(LENGTH))


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Return a function that writes a recording. `objects` gives episodes a 6x6 object in some frames."""

    def write(name, objects=(), episodes=3, every=1, **options):
        def scene(_camera, episode, frames):
            images = np.full((len(frames), HEIGHT, WIDTH, 3), 90, np.uint8)
            images[:, 100:110, 10:20] = 200  # the furniture
            for image, frame in zip(images, frames, strict=True):
                image[40:56, 70 + 2 * frame : 86 + 2 * frame + episode] = 230
                for left, top, when in dict(objects).get(episode, ()):
                    if frame in when:
                        image[top : top + 6, left : left + 6] = 20, 200, 20
            return list(images[:, ::every, ::every].copy())

        monkeypatch.setattr("tests.support.lerobot.coded_frames", scene)
        return write_lerobot(tmp_path / "all" / name, [LENGTH] * episodes, cameras=("top",), **options)

    return write


@pytest.fixture
def images(record, tmp_path):
    """What `init` writes under `images` for Monday's recording."""
    keys = first_dataset(str(record("monday")), tmp_path, None).keys["images"]
    return {key: choice.value for key, choice in keys.items()}


def cut_by(images, source, **settings):
    """Return the lines of this kind in training's refusal, and the whole refusal."""
    said = stop_of(source, {"images": images, **settings})
    return "".join(line for line in said.splitlines() if "cropped_out:" in line), said


def pasted(key, text):
    return yaml.safe_load(re.search(f"`{key}: ([^`]+)`", text)[1])


@pytest.mark.setting("datasets.*.images.proposed")
@pytest.mark.parametrize(
    ("thing", "options"), [(LYING, {}), (PASSING, {}), (PASSING, {"image_format": "JPEG"})]
)
def test_an_object_outside_the_crop_stops_training_until_it_is_stored(
    record, images, tmp_path, thing, options
):
    assert not cut_by(images, tmp_path / "all")[0]
    record("tuesday", {1: [thing]}, **options)
    line, _ = cut_by(images, tmp_path / "all")
    assert re.findall(r"tuesday/\d", line) == ["tuesday/1"]
    page = (tmp_path / "results/data/d/report.html").read_text()
    shown = re.search('base64,([^"]+)" alt="What the crop', page)[1]
    red, green, _ = simplejpeg.decode_jpeg(base64.b64decode(shown))[thing[1] + 3, thing[0] + 3].tolist()
    assert green - red > 90

    mended, before = pasted("images", line), images["crop"]["top"]
    start, end = np.divide(thing[:2], (WIDTH, HEIGHT)), np.divide(np.add(thing[:2], 6), (WIDTH, HEIGHT))
    expected = [*np.minimum(before[:2], start - 0.05), *np.maximum(before[2:], end + 0.05)]
    np.testing.assert_allclose(mended["crop"]["top"], expected, atol=0.03)
    assert mended["size"] == images["size"] and not cut_by(mended, tmp_path / "all")[0]
    (episode,) = (e for e in convert(tmp_path / "all", {"images": mended}).episodes if e.id == "tuesday/1")
    frame = episode.frames("top", [7])[0].astype(int)
    assert (frame[..., 1] - frame[..., 0] > 90).sum() >= 20


@pytest.mark.parametrize("name", ["friday", "tuesday"])  # before and after the others
def test_an_object_that_lies_in_one_place_all_day_is_found_in_a_first_conversion(
    record, images, tmp_path, name
):
    record(name, {0: [LYING], 1: [LYING]}, episodes=2)
    assert pasted("images", cut_by(images, tmp_path / "all")[0])["crop"]["top"][2] > 156 / WIDTH


def test_the_wider_crop_is_checked_in_turn_and_accept_covers_only_what_it_named(record, images, tmp_path):
    record("tuesday", {0: [PASSING]}, episodes=1)
    wider = pasted("images", cut_by(images, tmp_path / "all")[0])
    record("wednesday", {0: [(2, 2, [3]), FAR]}, episodes=1)
    line, said = cut_by(wider, tmp_path / "all")
    assert pasted("images", line) == {"crop": None, "size": images["size"]}
    accept = pasted("accept", said)
    assert not cut_by(wider, tmp_path / "all", accept=accept)[0]
    record("zday", {0: [LYING]}, episodes=1)
    assert "zday/0" in cut_by(wider, tmp_path / "all", accept=accept)[0]


def test_sound_recordings_and_a_crop_that_the_user_chose_are_not_stopped(record, images, tmp_path):
    record("tuesday", {1: [(90, 52, range(LENGTH))]}, episodes=2)
    assert not cut_by(images, tmp_path / "all")[0]
    assert not cut_by(images, tmp_path / "all", episodes={"exclude": ["monday/0"]})[0]
    record("wednesday", {0: [LYING, PASSING]}, episodes=1)
    assert cut_by(images, tmp_path / "all")[0]
    assert not cut_by({**images, "proposed": []}, tmp_path / "all")[0]
    assert not cut_by({**images, "crop": {"top": [0.4, 0.3, 0.5, 0.5]}}, tmp_path / "all")[0]


@pytest.mark.parametrize("offered_by", ["inspect", "the page"])
def test_a_pasted_proposal_is_checked_too_and_keeps_the_other_settings(record, tmp_path, offered_by):
    monday, settings = record("monday"), {"images": {"size": 160, "quality": 90}}
    if offered_by == "inspect":
        images = pasted("images", said_by("inspect", monday, settings))
    else:
        convert(monday, settings, tmp_path / "first")
        page = (tmp_path / "first/data/d/report.html").read_text()
        images = yaml.safe_load(html.unescape(re.search('class="paste">images: ([^<]+)<', page)[1]))
    assert images.items() >= settings["images"].items() and images["crop"]["top"][2] < 0.7
    assert not cut_by(images, tmp_path / "all")[0]
    record("tuesday", {1: [PASSING]}, episodes=2)
    assert re.findall(r"(?:mon|tues)day/\d(?= it)", cut_by(images, tmp_path / "all")[0]) == ["tuesday/1"]


def test_frames_that_were_stored_unchecked_under_the_same_crop_are_checked(record, images, tmp_path):
    record("tuesday", {1: [PASSING]}, episodes=2)
    assert not cut_by({**images, "proposed": []}, tmp_path / "all")[0]
    record("wednesday", episodes=1)
    assert re.findall(r"tuesday/\d", cut_by(images, tmp_path / "all")[0]) == ["tuesday/1"]


def test_a_day_of_smaller_frames_is_sound(record, images, tmp_path):
    record("tuesday", every=2)
    assert not cut_by(images, tmp_path / "all")[0]


@pytest.mark.long
def test_a_real_arm_that_reaches_further_stops_training_and_a_nudged_camera_does_not(
    recordings, tmp_path, monkeypatch
):
    with av.open(next((recordings / "agilex_v21").rglob("*cam_high/*.mp4"))) as video:
        frames = [each.to_ndarray(format="rgb24", width=320, height=240) for each in video.decode(video=0)]

    def write(name, starts, top=6, left=8, light=1.0):
        def filmed(_camera, episode, rows):
            own = (frames[starts[episode] + 3 * row][top : top + 228, left : left + 304] for row in rows)
            return [(light * each).astype(np.uint8) for each in own]

        monkeypatch.setattr("tests.support.lerobot.coded_frames", filmed)
        return write_lerobot(tmp_path / "all" / name, [24] * len(starts), cameras=("top",))

    keys = first_dataset(str(write("monday", [0, 68])), tmp_path, None).keys["images"]
    images = {key: choice.value for key, choice in keys.items()}
    write("tuesday", [20, 40], top=2, left=13, light=0.8)
    assert images["crop"]["top"][2] < 0.5 and not cut_by(images, tmp_path / "all")[0]
    write("wednesday", [30, 160])  # in the second, the gripper reaches the plate
    line, _ = cut_by(images, tmp_path / "all")
    assert re.findall(r"(?:tues|wednes)day/\d", line) == ["wednesday/1"]
    mended = pasted("images", line)
    assert mended["crop"]["top"][2] > 0.68 and not cut_by(mended, tmp_path / "all")[0]


def test_the_recordings_that_init_saw_are_not_looked_at_again(images, tmp_path, monkeypatch):
    monkeypatch.setattr("egopipe.data.checks.motion.ChangesOutside.see", lambda *_: pytest.fail("looked"))
    assert not cut_by(images, tmp_path / "all/monday")[0]


def test_the_check_changes_no_fingerprint_and_no_stored_frame(record, images, tmp_path):
    record("tuesday", {0: [PASSING]}, episodes=1)
    plain = {key: value for key, value in images.items() if key != "proposed"}
    one, other = (DatasetConfig(source="a", images=each).conversion_settings() for each in (images, plain))
    checked, unchecked = (
        convert(tmp_path / "all", {"images": each}, tmp_path / name).manifest.frames_fingerprint
        for name, each in (("checked", images), ("unchecked", plain))
    )
    assert one == other and checked == unchecked
