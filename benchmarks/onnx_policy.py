"""Compare a model's ONNX export, run by the client, with `Policy.infer`, on one core.

Each starts in a new process, which reports the time until its first actions, its peak memory, and the median
time of a request with its checks and warnings. Times are CPU times, which a busy machine disturbs least.
With --episodes, both also play Push-T, on the same seeds and with the same noise.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

_EXECUTE, _FIRST_SEED = 8, 100_000  # as in config/pusht.yaml


def load(path: Path) -> Any:
    """Load an export's folder with the client, or a model file with egopipe."""
    if path.is_dir():
        from egopipe_client.local import LocalPolicy

        return LocalPolicy(path)
    from egopipe import load_policy

    return load_policy(path, device="cpu")


def measure(path: Path, description: dict[str, Any], requests: int) -> dict[str, float]:
    """Measure this process, which must be new."""
    policy, random = load(path), np.random.default_rng(0)

    def milliseconds() -> float:
        sizes, width = description["cameras"], description["state_dim"]
        observation = {
            "state": np.mean(description["state_range"] or np.ones((width, 2)), axis=1),
            "images": {name: random.integers(0, 256, (*size, 3), np.uint8) for name, size in sizes.items()},
            "prompt": (description["tasks"] or [""])[0],
        }
        past = [observation] * (len(description["history"]) - 1)
        started = time.process_time()
        policy.infer(observation | {"past": past})
        return 1000 * (time.process_time() - started)

    milliseconds()
    ready, request = time.process_time(), statistics.median(milliseconds() for _ in range(requests))
    # Not `ru_maxrss`, which starts from the parent's.
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return {"ready": ready, "memory": int(peak) * 1024 / 1e6, "request": request}


def succeeds(policy: Any, description: dict[str, Any], seed: int) -> bool:
    """Play one episode of Push-T."""
    from egopipe.sim.pusht import PushT
    from egopipe.sim.suite import Setup

    env, noise, (camera,) = PushT(Setup("pusht")), np.random.default_rng(seed), description["cameras"]
    env.reset(seed)
    while True:
        observation = {"state": env.read("agent_pos"), "images": {camera: env.read("pixels")}}
        reply = policy.infer(observation, noise.standard_normal(description["noise_shape"], np.float32))
        for action in reply["actions"][:_EXECUTE]:
            if (step := env.step(action)).success or step.is_last:
                return bool(step.success)


def compare(checkpoint: Path, folder: Path, options: argparse.Namespace) -> None:
    from benchmarks.timing import hardware, print_table

    description = json.loads((folder / "policy.json").read_text())
    contenders, rows = {"`infer`": checkpoint, "ONNX": folder}, []
    for name, path in contenders.items():
        own = ["--measure", path, "--export", folder, f"--requests={options.requests}"]
        found = json.loads(subprocess.check_output([sys.executable, "-m", "benchmarks.onnx_policy", *own]))
        rows.append(
            [name, f"{found['ready']:.2f} s", f"{found['memory']:.0f} MB", f"{found['request']:.2f} ms"]
        )
    print(hardware())
    print_table(["Policy", "Ready", "Memory", "Request"], rows)
    if options.episodes:
        seeds = range(_FIRST_SEED, _FIRST_SEED + options.episodes)
        plain, exported = (
            np.array([succeeds(policy, description, seed) for seed in seeds])
            for policy in map(load, contenders.values())
        )
        print(
            f"Of {len(seeds)} episodes, `infer` succeeds in {plain.sum()} and ONNX in {exported.sum()}. "
            f"The outcome differs in {(plain != exported).sum()}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, default="results/pusht/model.ckpt")
    parser.add_argument("--export", type=Path, help="Its export, or where to keep one.")
    parser.add_argument("--requests", type=int, default=300)
    parser.add_argument("--episodes", type=int, default=0, help="For a model of Push-T without a history.")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    os.environ["OMP_NUM_THREADS"] = "1"
    if options.measure:
        description = json.loads((options.export / "policy.json").read_text())
        print(json.dumps(measure(options.measure, description, options.requests)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        if not (folder := options.export or Path(scratch, "export")).exists():
            command = ["export", "--checkpoint", options.checkpoint, "--format=onnx", "--out", folder]
            subprocess.run([sys.executable, "-m", "egopipe", *command], check=True)
        compare(options.checkpoint, folder, options)


if __name__ == "__main__":
    main()
