"""An address where a path belongs."""

import sys

import pytest

from tests.support.projects import Project


@pytest.mark.parametrize(
    ("arguments", "address"),
    [
        ("show --dataset=d --out=", "s3://lab/page.html"),
        ("export --run=r --out=", "https://example.org/models"),
        ("train --run=r --results=", "gs://lab/results"),
        ("train --run=r --results=", "hf://lab/results"),
        ("status --set=results=", "az://lab/results"),
        ("status --config=", "s3://lab/config.yaml"),
        ("rollout --checkpoint=hf://lab/arm --env=pusht --out=", "hf://lab/rollouts"),
        ("serve --checkpoint=", "az://lab/model.ckpt"),
        ("init ", "ssh://lab/project"),
    ],
)
def test_it_is_refused_and_nothing_is_made(tmp_path, arguments, address):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/config.yaml").write_text("datasets: {}")
    said = " ".join(Project(tmp_path).say(*(arguments + address).split(), status=2).split())
    assert address in said
    assert "local path" in said
    assert ("export --run" in said) == ("results=" in arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["config"]


@pytest.mark.parametrize(
    "address",
    [
        "s3://KEY:hunter2/x@lab/a",
        "gs://me:hunter2@lab/a",
        "s3://lab/a?X-Amz-Signature=hunter2",
        "s3://hunter2@lab",
    ],
)
@pytest.mark.parametrize(
    "arguments",
    ["inspect ", "init --source=", "convert --dataset=d --source=", "describe ", "export --run=r --out="],
)
def test_credentials_in_it_are_refused_and_shown_nowhere(tmp_path, arguments, address):
    said = Project(tmp_path).say(*(arguments + address).split(), status=2)
    assert "credentials" in said
    assert "hunter2" not in said
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("address", ["s3://", "s3://lab/../x", "gs://la b/x", "s3://localhost:9000/lab"])
def test_a_bad_one_is_refused(tmp_path, address):
    assert "://bucket/path" in Project(tmp_path).say("inspect", address, status=2)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert "egopipe[storage]" in Project(tmp_path).say("init", "--source=s3://lab/a", status=2)
    assert not any(tmp_path.iterdir())
