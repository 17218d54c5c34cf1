import pytest

from tests.support.exports import published_model_writer


@pytest.fixture
def published(tmp_path, monkeypatch):
    return published_model_writer(tmp_path, monkeypatch)
