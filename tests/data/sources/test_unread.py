import pytest

from egopipe.base.errors import InputError
from tests.support import formats
from tests.support.bags import write_steady
from tests.support.numbered import read
from tests.support.rlds import write_numbered


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([".hidden"], "the folder is empty"),
        (["a.pkl", "b/c.pkl", "d.txt"], r"2 \.pkl, 1 \.txt.*a\.pkl.*never opened"),
        (["run/metadata.yaml"], ".mcap or .db3"),
        (["features.json"], "also has .tfrecord files"),
        (["all.tar"], "Unpack the archives"),
        (["notes.txt"], "folder of a LeRobot dataset.*ROS bags"),
    ],
)
def test_a_folder_says_what_it_holds_and_what_it_lacks(tmp_path, names, message):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    with pytest.raises(InputError, match=message) as refused:
        read(tmp_path)
    assert str(refused.value).count(str(tmp_path)) == 1


def test_an_empty_file_and_an_hdf5_file_without_arrays(tmp_path):
    (tmp_path / "a.dat").touch()
    formats.h5py.File(tmp_path / "b.h5", "w").close()
    with pytest.raises(InputError, match=r"a\.dat is empty"):
        read(tmp_path / "a.dat")
    with pytest.raises(InputError, match="holds no array"):
        read(tmp_path / "b.h5")


def test_what_a_dataset_was_made_from_or_into_does_not_join_it(tmp_path):
    formats.write_aloha(tmp_path / "hdf5/episode_0.hdf5", 0, 2)
    write_steady(tmp_path / "raw/run")
    write_steady(tmp_path / "loose.bag", storage="ros1")
    for name in "ab":
        write_numbered(tmp_path / name)
    assert [each.id for each in read(tmp_path).episodes] == ["hdf5/episode_0"]
