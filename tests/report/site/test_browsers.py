"""A real project's site, from disk and after a move, in Chromium and in Firefox."""

import shutil
from pathlib import Path
from urllib.parse import unquote, urldefrag, urlsplit

import pytest

from tests.support.browsing import click, set_width, texts, wait_for
from tests.support.once import built_once
from tests.support.projects import Project
from tests.support.sites import DATASET, RUN, build_site

pytestmark = pytest.mark.long

LINKS = "return [...document.querySelectorAll('a[href]')].map(each => each.href)"
# The texts of the numbers that are broken across lines.
BROKEN_NUMBERS = """
    const broken = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
        const node = walker.currentNode, range = document.createRange();
        for (const found of node.data.matchAll(/(?<![\\w.:/-])\\d+\\.\\d+(e-\\d+)?(?![\\w.-])/g)) {
            range.setStart(node, found.index);
            range.setEnd(node, found.index + found[0].length);
            const tops = new Set([...range.getClientRects()].filter(box => box.width).map(box => box.top));
            if (tops.size > 1) broken.push(found[0]);
        }
    }
    return broken;
"""
# A chart's text is 12 pixels high at its natural size.
CHART_TEXT = """
    const done = arguments[0];
    Promise.all([...document.querySelectorAll(".plot img")].map(async (image) => {
        await image.decode();
        return (12 * image.width) / image.naturalWidth;
    })).then(done);
"""


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def each_browser(request):
    from benchmarks import browser

    started = getattr(browser, f"start_{request.param}")()
    with started or pytest.skip(f"needs {request.param} and its driver"):
        yield started


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return Project(built_once(tmp_path_factory, "site", build_site))


@pytest.fixture
def moved(built, tmp_path):
    return Path(shutil.copytree(built.root / "results", tmp_path / "50% of 腕's #1?", symlinks=True))


def visit(browser, page):
    browser.get(page if isinstance(page, str) else page.as_uri())
    if browser.find_elements("id", "site"):
        wait_for(browser, lambda: browser.find_elements("id", "related"))


def file_of(url):
    return Path(unquote(urlsplit(url).path))


def test_every_link_leads_to_a_page_that_fits_a_phone_and_leads_back(each_browser, moved):
    browser, index = each_browser, moved / "index.html"
    set_width(browser, 390)
    waiting, links, charts = [index.as_uri()], {}, 0
    while waiting:
        if (page := file_of(url := waiting.pop())) in links:
            continue
        assert page.is_file() and page.is_relative_to(moved), url
        visit(browser, url)
        found = [urldefrag(each).url for each in browser.execute_script(LINKS)]
        links[page] = set(map(file_of, found))
        waiting += found
        assert page == index or index in links[page]
        assert browser.title != "ran"
        widths = "return [innerWidth, document.documentElement.scrollWidth]"
        window, content = browser.execute_script(widths)
        assert content <= window == 390, page
        assert browser.execute_script(BROKEN_NUMBERS) == [], page
        heights = browser.execute_async_script(CHART_TEXT)
        assert min(heights, default=12) >= 10, page
        charts += len(heights)

    assert charts > 20
    assert links.keys() == {page for page in moved.rglob("*.html") if "history" not in page.parts[-3:]}
    run, dataset, sweep = moved / RUN, moved / "data" / DATASET, moved / "sweeps/rates/report.html"
    judges = {run / "eval.html", run / "rollout.html", sweep, moved / "abtests/slower/report.html"}
    assert links[run / "report.html"] >= {dataset / "report.html", *judges}
    assert links[dataset / "report.html"] >= {run / "report.html", dataset / "show/0.html"}
    assert dataset / "show/1.html" in links[dataset / "show/0.html"]
    videos = set(sweep.parent.glob("*/seed-0/rollout.html"))
    assert len(videos) == 4 and links[sweep] >= videos and all(sweep in links[each] for each in videos)


def test_a_runs_page_opens_with_the_verdicts_that_came_after_it(each_browser, moved):
    (kept,) = moved.glob(f"{RUN}/history/*/report.html")
    assert kept.read_bytes() == (moved / RUN / "report.html").read_bytes()
    for page in (moved / RUN / "report.html", kept):
        visit(each_browser, page)
        success, error = texts(each_browser, "#news .finding")
        assert "success rate" in success and "holding still" in error
        assert all(file_of(each).is_file() for each in each_browser.execute_script(LINKS))


def test_a_rollout_pauses_and_scrubs_and_no_episode_is_shown_twice(each_browser, moved):
    visit(each_browser, moved / RUN / "rollout.html")
    assert len(set(texts(each_browser, "figcaption .muted"))) == len(texts(each_browser, "video")) == 2
    scrub = """
        const done = arguments[0], video = document.querySelector("video");
        video.pause();
        video.onseeked = () => done([video.controls, video.paused, video.currentTime / video.duration]);
        video.currentTime = video.duration / 2;
    """
    is_ready = "return document.querySelector('video').readyState >= 2"
    wait_for(each_browser, lambda: each_browser.execute_script(is_ready))
    assert each_browser.execute_async_script(scrub) == [True, True, pytest.approx(0.5, abs=0.05)]


def test_a_page_from_before_the_site_is_framed_by_its_links(each_browser, built, tmp_path):
    project = built.copy(tmp_path / "copy")
    (project.root / "results" / RUN / "eval.html").write_text("<!doctype html><h1>Of old</h1>")
    project.say("status")
    visit(each_browser, project.root / "results" / RUN / "report.html")
    click(each_browser, "#tabs a:nth-child(2)")
    wait_for(each_browser, lambda: texts(each_browser, "#tabs [aria-current]") == ["Evaluation"])
    each_browser.switch_to.frame("frame")
    wait_for(each_browser, lambda: texts(each_browser, "h1") == ["Of old"])
    each_browser.switch_to.default_content()


def test_a_page_that_is_sent_alone_shows_no_dead_link(each_browser, moved, tmp_path):
    each_browser.get(Path(shutil.copy(moved / RUN / "eval.html", tmp_path)).as_uri())
    wait_for(each_browser, lambda: not each_browser.find_element("id", "site").is_displayed())
    assert "holding still" in texts(each_browser, ".finding")[0]


def test_pages_say_when_what_they_show_has_changed(each_browser, built, tmp_path):
    project = built.copy(tmp_path / "copy")
    results = project.root / "results"
    (predictions,) = results.glob(f"{RUN}/show/*/*.html")
    (earlier,) = results.glob(f"{RUN}/history/*/report.html")
    episode = results / "data" / DATASET / "show/0.html"

    def news(page):
        visit(each_browser, page)
        return " ".join(texts(each_browser, "#news .warning"))

    assert news(predictions) == news(episode) == news(earlier) == ""
    project.edit(f"runs.{RUN}.train.steps", 3)
    project.say("status")
    assert "train.steps: 10 -> 3" in news(results / RUN / "report.html")
    project.say("train", f"--run={RUN}")
    assert "outdated" in news(predictions) and "earlier result" in news(earlier) and news(episode) == ""
    project.edit(f"datasets.{DATASET}.episodes.exclude", ["0"])
    project.say("convert", f"--dataset={DATASET}")
    assert "outdated" in news(episode)
