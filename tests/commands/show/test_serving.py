"""`egopipe show --serve`."""

import re
import signal
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from tests.support.browsing import click, images_in, texts, wait_for
from tests.support.coded import code, read_code
from tests.support.lerobot import write_lerobot
from tests.support.projects import Project

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A project, and the address of its dataset's page."""
    project = Project(tmp_path_factory.mktemp("served"))
    project.config.parent.mkdir()
    project.config.write_text("datasets: {größe: {source: recordings/coded}}")
    write_lerobot(project.source, (4, 5, 6))
    with project.start("egopipe", "show", "--dataset=größe", "--serve") as process:
        yield project, next(found[0] for line in process.stdout if (found := re.match(r"http://\S+", line)))
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0


def status_of(address, path=None, **headers):
    url = urlsplit(address)
    connection = HTTPConnection(url.netloc, timeout=60)
    connection.request("GET", path or url.path, headers=headers)
    status = connection.getresponse().status
    connection.close()
    return status


def test_only_this_machines_pages_are_answered(served):
    _, address = served
    own = urlsplit(address)
    assert own.hostname == "127.0.0.1"
    assert status_of(address) == status_of(address, Origin=f"http://{own.netloc}") == 200
    assert status_of(address, Host="localhost:9000") == 200  # through a tunnel
    for foreign in ({"Host": "example.org"}, {"Origin": "http://example.org"}, {"Origin": "null"}):
        assert status_of(address, **foreign) == 403
    assert status_of(address, "/index.html") == 404


def test_nothing_but_the_results_pages_is_served(served):
    project, address = served
    prefix, secret = urlsplit(address).path.split("/")[1], project.root / "secret.html"
    secret.write_text("secret")
    (project.root / "results/link.html").symlink_to(secret)
    assert status_of(address, f"/{prefix}/index.html") == 200
    manifest = "data/gr%C3%B6%C3%9Fe/manifest.json"
    for path in ("../secret.html", "%2e%2e/secret.html", secret, "link.html", manifest, "%00.html"):
        assert status_of(address, f"/{prefix}/{path}") == 404


def test_a_folder_that_is_a_link_to_another_disk_is_served(served, tmp_path):
    project, address = served
    (tmp_path / "eval.html").write_text("a page")
    (project.root / "results/far").symlink_to(tmp_path)
    prefix = urlsplit(address).path.split("/")[1]
    assert status_of(address, f"/{prefix}/far/eval.html") == 200
    assert status_of(address, f"/{prefix}/far/../{tmp_path.name}/eval.html") == 404


@pytest.mark.long
def test_a_row_opens_its_episode_which_goes_on_to_the_next(served, browser):
    project, address = served
    browser.get(address)
    for link, episode in (("#episodes tbody tr:nth-child(2) a[href]", 1), ("a[rel=next][href]", 2)):
        wait_for(browser, lambda link=link: browser.find_elements("css selector", link))
        click(browser, link)
        wait_for(browser, lambda episode=episode: texts(browser, "h1") == [f"Episode {episode} of größe"])
        wait_for(browser, lambda: browser.find_elements("id", "related"))
        assert read_code(images_in(browser, "#cameras img")[0]) == code(0, episode, 0)
    assert not browser.find_elements("css selector", "a[rel=next], #serve-hint, .outdated")
    assert not list(project.root.glob("results/data/*/show"))
