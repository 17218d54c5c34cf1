"""Mistakes and odd text in what a user gives, as any command meets them."""

import resource
from contextlib import contextmanager

import pytest

from egopipe.base.console import printable
from egopipe.report.tables import Terminal, print_rows
from tests.support import lerobot

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b31m\r"
SPELT_OUT = r"\x1b]0;title\x07\x1b[2J\x9b31m\r"
LONG = "x" * 9000


@pytest.mark.parametrize(
    "arguments",
    [
        ("status", "--set", f"runs.pi05.train.lr={LONG}"),
        ("status", "--set", f"runs.pi05.train.{LONG}=1"),
        ("status", "--set", f"runs.pi05.datasets={LONG}", "--results", LONG),
        ("status", "--set", f"datasets.coded.cameras=[{'[a], ' * 3000}]"),
        ("status", "--set", f"runs.pi05.train=[{'1, ' * 3000}]"),
        ("status", "--set", "a." * 3000 + "a=1"),
        ("status", "--set", "runs.pi05.model.sampling_steps=1000000000"),
        ("status", "--set", "results=~no-such-user/x"),
        ("status", "--config", "/dev/zero"),
        ("train", "--run", LONG),
        ("serve", "--checkpoint", "results/pi05/model.ckpt", "--port", "0", "--device", "meta"),
        ("init", "Snakefile/inside"),
        ("convert", "--dataset", "new", "--source", "loop"),
    ],
    ids=lambda arguments: " ".join(arguments)[:50],
)
def test_a_mistake_gets_a_short_message_and_status_2(project, capsys, arguments):
    (project.root / "loop").symlink_to("loop")
    assert project.call(*arguments) == 2
    message = capsys.readouterr().err
    assert len(message) < 3000
    assert "EGOPIPE_DEBUG" not in message


def test_escape_codes_in_recordings_are_spelt_out(project, capsys, monkeypatch):
    monkeypatch.setattr(lerobot, "TASKS", (f"pick{ESCAPES}", "place"))
    source = lerobot.write_lerobot(project.root / f"odd{ESCAPES}")
    vector = {"dtype": "float32", "shape": [3], "names": [f"joint{ESCAPES}", "b", "c"]}
    lerobot.edit_features(source, {"action": vector})
    for status, *arguments in (
        (0, "inspect", source),
        (0, "normstats", "--source", source, "--out", "stats.json"),
        (2, "inspect", source / "absent"),
    ):
        assert project.call(*arguments) == status
        printed = "".join(capsys.readouterr())
        assert SPELT_OUT in printed
        assert not set(printed) & set("\x1b\x07\x9b\r")


def test_on_a_terminal_only_richs_own_styles_get_through(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    print_rows(Terminal(width=100), "title\x1b[2J", [["joint"], [ESCAPES]])
    printed = capsys.readouterr().out
    assert "\x1b[1mtitle\\x1b[2J\x1b[0m" in printed
    assert SPELT_OUT in printed


def test_ordinary_text_is_left_alone():
    text = "左腕\touvre la boîte\nC:\\data \N{WAVING HAND SIGN}"
    assert printable(text) == text


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("arguments", "size", "file"),
    [
        (("train", "--run", "hpt"), 500_000, ".safetensors"),
        (("evaluate", "--run", "pi05"), 50_000, "eval.html"),
    ],
)
def test_a_limit_on_file_size_names_the_file(project, capsys, arguments, size, file):
    with files_limited_to(size):
        assert project.call(*arguments) == 1
    message = capsys.readouterr().err
    assert f"{file}" in message and "`ulimit -f`" in message
