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
