"""A corrected reader makes stale the stores of 0.2 that it changes, and no others."""

import h5py
import pytest
import yaml

from egopipe.config.loading import load_config
from egopipe.stages.convert.run import convert_dataset
from egopipe.stages.table import open_dag
from tests.support.bags import write_steady
from tests.support.formats import write_aloha, write_video
from tests.support.numbered import numbered_frames
from tests.support.rlds import write_numbered

pytestmark = pytest.mark.long

SOUND, MISREAD = {"aloha", "bag", "rlds"}, {"stated", "pasted"}


def current():
    with open_dag(load_config()) as dag:
        return {name for name in SOUND | MISREAD if dag.step("convert", name).is_current()}


def test_only_misread_stores_become_stale(release_0_2, tmp_path, monkeypatch):
    write_aloha(tmp_path / "aloha/a.hdf5", 0, 2)
    write_steady(tmp_path / "bag/run")
    write_numbered(tmp_path / "rlds")
    with h5py.File(write_aloha(tmp_path / "stated/a.hdf5", 0, 2), "a") as file:
        file.attrs["fps"] = 10
    write_video(tmp_path / "pasted/a.mp4", numbered_frames(0, 0, 2))
    (tmp_path / "pasted/a.csv").write_text("action,task\n1,a\xa0b\n2,a b\n", encoding="utf-8")
    (tmp_path / "tasks.csv").write_text("episode,task\na,wipe\n")
    datasets = {name: {"source": name} for name in SOUND | MISREAD}
    datasets["stated"]["tasks"] = "tasks.csv"
    (tmp_path / "config").mkdir()
    (tmp_path / "config/config.yaml").write_text(yaml.safe_dump({"datasets": datasets}))
    for name in datasets:
        release_0_2.egopipe("convert", "--dataset", name, cwd=tmp_path)

    monkeypatch.chdir(tmp_path)
    assert current() == SOUND
    with open_dag(load_config()) as dag:
        assert convert_dataset(dag, "stated").episodes[0].fps == 10
        assert convert_dataset(dag, "pasted").episodes[0].tasks == ("a b",)
    assert current() == SOUND | MISREAD
    for name in datasets:
        (tmp_path / name).rename(tmp_path / f"{name}.moved")
    assert current() == SOUND | MISREAD
