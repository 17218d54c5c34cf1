import pytest

from egopipe import InputError
from egopipe.config.layers import Layer, assignment_layer
from egopipe.config.loading import validated

CONFIG = {
    "datasets": {"d": {"source": "x", "actions": {"convention": "egocentric"}}},
    "runs": {
        "p": {"datasets": "d", "model": {"name": "pi05", "mode": "lora"}},
        "h": {"datasets": "d", "model": {"name": "hpt"}},
    },
}


@pytest.mark.parametrize(
    ("key", "most"),
    [
        ("datasets.d.actions.horizon", 2000),
        ("datasets.d.actions.window", 2000),
        ("runs.p.train.batch_size", 65536),
        ("runs.p.train.eval_samples", 65536),
        ("runs.p.train.threads", 1024),
        ("runs.p.profile.traced_steps", 1000),
        ("runs.p.model.lora_rank", 1024),
        ("runs.h.model.image_size", 2048),
    ],
)
def test_a_size_that_would_exhaust_memory_is_refused_with_its_limit(key, most):
    validated([Layer("file", CONFIG), assignment_layer(f"{key}={most}")])
    with pytest.raises(InputError, match=f"{key}: .* {most}, .*{most + 1}"):
        validated([Layer("file", CONFIG), assignment_layer(f"{key}={most + 1}")])
