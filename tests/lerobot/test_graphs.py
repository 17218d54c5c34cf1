"""What lets a step of LeRobot's ACT and Diffusion Policy be a graph. A tape stands in for it on the CPU."""

import itertools

import pytest
import torch
from torchvision.transforms.functional import crop

from egopipe.commands.doctor.cases import generated_set, lerobot_case
from egopipe.commands.doctor.comparing import compare
from egopipe.models.lerobot.diffusion import DeviceRandomCrop
from egopipe.training.fast_paths import FastPaths
from tests.support.tapes import taped_graphs


@pytest.mark.parametrize(("policy", "settings"), [("act", {}), ("diffusion", {"crop_is_random": False})])
def test_a_replayed_step_is_the_plain_one(tmp_path, monkeypatch, policy, settings):
    taped_graphs(monkeypatch)
    case = lerobot_case(policy, **settings)
    found = compare(
        case, generated_set(tmp_path, case.run()), torch.device("cpu"), FastPaths(step_graphs=True)
    )
    assert found.faults() == [] and found.self_checks["step_graphs"] < 0.01


def test_the_crop_on_a_device_is_one_of_torchvisions_and_takes_each_corner():
    torch.manual_seed(0)
    images, cropper = torch.arange(2 * 3 * 5 * 7).view(2, 3, 5, 7), DeviceRandomCrop((4, 5))
    corners = set()
    for _ in range(60):
        cropped = cropper.drawn_on_device(images)
        corner = divmod(int(cropped[0, 0, 0, 0]), 7)
        assert torch.equal(cropped, crop(images, *corner, 4, 5))
        corners.add(corner)
    assert corners == set(itertools.product(range(2), range(3)))
