import pytest
import torch

from tests.support.rollouts import add_toy_env


@pytest.fixture(autouse=True)
def beside_the_toy_env(tmp_path, monkeypatch):
    add_toy_env(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def one_thread():
    """Run torch on one thread, since only then does the plain loop match the stage bit for bit."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
