"""openpi's steps around a model, restated in float64 from its formulae, without egopipe's code."""

import numpy as np
import torch

ALOHA_SIGNS = np.array([1, -1, -1, 1, 1, 1, 1, 1, -1, -1, 1, 1, 1, 1])


def aloha_state(state):
    state = ALOHA_SIGNS * state.astype(np.float64)
    finger = 0.01844 + (0.058 - 0.01844) * state[[6, 13]]
    angle = np.arcsin(np.clip((0.022**2 + finger**2 - 0.036**2) / (2 * 0.022 * finger), -1, 1))
    state[[6, 13]] = (angle - 0.5476) / (1.6296 - 0.5476)
    return state


def aloha_command(actions):
    actions = ALOHA_SIGNS * actions
    actions[:, [6, 13]] = (actions[:, [6, 13]] + 0.5476 + 0.6213) / (1.4910 + 0.6213)
    return actions


def normalized(values, statistics, mode="quantile"):
    if mode == "zscore":
        return (values - statistics["mean"]) / (np.array(statistics["std"]) + 1e-6)
    low, high = _ends(statistics, mode)
    return 2 * (values - low) / (high - low + 1e-6) - 1


def unnormalized(values, statistics, mode="quantile"):
    if mode == "zscore":
        return values * (np.array(statistics["std"]) + 1e-6) + statistics["mean"]
    low, high = _ends(statistics, mode)
    return (values + 1) / 2 * (high - low + 1e-6) + low


def _ends(statistics, mode):
    return (np.array(statistics[name]) for name in (("q01", "q99") if mode == "quantile" else ("min", "max")))


def on_black_square(image):
    """Pad uint8 (H, W, 3), no higher than wide, to a square, as openpi's client does."""
    height, width = image.shape[:2]
    top = (width - height) // 2
    return np.pad(image, ((top, width - height - top), (0, 0), (0, 0)))


def as_unit_tensor(image):
    return torch.tensor(image / 255, dtype=torch.float32).permute(2, 0, 1)
