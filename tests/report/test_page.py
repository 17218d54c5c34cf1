import base64
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from bs4 import BeautifulSoup

from egopipe.config.datasets import DatasetConfig
from egopipe.data.checks.finding import Finding, exclusion, keeping_settings
from egopipe.report.page import _with_code, figure_uri, new_figure


def drawn(names, points=10):
    with new_figure(6, 3) as figure:
        axes = figure.subplots()
        axes.plot(np.random.default_rng(0).random(points) * len(names), ".-")
        axes.set_yticks(range(len(names)), names)
        return base64.b64decode(figure_uri(figure).removeprefix("data:image/svg+xml;base64,"))


def test_names_in_any_script_stay_text_for_the_browser_to_draw():
    names = ["左腕_関節", "그리퍼", "ข้อมือ", "<b>&$x$", "red\x1b[31m"]
    texts = [each.text for each in ElementTree.fromstring(drawn(names)).findall(".//{*}text")]
    assert texts[-5:] == [*names[:4], "red\ufffd[31m"]


def test_a_messages_line_to_paste_is_set_as_code_and_stays_text():
    assert (
        _with_code("<b> Set `task: <i>`, or ` this")
        == "&lt;b&gt; Set <code>task: &lt;i&gt;</code>, or ` this"
    )


@pytest.mark.parametrize(
    "name", ["it`s", "`", "a `b", "`a`b", "<img src=x>`&amp;", 'say "`"', "two  spaces\\"]
)
def test_a_users_backticks_stay_in_the_message_and_in_its_line_to_paste(name):
    settings = DatasetConfig(source="x", episodes={"exclude": ["old"]})
    opening = f"Episode {name} has the task 'press `A` now'. Set "
    (finding,) = keeping_settings([Finding(f"{opening}{exclusion([name])}.")], settings)
    page = BeautifulSoup(_with_code(finding.text), "html.parser")
    (line,) = page.find_all(True)
    assert yaml.safe_load(line.text) == {"episodes": {"exclude": ["old", name]}}
    assert page.text == f"{opening}{line.text}."


def test_a_long_curve_makes_a_small_image():
    assert len(drawn(["a"], points=10_000)) < 200_000  # as vectors, its markers alone take over a megabyte
