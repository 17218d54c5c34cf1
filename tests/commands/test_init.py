"""`init --source`, `inspect` and the dataset's page, on recordings in which it is known what moves."""

import re

import numpy as np
import pytest
import yaml

from egopipe import open_store
from egopipe.commands.first_config import _steps
from egopipe.data.sources.episode import frames_at
from egopipe.stages.convert.encoding import to_rgb
from tests.support.coded import coded_frames, write_video
from tests.support.formats import write_aloha, write_replay
from tests.support.lerobot import edit_tables, write_lerobot
from tests.support.numbered import read
from tests.support.projects import Project

EPISODES, LENGTH = 5, 20


def scene(camera, episode, frames):
    """A block slides from (40, 30) to (69, 40). A goal lies still, in one episode at (70, 50) to (76, 56)."""
    images = np.full((len(frames), 96, 128, 3), 90, np.uint8)
    for image, frame in zip(images, frames, strict=True):
        image[30:40, 40 + frame : 50 + frame] = 230
        top = 50 if episode == 3 else 42
        image[top : top + 6, 70:76] = 20, 200, 20
    return list(images)


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.lerobot.coded_frames", scene)
    return write_lerobot(tmp_path / "007", [LENGTH] * EPISODES, cameras=("no", "wrist"))  # YAML's 7 and false


def crop_in(text):
    return yaml.safe_load(re.search(r"\[[0-9., ]+\]", text)[0])


def assert_holds_the_scene(crop):
    np.testing.assert_allclose(
        crop, [40 / 128 - 0.06, 30 / 96 - 0.06, 76 / 128 + 0.06, 56 / 96 + 0.06], atol=0.02
    )


def test_the_config_has_the_crop_and_the_models_size_and_its_page_shows_the_crop(source, tmp_path):
    Project(tmp_path).say("init", "new", "--source", source)
    project = Project(tmp_path / "new")
    written = {str(path.relative_to(project.root)) for path in project.root.rglob("*") if path.is_file()}
    assert written == {".gitignore", "Snakefile", "config/config.yaml", "profiles/default/profile.yaml"}
    config = yaml.safe_load(project.config.read_text())
    assert list(config["runs"]) == ["compact", "pi05", "hpt"]
    assert config["runs"]["compact"]["model"] == {"name": "compact"}
    images = config["datasets"]["007"]["images"]
    assert (list(images["crop"]), images["size"]) == (["no"], 128)
    assert_holds_the_scene(images["crop"]["no"])

    project.say("convert", "--dataset", "007")
    assert open_store(project.root / "results/data/007").frame_sizes()["no"][1] < 64
    page = (project.root / "results/data/007/report.html").read_text()
    assert crop_in(page.partition("Stored: ")[2]) == images["crop"]["no"] and "Proposed: " not in page


def test_inspect_and_the_page_of_a_whole_store_propose_it(source, tmp_path):
    project = Project(tmp_path)
    assert_holds_the_scene(crop_in(project.say("inspect", source).partition("Crop")[2]))
    project.say("convert", "--dataset", "d", "--source", source)
    page = (tmp_path / "results/data/d/report.html").read_text()
    assert_holds_the_scene(crop_in(page.partition('class="paste">images: ')[2]))
    assert page.count("Proposed: ") == 1


def test_push_t_gets_only_the_agents_position(recordings, tmp_path):
    told = Project(tmp_path).say("init", "new", "--source", recordings / "pusht.zarr")
    dataset = yaml.safe_load(Project(tmp_path / "new").config.read_text())["datasets"]["pusht"]
    assert (dataset["state"], dataset["actions"]["delta"]) == (["state[0:2]"], "0-1")
    assert "Warning" not in told


def test_init_warns_of_what_will_stop_training(tmp_path):
    def as_its_own_action(columns):
        columns["action"] = columns["observation.state"]

    source = write_lerobot(tmp_path / "recordings", (30, 31, 32), cameras=())
    assert "action_in_state" not in Project(tmp_path).say("init", "sound", "--source", source)
    edit_tables(source, as_its_own_action)
    assert "action_in_state" in Project(tmp_path).say("init", "wrong", "--source", source)


@pytest.mark.parametrize(
    ("frames", "passes"), [(640, 100), (3200, 60), (9600, 40), (32_000, 30), (192_000, 20), (6_400_000, 2)]
)
def test_training_grows_with_the_recordings_within_bounds(frames, passes):
    assert _steps(frames, batch_size=64).value * 64 == passes * frames


def test_a_crop_of_a_camera_that_is_not_there_is_refused(source, tmp_path):
    crop = "images.crop={wirst: [0, 0, 0.5, 0.5]}"
    said = Project(tmp_path).say("convert", "--dataset", "d", "--source", source, "--set", crop, status=2)
    assert "images.crop" in said and "'wrist'" in said


@pytest.mark.parametrize(
    ("write", "settings"),
    [
        (lambda folder: write_lerobot(folder, (9, 14), "v3.0", gop=4), {"resample": 15}),
        (lambda folder: write_lerobot(folder, (9, 14), image_format="PNG"), {"turn_cameras": {"top": 180}}),
        (lambda folder: write_aloha(folder / "episode_0.hdf5", 0, 9, "padded"), {}),
        (lambda folder: write_replay(folder / "a.zarr", (9, 14)), {}),
        (lambda folder: write_video(folder / "a.mp4", coded_frames(0, 0, range(9)), gop=4) and folder, {}),
    ],
)
def test_a_few_frames_are_those_of_their_rows(tmp_path, write, settings):
    camera = next(iter(read(write(tmp_path), **settings).episodes[-1].cameras().values()))
    whole, few = (
        [to_rgb(each, 32, 64, "") for each in own] for own in (camera.frames(), frames_at(camera, [0, 1, 5]))
    )
    np.testing.assert_array_equal(few, [whole[0], whole[1], whole[5]])
    assert not np.array_equal(whole[4], whole[5])
