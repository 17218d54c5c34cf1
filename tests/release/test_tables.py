"""A corrected reading makes stale the stores of 0.1 that it changes, and no others."""

import pytest
import yaml

from egopipe.config.loading import load_config
from egopipe.stages.convert.run import convert_dataset
from egopipe.stages.table import open_dag
from tests.support.formats import write_video
from tests.support.numbered import numbered_frames

pytestmark = pytest.mark.long

SOUND = "timestamp,state,action\n0,1,2\n0.1,2,3\n"
TABLES = {"sound": SOUND, "single": SOUND, "misread": "state;action;gain\n1.234;1;0,5\n1.500;2;0,5\n"}


def current():
    with open_dag(load_config()) as dag:
        return {name for name in TABLES if dag.step("convert", name).is_current()}


def test_only_misread_stores_become_stale(release_0_1, tmp_path, monkeypatch):
    sources = {"sound": "sound", "single": "single/a.mp4", "misread": "misread"}
    (tmp_path / "config").mkdir()
    config = {"datasets": {name: {"source": source} for name, source in sources.items()}}
    (tmp_path / "config/config.yaml").write_text(yaml.safe_dump(config))
    for name, table in TABLES.items():
        write_video(tmp_path / name / "a.mp4", numbered_frames(0, 0, 2), fps=10)
        (tmp_path / name / "a.csv").write_text(table)
        (tmp_path / name / "README.md").write_text("The release hashed this too.")
        release_0_1.egopipe("convert", "--dataset", name, cwd=tmp_path)

    monkeypatch.chdir(tmp_path)
    assert current() == {"sound", "single"}
    with open_dag(load_config()) as dag:
        assert convert_dataset(dag, "misread").episodes[0].state[0, 0] == pytest.approx(1.234)
    assert current() == set(TABLES)
    (tmp_path / "single/a.csv").write_text(SOUND.replace("2,3", "2,4"))
    assert current() == {"sound", "misread"}
    (tmp_path / "single/a.csv").unlink()
    assert current() == {"sound", "misread"}
