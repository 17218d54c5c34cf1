"""Time one call of `Policy.infer` with a full-size model on a GPU, with and without a CUDA graph."""

import argparse
import json
import statistics
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.profiler import profile, record_function

from benchmarks.full_size import CASES, Case, assets_for, release_device
from benchmarks.timing import alternating_medians, hardware, print_table, seconds
from egopipe.policy.inference import Policy
from egopipe.stages.profile.trace import Trace, account
from egopipe.training.initial_model import random_model
from egopipe.training.world import choose_device

REQUESTS = {"pi05": replace(CASES["pi05-three-cameras"], horizon=50), "hpt": CASES["hpt"]}


def policy_for(case: Case, scratch: Path, fast_paths: bool) -> Policy:
    run, dataset, device = case.run(), case.dataset(scratch), choose_device("cuda")
    model = random_model(run, [dataset.robot], assets_for(run, dataset), device).eval()
    return Policy(model, dataset.robot, device, bfloat16=True, seed=0, fast_paths=fast_paths)


def observation_for(policy: Policy) -> dict[str, Any]:
    generator, robot = np.random.default_rng(0), policy.robot
    images = {name: generator.integers(0, 256, (*size, 3), np.uint8) for name, size in robot.cameras.items()}
    return {"state": generator.normal(size=robot.state_dim), "images": images}


def measure(case: Case, scratch: Path, options: argparse.Namespace) -> list[str]:
    captured = policy_for(case, scratch / "captured", fast_paths=True)
    release_device()
    observation = observation_for(captured)
    warmup_s = seconds(partial(captured.infer, observation))
    peak = torch.cuda.max_memory_allocated()
    policies = {"captured": captured, "plain": policy_for(case, scratch / "plain", fast_paths=False)}

    def median_ms(policy: Policy) -> float:
        return 1000 * statistics.median(seconds(partial(policy.infer, observation)) for _ in range(5))

    times = alternating_medians({name: partial(median_ms, each) for name, each in policies.items()}, 3)
    counts = {}
    for name, policy in policies.items():
        with profile() as profiler, record_function("forward"):
            policy.infer(observation)
        profiler.export_chrome_trace(str(scratch / "trace.json"))
        counts[name] = account(Trace(json.loads((scratch / "trace.json").read_text(), strict=False)), 1, True)
    if options.kernels:
        top = counts["captured"]["top_kernels"] or ()
        print_table(
            ["Kernel", "Calls", "ms"], [[each["name"][:100], *list(each.values())[1:]] for each in top]
        )
    launches = [each["kernel_launches_per_step"] for each in counts.values()]
    return [
        *(f"{each:.1f}" for each in times.values()),
        *("-" if each is None else f"{each:,.0f}" for each in launches),
        f"{peak / 1e9:.1f}",
        f"{warmup_s:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=REQUESTS, help="default: all")
    parser.add_argument("--kernels", action="store_true", help="also list the slowest kernels")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the full-size models need a GPU")
    rows = []
    for name in options.case or REQUESTS:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append([name, *measure(REQUESTS[name], Path(scratch), options)])
        release_device()
    print(f"\n{torch.cuda.get_device_name()}, {hardware()}, torch {torch.__version__}")
    print_table(
        ["Model", "ms", "Plain, ms", "Launches", "Plain launches", "Peak GB", "First request, s"], rows
    )


if __name__ == "__main__":
    main()
