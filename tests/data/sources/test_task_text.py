"""Texts that look the same are one task, whatever the format."""

import h5py
import pytest

from tests.support import formats
from tests.support.bags import recording
from tests.support.converting import convert
from tests.support.numbered import numbered_frames
from tests.support.rlds import episode, write_rlds

SPELLINGS = ["lève la tasse", "lève\xa0la\u202ftasse", "le\u0300ve la tasse ", "\ufefflève la tasse\u200b"]


def write_video(folder):
    formats.write_video(folder / "a.mp4", numbered_frames(0, 0, 4))
    rows = "".join(f"{number},{text}\n" for number, text in enumerate(SPELLINGS))
    (folder / "a.csv").write_text(f"action,task\n{rows}", encoding="utf-8")


def write_hdf5(folder):
    for number, text in enumerate(SPELLINGS):
        with h5py.File(formats.write_aloha(folder / f"{number}.hdf5", number, 2, cameras=()), "a") as file:
            file.attrs["task"] = text


def write_records(folder):
    texts = {"steps/language_instruction": [text.encode() for text in SPELLINGS]}
    write_rlds(folder, {"train": [[episode(0, 4) | texts]]})


def write_bag(folder):
    with recording(folder / "run") as bag:
        for number, text in enumerate(SPELLINGS):
            bag.add("/task", 100 * number, bag.make("std_msgs/String", text))
            bag.joints("/joint_states", 100 * number, ["a"], [number])


@pytest.mark.parametrize("write", [write_video, write_hdf5, write_records, write_bag])
def test_invisible_differences_make_no_second_task(tmp_path, write):
    write(tmp_path / "source")
    assert {each.tasks for each in convert(tmp_path / "source").episodes} == {("lève la tasse",)}
