import pytest

from tests.release.versions import COMMITS, Version, unpack_release
from tests.support.files import ROOT


@pytest.fixture(scope="session", params=COMMITS)
def release(request, tmp_path_factory):
    """Each earlier release in turn."""
    return unpack_release(request.param, tmp_path_factory)


@pytest.fixture(scope="session")
def release_0_1(tmp_path_factory):
    return unpack_release("0.1", tmp_path_factory)


@pytest.fixture(scope="session")
def release_0_2(tmp_path_factory):
    return unpack_release("0.2", tmp_path_factory)


@pytest.fixture(scope="session")
def today(tmp_path_factory):
    return Version("today", ROOT).checked(tmp_path_factory.mktemp("empty"))
