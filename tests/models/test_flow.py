import numpy as np
import pytest
import torch

from egopipe.models import flow


def test_times_follow_a_beta_distribution_and_the_generator_alone():
    times = flow.draw_time(20_000, torch.Generator().manual_seed(0))
    reference = 0.001 + 0.999 * np.random.default_rng(0).beta(1.5, 1, 200_000)
    levels = np.linspace(0.05, 0.95, 19)
    np.testing.assert_allclose(np.quantile(times, levels), np.quantile(reference, levels), atol=0.01)
    assert 0.001 <= times.min() <= times.max() <= 1
    assert torch.equal(times, flow.draw_time(20_000, torch.Generator().manual_seed(0)))


def test_time_one_is_noise_and_the_velocity_is_the_slope():
    actions, noise = torch.randn(2, 3, 4, 5)
    noisy = flow.noisy_actions(actions, noise, torch.tensor([0, 1, 0.25]))
    assert torch.equal(noisy[0], actions[0])
    assert torch.equal(noisy[1], noise[1])
    torch.testing.assert_close(noisy[2], actions[2] + 0.25 * flow.target_velocity(actions, noise)[2])


def test_losses_average_over_the_real_steps_in_float32():
    velocity = torch.tensor([[[1, 3], [5, 7]]] * 3, dtype=torch.bfloat16)
    target = torch.zeros(3, 2, 2)
    is_pad = torch.tensor([[False, False], [False, True], [True, True]])
    assert flow.sample_losses(velocity, target).tolist() == [21, 21, 21]
    assert flow.sample_losses(velocity, target, is_pad).tolist() == [21, 5, 0]
    assert flow.sample_losses(velocity, target).dtype == torch.float32


def test_time_features_match_float64_even_under_autocast():
    times = torch.tensor([0.001, 0.37, 1.0])
    angles = 2 * np.pi * times.double().numpy()[:, None] / np.geomspace(0.004, 4, 512)
    with torch.autocast("cpu", torch.bfloat16):
        features = flow.time_features(times, 1024)
    np.testing.assert_allclose(features, np.hstack([np.sin(angles), np.cos(angles)]), atol=5e-4)


@pytest.mark.parametrize("steps", [1, 10, 50])
def test_the_sampler_reaches_the_data_along_the_true_velocity(steps):
    actions, noise = torch.randn(2, 3, 4, 5)
    times = []

    def true_velocity(noisy, time):
        times.append(time[0].item())
        return (noisy - actions) / time[:, None, None]

    torch.testing.assert_close(flow.euler_sample(true_velocity, noise, steps), actions)
    assert times == pytest.approx(np.arange(steps, 0, -1) / steps)
