"""A finding stops every way into training, until it is mended or accepted."""

import h5py
import numpy as np
import pytest

from tests.support.coded import write_video
from tests.support.lerobot import video_file
from tests.support.motions import remedy_in


def blacken(project, number):
    with h5py.File(project.source / f"episode_{number}.hdf5", "r+") as file:
        file["observations/images/top"][...] = 0


def test_every_training_is_refused_before_its_statistics_until_the_remedy_is_pasted(cheap):
    blacken(cheap, 1)
    assert "black_camera" in cheap.say("convert", "--dataset", "d")
    for command in ("train", "train", "evaluate"):
        refusal = cheap.say(command, "--run", "base", status=2)
    assert cheap.built == []
    cheap.edit("datasets.d.episodes", remedy_in(refusal, "episodes")["episodes"])
    cheap.say("train", "--run", "base")
    assert sorted(cheap.read("base/model.ckpt")["learnt"]["store"]["actions"].values()) == [0, 2]


@pytest.mark.setting("datasets.*.accept")
def test_a_waiver_makes_nothing_stale_and_covers_no_later_finding(cheap):
    blacken(cheap, 1)
    cheap.say("normstats", "--dataset", "d", status=None)
    before = cheap.finished_work()
    waiver = remedy_in(cheap.say("train", "--run", "base", status=2), "accept")["accept"]
    cheap.edit("datasets.d.accept", waiver)
    assert "black" not in cheap.say("convert", "--dataset", "d") + cheap.say("train", "--run", "base")
    assert before.items() <= cheap.finished_work().items()

    blacken(cheap, 2)
    assert "episode_2" in cheap.say("train", "--run", "base", status=2)
    cheap.edit("datasets.d.accept", "black_camera")
    cheap.say("train", "--run", "base")


def test_a_finished_model_stays_current_but_is_not_trained_again(cheap):
    blacken(cheap, 1)
    cheap.say("train", "--run", "base", "--set", "datasets.d.accept=black_camera")
    cheap.say("evaluate", "--run", "base")
    assert cheap.built == ["normstats d", "train base", "evaluate base"]
    assert "black_camera" in cheap.say("train", "--run", "base", "--force", status=2)


def test_a_misspelt_kind_is_refused(cheap):
    assert "black_camera" in cheap.say("status", "--set", "datasets.d.accept=blak_camera", status=2)


@pytest.mark.parametrize("way", ["abtest", "sweep", pytest.param("snakemake", marks=pytest.mark.slow)])
def test_no_other_way_into_training_passes_it(small, way):
    write_video(video_file(small.source, 0), [np.zeros((32, 64, 3), np.uint8)] * 9)
    small.edit("abtests.t", {"run": "small", "seeds": 2, "b": {"train.lr": 0.01}})
    small.edit("sweeps.t", {"run": "small", "grid": {"train.lr": [0.01, 0.02]}})
    models = set(small.root.rglob("*.ckpt"))
    if way == "snakemake":
        printed = small.snakemake(target="results/small/model.ckpt", status=1)
    else:
        printed = small.say(way, "--name", "t", status=2)
    assert "accept: [black_camera/" in printed and set(small.root.rglob("*.ckpt")) <= models
