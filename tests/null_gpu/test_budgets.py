"""Launches, waits and memory of the full-size models. These are counts, and say nothing of time."""

from functools import cache, partial

import pytest
import torch

from benchmarks.full_size import CASES, release_device, trainer_for
from benchmarks.request import REQUESTS, observation_for, policy_for
from egopipe.stages.profile.roofline import H100, estimate_ms
from tests import null_gpu
from tests.null_gpu.stand_ins import first_of

EAGER = {"compile": {"enabled": False}}
SPARE_GB = 5
MOST_PASSES = 3  # further ones repeat the third


@pytest.fixture(scope="module")
def dataset_of(tmp_path_factory):
    return cache(lambda name: CASES[name].dataset(tmp_path_factory.mktemp("case")))


def steady_step(trainer):
    """The counts of a step after the first two, and the most memory that any of them took, in GB."""
    (batch,) = trainer.inputs(0, 1)
    batch = batch[:MOST_PASSES]
    torch.cuda.empty_cache()
    for step in range(2 if len(batch) == 1 else 1):
        trainer.step(step, batch)
    peak = torch.cuda.max_memory_reserved()
    counts = null_gpu.counted(partial(trainer.step, 2, batch))
    return counts, max(peak, torch.cuda.max_memory_reserved()) / 1e9


def measured(dataset, run, ranks):
    """Keeps no trainer alive, not even in the traceback of a failed assertion."""
    with first_of(ranks) as world:
        trainer = trainer_for(run, dataset, world)
        counts, peak_gb = steady_step(trainer)
    summary = trainer.compilation.summary() or {}
    troubles = sum(summary.get(key, 0) for key in ("recompiles", "graph_breaks", "fallbacks"))
    return counts | {"gb": peak_gb, "sharded": trainer.sharded, "troubles": troubles}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("case", "train", "ranks", "sharded", "launches_a_pass", "syncs", "gb"),
    [
        # The check of a step graph holds a copy of the weights and the optimizer for a moment.
        # Frames this large are augmented before the graph.
        ("hpt", EAGER, 1, False, 60, 0, 22),
        # torch's synchronized batch norm waits three times in each of ResNet-18's 20 layers.
        ("hpt", EAGER, 2, False, 3500, 60, 20),
        ("hpt", EAGER | {"strategy": "fsdp"}, 2, True, 3500, 60, 20),
        ("pi05-one-camera", EAGER, 1, False, 100, 0, 67),
        ("pi05-one-camera", EAGER | {"strategy": "ddp"}, 2, False, 7500, 0, 74),
        ("full.yaml", {}, 1, False, 160, 0, 76),
        ("full.yaml", {}, 2, True, 4400, 0, 57),
        ("full.yaml", {}, 8, True, 4400, 0, 31),
        long("hpt", {}, 1, False, 25, 0, 22),
        long("pi05-one-camera", {}, 1, False, 100, 0, 63),
        long("pi05-three-cameras", {}, 1, False, 160, 0, 76),
    ],
)
@pytest.mark.filterwarnings("error:.*view")
def test_a_step_keeps_its_budgets(dataset_of, case, train, ranks, sharded, launches_a_pass, syncs, gb):
    run = CASES[case].run(**train)
    found = measured(dataset_of(case), run, ranks)
    assert (found["sharded"], found["syncs"], found["troubles"]) == (sharded, syncs, 0)
    assert 0 < found["launches"] <= launches_a_pass * min(run.train.passes(ranks), MOST_PASSES)
    assert found["gb"] <= min(gb, null_gpu.variable("bytes").value / 1e9 - SPARE_GB)


@pytest.mark.parametrize(("name", "most_gb"), [("pi05", 8), ("hpt", 1)])
def test_a_request_is_one_graph(tmp_path, name, most_gb):
    policy = policy_for(REQUESTS[name], tmp_path, fast_paths=True)
    release_device()
    observation = observation_for(policy)
    policy.infer(observation)
    for state in -1e3, 0, 1e3:  # whose numbers take more or fewer tokens
        counts = null_gpu.counted(
            partial(policy.infer, observation | {"state": 0 * observation["state"] + state})
        )
        assert (counts["graphs"], counts["syncs"], counts["recorded"]) == (1, 1, 0)
        assert counts["launches"] + counts["copies"] <= 20
    assert torch.cuda.max_memory_allocated() / 1e9 <= most_gb


def test_the_roofline_counts_the_products_of_the_published_architecture(dataset_of):
    case = "pi05-one-camera"
    with first_of(1) as world:
        trainer = trainer_for(CASES[case].run(batch_size=8, **EAGER), dataset_of(case), world)
    (batch,) = trainer.inputs(0, 1)
    found = estimate_ms(trainer, 0, batch, H100)
    # Six FLOP for each weight and token: SigLIP, 17 whole layers of Gemma 2B, and the expert.
    prefix_tokens = batch[0][0].observation.context["ids"].shape[1]
    flops = 8 * 6 * (412e6 * 256 + 17 * 110.1e6 * prefix_tokens + 311e6 * 100)
    assert found["matrix products"] == pytest.approx(1000 * flops / H100.half_flops, rel=0.1)
    # 2.7 billion weights, each with 12 bytes of state read and written, a gradient read twice, and a copy.
    assert found["optimizer"] == pytest.approx(1000 * 2.717e9 * 30 / H100.bytes, rel=0.05)
