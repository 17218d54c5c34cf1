"""The page on improving a policy, followed on the stand-in SO-101."""

import csv
import importlib
import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from unittest.mock import MagicMock

import numpy as np
import pytest

from egopipe_client import Unsafe
from tests.support.files import ROOT
from tests.support.projects import Project
from tests.support.serving import server_process


@pytest.mark.parametrize(("what", "picks"), [("correct", True), ("judge", False)])
def test_a_warning_brings_help_only_in_corrections_and_is_no_success(monkeypatch, capsys, what, picks):
    monkeypatch.syspath_prepend(ROOT / "client/examples")
    example, taken_over = importlib.import_module("so101_stand_in"), []

    def step(_, takeover):
        if takeover is None:
            raise Unsafe(["The state is far outside the recorded range."])
        taken_over.append(takeover)
        return np.array(takeover)

    joints = dict.fromkeys(("state_names", "action_names"), example.JOINTS)
    about = joints | {"state_dim": 6, "action_dim": 6, "image_sizes": {}}
    client = MagicMock(metadata=about, fps=30, ticks=range, step=step)
    client.__enter__.return_value = client
    monkeypatch.setattr(example, "Client", lambda *_, **__: client)
    example.main([what, "--record=unused", "--trials=1"])
    client.end_episode.assert_called_once_with(picks)
    assert bool(taken_over) == picks and "0 of 1" in capsys.readouterr().out


@pytest.mark.long
def test_takeovers_give_a_model_that_compare_finds_better(tmp_path):
    """As written, but for the servers' ports."""
    section = (ROOT / "docs/improving.md").read_text().partition("### Without hardware")[2]
    commands = re.search(r"```text\n(.*?)```", section, re.DOTALL)[1]
    shutil.copytree(ROOT / "client/examples", tmp_path / "client/examples")
    project, urls = Project(tmp_path), {}
    with ExitStack() as servers:
        for program, *arguments in map(shlex.split, filter(None, commands.splitlines())):
            if program == "cd":
                project = Project(project.root / arguments[0])
            elif arguments[0] == "serve":
                _, _, model, _, port, _ = arguments
                _, urls[f"ws://127.0.0.1:{port}"] = servers.enter_context(
                    server_process(project.root / model)
                )
            elif program == "egopipe":
                print(project.say(*arguments))
            else:
                own = [urls.get(each, each) for each in arguments]
                program = sys.executable if program == "python" else program
                subprocess.run([program, *own], cwd=project.root, check=True, timeout=900)

    with (project.root / "attempts/trials.csv").open() as file:
        takeovers = [int(row["takeovers"]) for row in csv.DictReader(file)]
    assert min(takeovers) == 0 and max(takeovers) > 1  # the person also hands back
    verdict = json.loads((project.root / "comparison/compare.json").read_text())["verdict"]
    assert verdict == "better"
