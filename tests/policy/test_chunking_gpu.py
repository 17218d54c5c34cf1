"""Real-time chunking on a GPU, against the CPU. It needs no Gymnasium, which a GPU machine may lack."""

import numpy as np
import pytest

from egopipe import load_policy
from tests.support.models import make_robot, random_noise, random_observation, write_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["compact", "pi05", "hpt"])
@pytest.mark.parametrize("chunking", ["guided", "trained"])
def test_a_gpu_continues_a_chunk_as_the_cpu_does(tmp_path, name, chunking):
    robot = make_robot(actions={"horizon": 7, "delta": "0-13"})
    assets = {"tasks.json": b'["uncap the pen"]'} if name == "compact" else {}
    file = write_model(tmp_path / "model.ckpt", [robot], name=name, assets=assets, max_delay=3)
    on_cpu, on_gpu = (load_policy(file, device=device) for device in ("cpu", "cuda"))
    observation, noise = random_observation(robot), random_noise(on_cpu.noise_shape)
    for delay in 1, 3:  # the second replays the first one's graph, with other actions and another delay
        keys = {"previous": random_noise((5, 14), delay) / 10, "delay": delay, "chunking": chunking}
        found, expected = (each.infer(observation, noise, **keys)["actions"] for each in (on_gpu, on_cpu))
        np.testing.assert_allclose(found, expected, atol=0.02)
    assert not on_gpu.sampling.fell_back
