"""An address where a path belongs."""

import pytest

from tests.support.projects import Project


@pytest.mark.parametrize(
    ("arguments", "address"),
    [
        ("export --checkpoint=model.ckpt --out=", "s3://lab/models"),
        ("export --run=r --out=", "https://example.org/models"),
        ("train --run=r --results=", "gs://lab/results"),
        ("train --run=r --results=", "hf://lab/results"),
        ("status --set=results=", "az://lab/results"),
        ("status --config=", "s3://lab/config.yaml"),
        ("rollout --checkpoint=hf://lab/arm --env=pusht --out=", "hf://lab/rollouts"),
        ("serve --checkpoint=", "s3://lab/model.ckpt"),
        ("init ", "ssh://lab/project"),
    ],
)
def test_it_is_refused_and_nothing_is_made(tmp_path, arguments, address):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/config.yaml").write_text("datasets: {}")
    said = " ".join(Project(tmp_path).say(*(arguments + address).split(), status=2).split())
    assert address in said
    assert "local path" in said
    assert [path.name for path in tmp_path.iterdir()] == ["config"]
