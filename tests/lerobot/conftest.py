import runpy
import signal
import sys

import pytest

from tests.support.lerobot_policies import create_project, write_vlm


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    return write_vlm(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="session")
def _converted_arm(tmp_path_factory, vlm):
    project = create_project(tmp_path_factory.mktemp("arm") / "project", vlm)
    project.say("normstats", "--dataset", "coded")
    return project


@pytest.fixture
def arm(_converted_arm, tmp_path, no_report):
    """A project with an arm's recordings, and the untrained runs `act`, `diffusion` and `smolvla`."""
    return _converted_arm.copy(tmp_path / "project")


@pytest.fixture
def tool(monkeypatch):
    """Runs one of LeRobot's commands in this process."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(command, *arguments):
        monkeypatch.setattr(sys, "argv", [command, *map(str, arguments)])
        runpy.run_module(f"lerobot.scripts.{command.replace('-', '_')}", run_name="__main__")

    return run
