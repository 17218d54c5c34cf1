import pytest

from tests.release.versions import Version, unpack_release
from tests.support.files import ROOT


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    return unpack_release(tmp_path_factory.mktemp("release")).checked(tmp_path_factory.mktemp("empty"))


@pytest.fixture(scope="session")
def today(tmp_path_factory):
    return Version(ROOT).checked(tmp_path_factory.mktemp("empty"))
