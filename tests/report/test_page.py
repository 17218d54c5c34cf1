import base64
from xml.etree import ElementTree

import numpy as np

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


def test_a_long_curve_makes_a_small_image():
    assert len(drawn(["a"], points=10_000)) < 200_000  # as vectors, its markers alone take over a megabyte
