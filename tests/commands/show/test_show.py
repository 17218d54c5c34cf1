"""`egopipe show`, and its page in a real browser."""

import json
import re
import zlib

import numpy as np
import pytest

from egopipe import load_policy, open_store
from egopipe.commands.show import page
from tests.support import formats
from tests.support.browsing import MARKUP, assert_sound, click, images_in, press, texts, wait_for
from tests.support.coded import code, coded_state, read_code
from tests.support.lerobot import edit_features, edit_tables, write_lerobot
from tests.support.projects import Project


@pytest.fixture
def home(tmp_path):
    project = Project(tmp_path / "a project's #1")
    project.config.parent.mkdir(parents=True)
    project.config.write_text("datasets: {coded: {source: recordings/coded}}")
    write_lerobot(project.source, (4, 21))
    return project


def shown(project, *arguments):
    printed = project.say("show", "--dataset", "coded", *arguments)
    return project.root / re.search(r"^(.*) plays episode", printed, re.M)[1]


def codes(browser, selector="#cameras img"):
    return [read_code(image) for image in images_in(browser, selector)]


@pytest.mark.long
def test_cameras_values_and_cursor_follow_one_frame(home, browser):
    joints = {"dtype": "float32", "shape": [3], "names": [MARKUP, "frame", "wave"]}
    edit_features(home.source, {"observation.state": joints, "action": joints})
    home.edit("datasets.coded.task", MARKUP)
    home.edit("datasets.coded.rename_cameras", {"top": MARKUP})
    browser.get(shown(home, "--episode", 1).as_uri())
    assert texts(browser, "#task, #cameras figcaption") == [MARKUP, MARKUP, "wrist"]
    assert texts(browser, "#plots figcaption")[0].startswith(MARKUP)

    def assert_at(frame):
        assert codes(browser) == [code(0, 1, frame), code(1, 1, frame)]
        for what, offset in (("state", 0), ("action", 0.5)):
            figures = np.float32(texts(browser, f"output.{what}"))
            np.testing.assert_allclose(figures, coded_state(1, [frame])[0] + offset, atol=1e-3)
        cursor, plot = (browser.find_element("css selector", each).rect for each in (".cursor", "#plots svg"))
        assert cursor["x"] - plot["x"] == pytest.approx(plot["width"] * frame / 20, abs=2)

    assert_at(0)
    press(browser, "RIGHT", "RIGHT", "RIGHT", "LEFT")
    assert_at(2)
    browser.find_element("id", "speed").send_keys("2")
    press(browser, "RIGHT")
    assert_at(3)
    assert browser.find_element("id", "speed").get_property("value") == "2"
    for button in ("#forward", "#forward", "#back"):
        click(browser, button)
    assert_at(4)
    click(browser, "#plots svg")
    assert_at(10)
    press(browser, "SPACE")
    wait_for(browser, lambda: texts(browser, "#time") == ["frame 20, 0.67 s"])
    assert_at(20)
    assert_sound(browser)


@pytest.mark.long
def test_the_time_line_shows_takeovers_and_success(home, browser):
    def mark(table):
        frames = np.array(table["frame_index"])
        table.update(intervention=(frames >= 8) & (frames < 13), success=frames == 20, reward=frames / 4)

    edit_tables(home.source, mark)
    browser.get(shown(home, "--episode", 1).as_uri())
    assert "attempt that succeeded, with 1 takeover" in texts(browser, "#about")[0]
    assert texts(browser, "#acting") == ["the policy acts"]
    line, band = (browser.find_element("css selector", f"#marks {each}").rect for each in ("svg", "rect"))
    assert (band["x"] - line["x"], band["width"]) == pytest.approx(
        np.array([7.5, 5]) / 20 * line["width"], abs=2
    )
    click(browser, "#marks svg")
    assert texts(browser, "#acting, output.reward") == ["a person acts", "2.5"]
    press(browser, *["RIGHT"] * 10)
    assert texts(browser, "#acting") == ["the policy acts, success"]
    assert_sound(browser)
    home.say("convert", "--dataset", "coded")
    browser.get((home.root / "results/data/coded/report.html").as_uri())
    assert texts(browser, "#episodes td div") == [
        "a policy's attempt that failed",
        "a policy's attempt that succeeded, with 1 takeover",
    ]


@pytest.mark.long
def test_a_long_episode_shows_fewer_frames_and_says_so(home, browser, monkeypatch):
    monkeypatch.setattr(page, "_FRAME_BYTES", 25_000)
    browser.get(shown(home, "--episode", 1).as_uri())
    step = int(re.search(r"only one frame in (\d+)", texts(browser, "#about")[0])[1])
    press(browser, "RIGHT")
    assert step > 1 and codes(browser) == [code(0, 1, step), code(1, 1, step)]


@pytest.mark.long
def test_a_run_adds_the_models_view_and_its_predictions(project, browser):
    before = project.finished_work()
    browser.get(shown(project, "--run", "pi05", "--chunks", 3).as_uri())
    assert project.finished_work() == before
    message = " ".join(texts(browser, "#about")[0].split())
    assert "held out." in message and "pi05 did not train on" in message
    press(browser, *["RIGHT"] * 4)
    assert texts(browser, "#start") == ["3"]

    policy = load_policy(project.root / "results/pi05/model.ckpt")
    side = policy.image_size
    for camera, view in enumerate(images_in(browser, "#views img")):
        assert view.shape == (side, side, 3) and view[: side // 8].max() < 20
        assert read_code(view[side // 4 : -side // 4]) == code(camera, 1, 3)
    assert camera == 1

    episode = open_store(project.root / "results/data/coded").episodes[1]
    images = {name: episode.frames(name, [3])[0] for name in episode.cameras}
    noise = np.random.default_rng([0, zlib.crc32(b"1"), 3]).standard_normal(policy.noise_shape)
    observation = {"state": episode.state[3], "images": images, "prompt": episode.tasks[0]}
    expected = policy.infer(observation, noise)["actions"]
    plots = json.loads(texts(browser, "#data")[0])["plots"]
    for dimension, line in enumerate(browser.find_elements("css selector", "polyline.predicted")):
        across, down = np.float64([pair.split(",") for pair in line.get_dom_attribute("points").split()]).T
        low, high = plots[dimension]["low"], plots[dimension]["high"]
        np.testing.assert_allclose(across * 7 / 100, [3, 4, 5, 6], atol=0.01)
        np.testing.assert_allclose(high - down * (high - low) / 100, expected[:, dimension], atol=0.02)
    assert dimension == 2
    np.testing.assert_allclose(np.float64(texts(browser, "output.prediction")), expected[1], atol=0.02)
    assert_sound(browser)


def test_it_never_trains(project):
    assert "egopipe train --run hpt" in project.say("show", "--dataset", "coded", "--run", "hpt", status=2)
    project.edit("runs.pi05.train.steps", 4)
    before = project.finished_work()
    assert "it is stale" in project.say("show", "--dataset", "coded", "--run", "pi05", "--chunks", 1)
    assert project.finished_work() == before


def test_a_number_means_the_one_episode_that_ends_in_it(home):
    for name in ("a/episode_1", "b/episode_1", "a/episode_011", "a/episode_0"):
        formats.write_aloha(home.root / f"arms/{name}.hdf5", 0, 2, cameras=())
    home.edit("datasets.coded.source", "arms")
    for given, status, message in (
        (11, 0, "plays episode a/episode_011"),
        (0, 0, "plays episode a/episode_0 "),
        (1, 2, "may mean a/episode_1, b/episode_1"),
        (7, 2, "has no episode '7'"),
    ):
        assert message in home.say("show", "--dataset", "coded", "--episode", given, status=status)


def test_only_its_own_pages_are_written_over(home):
    for _ in range(2):
        assert shown(home, "--out", "page.html") == home.root / "page.html"
    (home.root / "page.html").write_text("mine")
    assert "not written over" in home.say("show", "--dataset", "coded", "--out", "page.html", status=2)
    assert (home.root / "page.html").read_text() == "mine"


def test_an_exclusion_is_the_only_reason_that_status_gives(home):
    home.say("convert", "--dataset", "coded")
    home.edit("datasets.coded.episodes.exclude", ["0"])
    assert re.search(r'^convert coded +stale: episodes.exclude: \[\] -> \["0"\]$', home.say("status"), re.M)
    with next(home.source.rglob("*1.mp4")).open("ab") as video:
        video.write(b"more")
    assert "the source's content changed" in home.say("status")


def test_clean_deletes_the_pages_that_are_outdated(home):
    first = shown(home, "--episode", 0)
    (mine := first.with_name("mine.html")).write_text("mine")
    home.say("clean", "--delete")
    assert first.exists()
    home.edit("datasets.coded.episodes.exclude", ["0"])
    second = shown(home, "--episode", 1)
    home.say("clean", "--delete")
    assert set(first.parent.iterdir()) == {second, mine}
