"""ACT as an ONNX graph."""

import numpy as np

from egopipe import load_policy
from egopipe_client.local import LocalPolicy
from tests.support.models import random_observation


def test_act_is_trained_and_exported_and_diffusion_is_refused_before_training(arm):
    arm.say("export", "--run", "act", "--format", "onnx", "--out", arm.root / "exported")
    policy = load_policy(arm.root / "results/act/model.ckpt", device="cpu")
    local, observation = LocalPolicy(arm.root / "exported"), random_observation(policy.robot)
    expected = policy.infer(observation)["actions"]
    np.testing.assert_allclose(local.infer(observation)["actions"], expected, atol=1e-4 * np.ptp(expected))
    assert list(local.metadata["inputs"]) == ["state", *(f"images.{name}" for name in policy.cameras)]
    assert "egopipe serve" in arm.say("export", "--run=diffusion", "--format=onnx", "--out=no", status=2)
    assert not (arm.root / "results/diffusion").exists()
