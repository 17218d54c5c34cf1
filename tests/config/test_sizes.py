import re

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
    ("key", "large_but_real"),
    [
        ("datasets.d.actions.horizon", 500),
        ("datasets.d.actions.window", 500),
        ("runs.p.train.batch_size", 8192),
        ("runs.p.train.eval_samples", 10_000),
        ("runs.p.train.threads", 256),
        ("runs.p.profile.traced_steps", 100),
        ("runs.p.model.lora_rank", 256),
        ("runs.h.model.image_size", 1024),
    ],
)
def test_a_size_that_would_exhaust_memory_is_refused_with_a_limit_that_works(key, large_but_real):
    def load(value):
        return validated([Layer("file", CONFIG), assignment_layer(f"{key}={value}")])

    load(large_but_real)
    with pytest.raises(InputError, match=key) as refused:
        load(1_000_000)
    (limit,) = {int(number) for number in re.findall(r"\d+", str(refused.value))} - {1_000_000}
    load(limit)
    with pytest.raises(InputError, match=key):
        load(limit + 1)
