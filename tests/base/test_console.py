import sys

from egopipe.base import console


def test_progress_prints_lines_with_the_time_left(monkeypatch, capsys):
    clock = iter([0, 4, 30])
    monkeypatch.setattr(console, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with console.progress("train [x]", total=100, unit="steps", done=10) as advance:
        advance(4)
        advance(26, "loss 0.5")
    assert capsys.readouterr().err == "train [x]: 40/100 steps, 0:01:00 left, loss 0.5\n"


def test_progress_draws_a_bar_on_a_terminal(monkeypatch, capsys):
    monkeypatch.delenv("EGOPIPE_PLAIN_PROGRESS", raising=False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with console.progress("train [x]", total=2, unit="steps") as advance:
        advance(2)
    drawn = capsys.readouterr().err
    assert "train [x]" in drawn
    assert "━" in drawn
