"""A corrected reader makes stale the stores of 0.2 that it changes, and no others."""

import h5py
import numpy as np
import pytest
import yaml

from egopipe.base.errors import InputError
from egopipe.config.loading import load_config
from egopipe.stages.convert.run import convert_dataset, refuse_wrong_data
from egopipe.stages.table import open_dag
from tests.support.bags import write_steady
from tests.support.formats import write_aloha, write_video
from tests.support.lerobot import edit_table, table_file, write_lerobot
from tests.support.motions import remedy_in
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


def test_what_0_2_only_warned_of_stops_a_new_training(release_0_2, tmp_path, monkeypatch):
    source = write_lerobot(tmp_path / "gaps", (200, 200, 200), cameras=())
    for episode, lost in ((1, 15), (2, 1)):
        times = np.float32(np.arange(200) + lost * (np.arange(200) > 99)) / 30
        edit_table(table_file(source, episode), lambda columns, times=times: columns.update(timestamp=times))
    (tmp_path / "config").mkdir()
    (tmp_path / "config/config.yaml").write_text("datasets: {gaps: {source: gaps}}")
    release_0_2.egopipe("convert", "--dataset", "gaps", cwd=tmp_path)
    monkeypatch.chdir(tmp_path)

    def stop():
        with open_dag(load_config()) as dag, pytest.raises(InputError, match="uneven_rows") as caught:
            assert dag.step("convert", "gaps").is_current()
            convert_dataset(dag, "gaps")
            refuse_wrong_data(dag, "gaps")
        return str(caught.value)

    assert remedy_in(stop(), "episodes") == {"episodes": {"exclude": ["1"]}}
    source.rename(tmp_path / "moved")
    assert "accept" in stop()
