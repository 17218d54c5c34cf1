"""The moves that `egopipe show` draws on the picture, against a pinhole projection by hand."""

import io
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from egopipe.commands.show.moves import moves_of
from egopipe.commands.show.page import Predictions, episode_page
from egopipe.commands.show.run import show
from egopipe.config.datasets import DatasetConfig
from tests.support.browsing import assert_sound, press, set_width, texts
from tests.support.converting import convert, dag_for
from tests.support.people import CX, CY, FX, FY, Person, write_egodex
from tests.support.poses import path, somewhere, write_eva
from tests.support.reaching import CAMERA, FRAMES, motion, pixel, write_stepping

PEOPLE = {"actions": {"convention": "egocentric", "window": 4, "horizon": 4}}


def page_of(source, settings=None):
    with dag_for(source, source.parent / "results", settings, 1) as dag:
        return show(dag, "d", None, None, 1, None)


def moves_in(html):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', html, re.S)[1])["moves"]


def points(shape):
    return np.float64(re.findall(r"[ML]([^,]+),([^ML]+)", shape)).reshape(-1, 2)


def projected(positions):
    x, y, z = positions[..., :3].T
    return np.stack([FX * x / z + CX, FY * y / z + CY], axis=-1)


def test_hands_are_drawn_as_the_head_sees_them_now(tmp_path):
    detected = np.arange(12) != 6
    person = write_egodex(tmp_path / "source/0.hdf5", Person(0), {"confidences/leftHand": detected})
    moves = moves_in(page_of(tmp_path / "source", PEOPLE).read_text())
    paths = moves["paths"]
    for frame in range(12):
        ahead = np.minimum(frame + np.arange(4), 11)
        for arm, side, drawn in (("arm0", "left", ahead[detected[ahead]]), ("arm1", "right", ahead)):
            expected = person.pixels(side, frame, drawn)
            np.testing.assert_allclose(points(paths[f"next {arm}"][frame]), expected, atol=0.06)
        palm = np.linalg.inv(person.head[frame]) @ person.palms["right"][frame]
        for name, offset in zip(("x", "y", "z", "dot"), 0.05 * np.eye(4, 3), strict=True):
            ends = projected(np.stack([palm[:, 3], palm @ [*offset, 1]]))
            np.testing.assert_allclose(points(paths[f"{name} arm1"][frame]), ends, atol=0.06)
    assert paths["next arm0"][4].count("M") == 2 and paths["dot arm0"][6] == ""
    assert moves["notes"] == [""] * 6 + ["left is not tracked"] + [""] * 5


def test_a_gripper_is_drawn_by_the_calibration_in_use(tmp_path):
    cameras = {"left": somewhere(1), "right": somewhere(2)}
    rig = {side: camera.tolist() for side, camera in cameras.items()}
    source = write_eva(tmp_path / "a.zarr", 0, 5, cameras, embodiment="eva_bimanual", extrinsics=rig)
    html = page_of(source).read_text()
    assert moves_in(html) is None and "<code>intrinsics</code>" in html

    known = {"intrinsics": {"front_1": [FX, FY, CX, CY]}}
    paths = moves_in(page_of(source, known).read_text())["paths"]  # by the recorded extrinsics
    seen = path([0, len("right")], 5)[..., 3]
    np.testing.assert_allclose(points(paths["next arm1"][1])[[0, -1]], projected(seen[[1, 4]]), atol=0.06)

    wrong = {"left": cameras["left"] @ np.diag([1, -1, -1, 1]), "right": cameras["right"].copy()}
    wrong["right"][:3, 3] += 0.03 * wrong["right"][:3, 0]
    actions = {"convention": "camera_frame", "extrinsics": {side: m.tolist() for side, m in wrong.items()}}
    moves = moves_in(page_of(source, known | {"actions": actions}).read_text())
    shifted = projected(seen[2] - (0.03, 0, 0, 0))
    np.testing.assert_allclose(points(moves["paths"]["dot arm1"][2])[0], shifted, atol=0.06)
    assert moves["notes"][2] == "left is behind the camera, right is outside the picture"


def test_displacements_are_drawn_as_the_path_from_where_their_chunk_began(tmp_path):
    source, rig = write_stepping(tmp_path / "source", 0.02), {"right": CAMERA.tolist()}
    actions = {"convention": "camera_frame", "relative": True, "horizon": 4, "step_size": 0.02}
    settings = {"intrinsics": {"top": [FX, FY, CX, CY]}, "actions": actions | {"extrinsics": rig}}
    store = convert(source, settings)
    episode, expected = store.episodes[0], np.array([pixel(each) for each in motion(0, FRAMES + 1)])
    chunk = Predictions(
        "", np.array([9]), np.arange(4), episode.action[None, 9:13], np.ones((1, 4), bool), {}
    )
    moves = moves_of(DatasetConfig(source="source", **settings), store, episode)
    drawn = moves_in(episode_page("d", store, episode, False, chunk, moves, {}, None))["paths"]
    np.testing.assert_allclose(points(drawn["dot arm0"][11])[0], expected[11], atol=0.06)
    np.testing.assert_allclose(points(drawn["next arm0"][11]), expected[12:16], atol=0.06)
    np.testing.assert_allclose(points(drawn["predicted arm0"][11]), expected[10:14], atol=0.06)
    # The last step is not added again past the episode's end.
    np.testing.assert_allclose(points(drawn["next arm0"][-1]), expected[[-1] * 4], atol=0.06)
    chunk = replace(chunk, valid=np.array([[True, True, False, False]]))
    drawn = moves_in(episode_page("d", store, episode, False, chunk, moves, {}, None))["paths"]
    np.testing.assert_allclose(points(drawn["predicted arm0"][11]), expected[[10, 11, 11, 11]], atol=0.06)


def test_a_predicted_chunk_stays_in_place_while_the_head_moves(tmp_path):
    person = write_egodex(tmp_path / "source/0.hdf5", Person(0))
    store = convert(tmp_path / "source")
    (episode,), starts = store.episodes, np.array([1, 10])
    rows = np.array([[8, 6, 4], [0, 2, 5]])  # the second chunk's last step is past the episode's end
    valid = starts[:, None] + np.arange(3) < 12
    predictions = Predictions("", starts, np.arange(3), episode.action[rows], valid, {})
    moves = moves_of(DatasetConfig(source="source"), store, episode)
    drawn = moves_in(episode_page("d", store, episode, False, predictions, moves, {}, None))["paths"]
    shapes = drawn["predicted arm1"]
    assert [frame for frame, shape in enumerate(shapes) if shape] == [1, 2, 3, 10, 11]
    np.testing.assert_allclose(points(shapes[3]), person.pixels("right", 3, [8, 6, 4]), atol=0.06)
    np.testing.assert_allclose(points(shapes[11]), person.pixels("right", 11, [0, 2, 2]), atol=0.06)


@pytest.mark.long
@pytest.mark.parametrize(("width", "turn"), [(1300, 0), (390, 90)])
def test_in_a_browser_the_dot_covers_the_hand(tmp_path, browser, width, turn):
    write_egodex(tmp_path / "source/0.hdf5", Person(0))
    edits = {"turn_cameras": {"video": turn}, "images": {"crop": [0.1, 0.2, 0.9, 1]}, "action": ["right"]}
    browser.get(page_of(tmp_path / "source", PEOPLE | edits).as_uri())
    set_width(browser, width)
    press(browser, "RIGHT", "RIGHT", "RIGHT")
    picture, dot = (browser.find_element("css selector", each) for each in (".picture", "#moves .dot"))
    box = dot.rect
    place = [
        box[axis] + box[side] / 2 - picture.rect[axis] for axis, side in (("x", "width"), ("y", "height"))
    ]
    browser.execute_script("document.getElementById('moves').remove()")
    browser.execute_script("document.getElementById('player').style.background = '#000'")
    grey = np.asarray(Image.open(io.BytesIO(picture.screenshot_as_png)).convert("L"))[2:-2, 2:-2]
    np.testing.assert_allclose(place, np.argwhere(grey > 100).mean(axis=0)[::-1] + 2.5, atol=1.5)
    assert texts(browser, "#unseen") == [""]
    assert_sound(browser)
