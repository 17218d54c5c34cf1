"""The dataset's page, in a real browser."""

import numpy as np
import pytest

from egopipe.config.datasets import DatasetConfig
from egopipe.config.yaml_text import parse_yaml
from egopipe.data.checks.finding import Finding, exclusion
from egopipe.data.store import Store, open_store
from egopipe.stages.convert.report import write_dataset_report
from tests.support.browsing import MARKUP, assert_sound, click, images_in, texts, wait_for
from tests.support.converting import convert
from tests.support.motions import write_demos

pytestmark = pytest.mark.long

ODD_NAME = "<b>\"a\" & 'b' #1, [*]\x85"
LENGTHS = (30, 100, 25, 40, 35, 45)
SETTINGS = {"episodes": {"exclude": ["lift/demo_5"], "holdout": ["lift/demo_2"]}}


def demonstration(number):
    """Its images brighten from a level of their own. Number 3 moves the other way, and 4 has failed."""
    along = np.linspace(0, 1, LENGTHS[number])[:, None]
    motion = np.sin(along * [2, 3]) * (-1 if number == 3 else 1) + number / 100
    images = np.tile(20 + 5 * number + 200 * along[..., None, None], (1, 12, 16, 3)).astype(np.uint8)
    return {"obs/q": motion, "actions": motion + 0.1, "obs/top": images, "@success": number != 4}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page") / "source"
    write_demos(folder / "lift.hdf5", map(demonstration, range(6)))
    write_demos(folder / f"{ODD_NAME}.hdf5", [demonstration(0)])
    convert(folder, SETTINGS | {"task": "lift it", "tasks": {"lift/demo_1": MARKUP}})
    return folder


@pytest.fixture
def page(browser, source):
    browser.get((source.parent / "results/data/d/report.html").as_uri())
    yield browser
    browser.execute_script("localStorage.clear()")
    assert_sound(browser)


def column(page, number):
    return texts(page, f"#episodes tbody tr:not([hidden]) td:nth-child({number})")


def test_each_episode_has_its_row(page):
    assert column(page, 2) == [f"{ODD_NAME}/demo_0", *(f"lift/demo_{number}" for number in range(5))]
    assert column(page, 4) == ["30", "30", "100", "25", "40", "35"]
    assert column(page, 5) == ["lift it", "lift it", MARKUP, *["lift it"] * 3]
    assert column(page, 6) == [*["training"] * 3, "held out", *["training"] * 2]
    assert column(page, 7) == ["has a copy", "duplicate", "", "", "", "failed"]
    assert any("marked as failed" in each for each in texts(page, ".warning"))
    for number, strip in zip((0, 0, 1, 2, 3, 4), images_in(page, "#episodes img"), strict=True):
        centres = strip[strip.shape[0] // 2, (2 * np.arange(5) + 1) * strip.shape[1] // 10, 1]
        np.testing.assert_allclose(centres, 20 + 5 * number + np.linspace(0, 200, 5), atol=5)


def test_headings_sort_and_the_filter_narrows(page):
    click(page, "#episodes th:nth-child(4)")
    assert column(page, 4) == ["100", "40", "35", "30", "30", "25"]
    click(page, "#episodes th:nth-child(4)")
    assert column(page, 4) == ["25", "30", "30", "35", "40", "100"]
    click(page, "#episodes th:nth-child(8)")
    assert column(page, 2)[0] == "lift/demo_3"
    page.find_element("id", "filter").send_keys("FAILED")
    click(page, "#tick-all")
    assert column(page, 2) == ["lift/demo_4"]
    assert texts(page, "#exclude") == [
        'episodes: {exclude: ["lift/demo_5", "lift/demo_4"], holdout: ["lift/demo_2"]}'
    ]


def test_the_line_of_the_ticked_rows_leaves_out_just_those(page, source, tmp_path):
    click(page, "#episodes tbody tr:nth-child(1) input")
    click(page, "#episodes th:nth-child(4)")
    click(page, "#episodes tbody tr:nth-child(1) input")
    (line,) = texts(page, "#exclude")
    store = convert(source, parse_yaml(line, "the page"), tmp_path)
    assert [episode.id for episode in store.episodes] == [f"lift/demo_{number}" for number in (0, 2, 3, 4)]


def test_ticks_outlast_a_reload_and_each_has_its_own_label(page):
    click(page, "#episodes tbody tr:nth-child(3) input")
    page.refresh()
    (ticked,) = page.find_elements("css selector", "#episodes input:checked")
    assert ticked.accessible_name == "Exclude episode lift/demo_1"
    assert "lift/demo_1" in texts(page, "#exclude")[0]


@pytest.mark.parametrize("kind", [None, "wrong_convention"])
def test_a_finding_that_is_cut_short_gets_its_whole_list(browser, tmp_path, kind):
    write_demos(tmp_path / "source/lift.hdf5", map(demonstration, range(2)))
    store, copies = convert(tmp_path / "source"), [str(number) for number in range(0, 60, 2)]
    finding = Finding(f"Keep one of each with {exclusion(copies)}.", episodes=copies, kind=kind)
    write_dataset_report(tmp_path / "page.html", "d", store, DatasetConfig(source="x"), [finding], threads=1)
    browser.get((tmp_path / "page.html").as_uri())
    assert parse_yaml(f"list: {texts(browser, '.paste:not([id])')[0]}", "the page") == {"list": copies}


def test_traces_can_be_told_apart(page):
    def styles(selector, key):
        script = (
            "return [...document.querySelectorAll(arguments[0])].map(e => getComputedStyle(e)[arguments[1]])"
        )
        return page.execute_script(script, selector, key)

    lines = ".traces figure:first-child polyline"
    colours = styles(lines, "stroke")
    assert len(set(colours)) == 5 and styles(".legend line", "stroke") == colours
    assert texts(page, ".legend button")[2] == "lift/demo_2"
    assert [each != "none" for each in styles(lines, "strokeDasharray")] == [False, False, True, False, False]
    click(page, ".legend button:nth-child(2)")
    assert [each == "1" for each in styles(lines, "strokeOpacity")] == [False, True, False, False, False]


def test_late_thumbnails_load_when_they_come_into_sight(browser, source, tmp_path):
    few = open_store(source.parent / "results/data/d")
    copies = [few.manifest.episodes[0].model_copy(update={"id": str(number)}) for number in range(400)]
    store = Store(few.path, few.manifest.model_copy(update={"episodes": copies}))
    write_dataset_report(tmp_path / "page.html", "d", store, DatasetConfig(source="many"), [], threads=1)
    browser.get((tmp_path / "page.html").as_uri())
    last = "#episodes tbody tr:last-child img"
    assert len(column(browser, 2)) == 400 and not images_in(browser, last)
    browser.execute_script("document.querySelector(arguments[0]).scrollIntoView()", last)
    wait_for(browser, lambda: images_in(browser, last))
    assert_sound(browser)
