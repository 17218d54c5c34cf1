"""Batches that are gathered from frames on the device. Here the CPU is that device."""

from dataclasses import replace

import pytest
import torch

from egopipe.commands.doctor.cases import Case, standalone_set
from egopipe.data.loaders.frames import FrameReader
from egopipe.data.loaders.prefetch import tensors_in
from egopipe.data.loaders.resident import ResidentFrames
from egopipe.policy.graphs import shapes_of
from egopipe.training import delivery
from egopipe.training.fast_paths import FastPaths
from egopipe.training.trainer import Trainer
from egopipe.training.world import World
from tests.support.stores import random_episodes, write_store

LENGTHS = [9, 4, 7, 6, 8]


@pytest.fixture
def trainer_of(tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, "_unreserved_bytes", lambda _: 10**9)
    episodes = random_episodes(LENGTHS, ("top", "wrist"), frame_shape=(16, 24))
    del episodes[1].images["wrist"], episodes[2].images["wrist"]
    episodes[3].images["top"] = episodes[3].images["top"][:, :8]
    store = write_store(tmp_path / "store", episodes, "jpeg")

    def trainer(resident, frames=1, **train):
        run = Case("compact", "", {"batch_size": 6, "threads": 2} | train, {"frames": frames}).run()
        one = standalone_set("generated", store, tmp_path, 4, run)
        other = replace(one, robot=replace(one.robot, name="other"), training_ids={"2", "4"})
        paths = FastPaths(resident_frames=resident)
        return Trainer(run, [one, other], World(torch.device("cpu")), fast_paths=paths)

    return trainer


def assert_the_loaders(trainer, plain, start=0, stop=20):
    for found, expected in zip(trainer.inputs(start, stop), plain.inputs(start, stop), strict=True):
        assert shapes_of(found) == shapes_of(expected)
        assert all(map(torch.equal, tensors_in(found), tensors_in(expected)))


@pytest.mark.parametrize(
    ("settings", "start", "stop"), [({}, 0, 20), ({"frames": 3, "accumulate": 2}, 7, 20), ({}, 5, 9)]
)
def test_gathered_batches_are_the_loaders(trainer_of, settings, start, stop):
    trainer = trainer_of(True, **settings)
    assert_the_loaders(trainer, trainer_of(False, **settings), start, stop)
    assert (trainer.checks.passed, trainer.checks.failed) == ({"resident_frames": 0}, {})


def test_no_frame_is_decoded_after_the_first_epochs(trainer_of, monkeypatch):
    read, decoded = FrameReader.read, []
    monkeypatch.setattr(FrameReader, "read", lambda self, reads: decoded.extend(reads) or read(self, reads))
    counts = [len(decoded) for _ in trainer_of(True).inputs(0, 60)]
    assert 0 < counts[35] == counts[-1]


def test_frames_that_do_not_fit_come_from_the_loader(trainer_of, monkeypatch):
    monkeypatch.setattr(delivery, "_unreserved_bytes", lambda _: sum(LENGTHS) * 16 * 24 * 3)
    monkeypatch.setattr(delivery, "ResidentFrames", None)
    assert_the_loaders(trainer_of(True), trainer_of(False), stop=6)


def test_a_faulty_gather_gives_way_before_any_step_sees_it(trainer_of, monkeypatch, capsys):
    gather = ResidentFrames.gather
    monkeypatch.setattr(
        ResidentFrames, "gather", lambda self, camera, rows: gather(self, camera, rows.flip(0))
    )
    assert_the_loaders(trainer_of(True), trainer_of(False), stop=6)
    assert capsys.readouterr().err.count("resident frames differs from the plain one") == 1
