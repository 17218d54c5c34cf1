"""The samplers' regions, traced whole on the CPU. tests/null_gpu compiles them for a GPU."""

from functools import partial

import numpy as np
import pytest
import torch

from egopipe import InputError, load_policy
from egopipe.models.regions import regions_run_by
from egopipe.policy.compiling import CompiledRegions, RegionCalls, kernel_cache
from egopipe.policy.sampling import EagerSampling
from egopipe.training.initial_model import randomize_zero_layers
from tests.support.models import make_robot, random_noise, random_observation, write_model


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))


def lean_policy(tmp_path, name):
    policy = load_policy(write_model(tmp_path / "model.ckpt", name=name, max_delay=2), device="cpu")
    randomize_zero_layers(policy.model)
    infer = partial(policy.infer, random_observation(make_robot()), random_noise(policy.noise_shape))
    requests = [infer, partial(infer, previous=np.zeros((3, 14)), delay=2, chunking="trained")]
    expected = [request()["actions"] for request in requests]
    if name == "pi05":  # whose lean sampler is another function
        policy.model.sample_actions = policy.model.lean_sampler()
    assert type(policy.sampling) is EagerSampling
    return requests, expected


@pytest.mark.parametrize("name", ["pi05", "hpt"])
def test_a_request_has_three_regions_however_deep_the_model(tmp_path, name):
    (request, _), (expected, _) = lean_policy(tmp_path, name)
    with regions_run_by(calls := RegionCalls(torch.device("cpu"))):
        np.testing.assert_allclose(request()["actions"], expected, atol=1e-3)
    request()  # outside the block, so it adds nothing
    assert len(calls.calls) == 3


@pytest.mark.long
@pytest.mark.parametrize("name", ["pi05", "hpt"])
def test_traced_regions_give_the_plain_actions(tmp_path, monkeypatch, own_cache, name):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    requests, expected = lean_policy(tmp_path, name)
    with regions_run_by(CompiledRegions()):
        for request, actions in zip(requests, expected, strict=True):
            np.testing.assert_allclose(request()["actions"], actions, atol=1e-3)


@pytest.mark.long
def test_kernels_outlast_a_reboot_unless_the_user_has_chosen_their_place(tmp_path, monkeypatch, own_cache):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    assert kernel_cache() == tmp_path / "kernels"
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    assert kernel_cache() == tmp_path / "home/egopipe/kernels"


def test_a_cpu_compiles_nothing_and_refuses_float8(tmp_path):
    policy = load_policy(write_model(tmp_path / "model.ckpt"), device="cpu")
    assert policy.compile() is False
    with pytest.raises(InputError, match="float8 needs a GPU"):
        policy.compile(float8=True)
