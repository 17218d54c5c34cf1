import pytest

from egopipe.stages.train import run as train_job


@pytest.fixture
def no_report(monkeypatch):
    """Drawing the page takes longer than these tests' training."""
    monkeypatch.setattr(train_job, "write_training_report", lambda path, *_: path.write_text(""))
