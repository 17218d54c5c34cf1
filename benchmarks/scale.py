"""How the fixed costs grow with the number of episodes: python -m benchmarks.scale

Each size is a real project, with a source of one file for each episode, converted and trained for one step.
The images are tiny, so what is measured is the cost of an episode and not of its pixels.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from benchmarks.timing import hardware, print_table, seconds
from egopipe import WindowLoader, open_store
from egopipe.commands.init import init_project

FRAMES, CAMERAS, JOINTS, SIDE = 20, ("top", "left_wrist", "right_wrist"), 14, 16
STORE, MODEL = "results/data/many", "results/pi05/model.ckpt"
CONFIG = {
    "datasets": {"many": {"source": "recordings", "actions": {"horizon": 10}}},
    "runs": {
        "pi05": {
            "datasets": {"many": 1.0},
            "model": {"name": "pi05", "size": "tiny"},
            "train": {"steps": 1, "batch_size": 4, "eval_samples": 4},
        }
    },
}


def build_project(root: Path, episodes: int) -> None:
    """Create, convert and train a project, reusing whatever an earlier call left in `root`."""
    if not (root / "Snakefile").exists():
        (root / "recordings").mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng(0)
        for number in range(episodes):
            write_episode(root / f"recordings/episode_{number}.hdf5", random)
        (root / "config").mkdir(exist_ok=True)
        (root / "config/config.yaml").write_text(json.dumps(CONFIG))
        init_project(root, None)
    snakemake(root)


def write_episode(path: Path, random: np.random.Generator) -> None:
    with h5py.File(path, "w") as file:
        for name in ("observations/qpos", "action"):
            file[name] = random.standard_normal((FRAMES, JOINTS), np.float32)
        for camera in CAMERAS:
            file[f"observations/images/{camera}"] = random.integers(0, 256, (FRAMES, SIDE, SIDE, 3), np.uint8)


def snakemake(root: Path, *arguments: str, expect: str = "") -> float:
    """Run Snakemake in `root`, and return its peak memory in MB."""
    command = [sys.executable, "-m", "snakemake", "--cores=all", MODEL, *arguments]
    process = subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status or expect not in output:
        sys.exit(output)
    return usage.ru_maxrss / 1024


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def first_batch(folder: Path) -> dict[str, float]:
    memory, started = resident_mb(), time.perf_counter()
    store = open_store(folder)
    opened = time.perf_counter()
    batches = iter(WindowLoader(store, batch_size=32, offsets={"action": range(10)}, seed=0, threads=2))
    next(batches)
    return {
        "Opening the store, s": opened - started,
        "From there to the first batch, s": time.perf_counter() - opened,
        "Memory that store and loader add, MB": resident_mb() - memory,
    }


def in_a_new_process(measure: Callable[[], dict[str, float]]) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure).result()


def measure(root: Path) -> dict[str, float]:
    metrics = in_a_new_process(partial(first_batch, root / STORE))
    all_stages = partial(snakemake, root, "--dry-run", "--forceall", expect="rule convert:")
    metrics["Building the DAG of all stages, s"] = seconds(all_stages)
    started = time.perf_counter()
    memory = snakemake(root, expect="Nothing to be done")
    metrics["A Snakemake call with nothing to do, s"] = time.perf_counter() - started
    metrics["Peak memory of that call, MB"] = memory
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, nargs=2, default=[1_000, 10_000])
    parser.add_argument("--folder", type=Path, help="Keep the projects here, and use them again.")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        roots = [(options.folder or Path(scratch)) / str(episodes) for episodes in options.episodes]
        for root, episodes in zip(roots, options.episodes, strict=True):
            build_project(root, episodes)
        rounds = [[measure(root) for root in roots] for _ in range(options.repeats)]

    rows = []
    for name in rounds[0][0]:
        few, many = (statistics.median(each[size][name] for each in rounds) for size in range(2))
        rows.append([name, f"{few:.3g}", f"{many:.3g}", f"{many / few:.1f}x"])
    print(f"Medians of {options.repeats}, on {hardware()}.")
    print_table(["", *(f"{episodes:,} episodes" for episodes in options.episodes), "Growth"], rows)


if __name__ == "__main__":
    main()
