"""A store of 0.2 becomes stale if it took attempts for demonstrations, and not for other marks."""

import pytest
import yaml

from egopipe.config.loading import load_config
from egopipe.stages.convert.run import convert_dataset
from egopipe.stages.table import open_dag
from tests.support.formats import write_robomimic
from tests.support.lerobot import edit_info, edit_tables, write_lerobot

pytestmark = pytest.mark.long


def test_only_stores_of_attempts_become_stale(release_0_2, tmp_path, monkeypatch):
    def with_column(folder, name):
        source = write_lerobot(tmp_path / folder, cameras=())
        edit_tables(source, lambda table: table.update({name: [frame > 2 for frame in table["frame_index"]]}))

    with_column("rewarded", "next.reward")
    with_column("dagger", "intervention")
    edit_info(write_lerobot(tmp_path / "client", cameras=()), recorder="egopipe-client")
    write_robomimic(tmp_path / "robomimic/a.hdf5", (3, 4))
    names = ["rewarded", "robomimic", "dagger", "client"]
    (tmp_path / "config").mkdir()
    (tmp_path / "config/config.yaml").write_text(
        yaml.safe_dump({"datasets": {name: {"source": name} for name in names}})
    )
    for name in names:
        release_0_2.egopipe("convert", "--dataset", name, cwd=tmp_path)

    monkeypatch.chdir(tmp_path)
    with open_dag(load_config()) as dag:
        assert [dag.step("convert", name).is_current() for name in names] == [True, True, False, False]
        stores = [convert_dataset(dag, name) for name in names]
    assert [store.episodes[0].is_attempt for store in stores] == [False, False, True, True]
    assert stores[2].episodes[0].marks["intervention"].tolist() == [0, 0, 0, 1, 1]
