import pytest

from benchmarks.full_size import release_device
from egopipe.commands.doctor.cases import generated_set
from tests import null_gpu


@pytest.fixture(autouse=True)
def fresh_device():
    variables = [null_gpu.variable(name) for name in ("bytes", "capture_fails")]
    before = [each.value for each in variables]
    release_device()
    yield
    for each, value in zip(variables, before, strict=True):
        each.value = value


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    return generated_set(tmp_path_factory.mktemp("generated"))
