import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def recordings():
    """The folder of public recordings that docs/development.md lists."""
    folder = os.environ.get("EGOPIPE_TEST_DATA")
    if not folder:
        pytest.skip("EGOPIPE_TEST_DATA is not set")
    return Path(folder).resolve()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
