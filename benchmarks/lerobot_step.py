"""Time whole training steps of ACT and Diffusion Policy, in `egopipe train` and in `lerobot-train`.

Both train the same network on frames of the same size. LeRobot gets the fastest of its loader's settings.
"""

import csv
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.feeding import argument_parser, converted
from benchmarks.loaders import lerobot_source
from benchmarks.timing import alternating_medians, hardware, print_table
from egopipe.base.machine import usable_cores

BATCH = 8  # the default of both
SMALL_SIDE = 64


@dataclass(frozen=True)
class Case:
    policy: str
    settings: Mapping[str, Any]
    side: int | None  # the frames' longest; None keeps their size
    warm_up: int
    steps: int


SMALL_ACT = {
    "dim_model": 64,
    "dim_feedforward": 256,
    "n_heads": 4,
    "n_encoder_layers": 2,
    "n_vae_encoder_layers": 2,
}
CASES = {
    "small ACT": Case("act", SMALL_ACT | {"chunk_size": 32, "n_action_steps": 32}, SMALL_SIDE, 20, 40),
    "small Diffusion Policy": Case(
        "diffusion", {"down_dims": [32, 64, 128], "horizon": 16, "n_action_steps": 8}, SMALL_SIDE, 20, 40
    ),
    "ACT": Case("act", {"chunk_size": 100}, None, 1, 2),
    "Diffusion Policy": Case("diffusion", {"horizon": 64}, None, 1, 2),
}


@dataclass(frozen=True)
class Loading:
    backend: str
    workers: int
    threads: int

    def __str__(self) -> str:
        return f"{self.backend}, {self.workers} workers, {self.threads} threads"


def run(command: Sequence[str], threads: int) -> str:
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True, env=environment)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return done.stdout + done.stderr


def lerobot_seconds(case: Case, source: Path, size: tuple[int, int], loading: Loading) -> float:
    options = {f"policy.{key}": value for key, value in case.settings.items()} | {
        "policy.type": case.policy,
        "policy.push_to_hub": False,
        "policy.pretrained_backbone_weights": None,
        "dataset.repo_id": "local/source",
        "dataset.root": str(source),
        "dataset.video_backend": loading.backend,
        "num_workers": loading.workers,
        "dataloader_multiprocessing_context": "fork",  # which only starts sooner
        "batch_size": BATCH,
        "steps": case.warm_up + case.steps,
        "log_freq": 1,
        "save_checkpoint": False,
    }
    if case.side:  # in the workers, and on uint8, where it is cheapest
        options["dataset.image_transforms.enable"] = True
        options["dataset.image_transforms.tfs"] = {"scale": {"type": "Resize", "kwargs": {"size": size}}}
    if case.side and case.policy == "diffusion":  # which builds its encoder for that size
        options["policy.resize_shape"] = size
    with tempfile.TemporaryDirectory() as scratch:
        flags = [
            f"--{key}={each if isinstance(each, str) else json.dumps(each)}" for key, each in options.items()
        ]
        log = run(["lerobot.scripts.lerobot_train", *flags, f"--output_dir={scratch}/out"], loading.threads)
    return statistics.fmean(logged_steps(log)[case.warm_up :])


def logged_steps(log: str) -> list[float]:
    """Return the seconds of each step that `lerobot-train` logged, loading included."""
    return [float(seconds) for seconds in re.findall(r"step_s:([0-9.]+)", log)]


def egopipe_seconds(case: Case, source: Path, results: Path) -> float:
    settings = {**case.settings, "pretrained_backbone_weights": None}
    train = {"steps": case.warm_up + case.steps, "batch_size": BATCH, "eval_samples": 1, "extendable": False}
    name = dataset_name(case)
    config = {
        "results": str(results),
        "datasets": {name: {"source": str(source), "images": {"size": case.side}}},
        "runs": {
            "timed": {
                "datasets": name,
                "model": {"name": "lerobot", "policy": case.policy, "settings": settings},
                "train": train | {"eval_every": train["steps"]},
            }
        },
    }
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "config.yaml")).write_text(json.dumps(config))
        run(["egopipe", "train", "--run=timed", f"--config={file}", "--force"], usable_cores())
    with (results / "timed/metrics.csv").open() as table:
        steps = [float(row["step_s"]) for row in csv.DictReader(table) if row["step_s"]]
    return statistics.fmean(steps[case.warm_up :])


def dataset_name(case: Case) -> str:
    return f"side_{case.side}" if case.side else "native"


def fastest_loading(case: Case, source: Path, size: tuple[int, int]) -> Loading:
    cores = usable_cores()
    if not case.side:  # the network needs all cores, and loading is a hundredth of the step
        return Loading("torchcodec", cores, cores)
    counts = [(0, cores), *product(sorted({cores // 2 or 1, cores, 4}), sorted({cores // 2 or 1, cores}))]
    loadings = [*(Loading("torchcodec", *each) for each in counts), Loading("pyav", cores, cores)]
    tried = {each: lerobot_seconds(case, source, size, each) for each in loadings}
    print("; ".join(f"{1000 * seconds:,.0f} ms with {each}" for each, seconds in tried.items()))
    return min(tried, key=tried.__getitem__)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("source", type=Path, nargs="?", help="a LeRobot v3.0 dataset; generated if absent")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    results = arguments.results.resolve()
    source, rows = lerobot_source(arguments.source, results).resolve(), []
    for name in arguments.cases:
        case = CASES[name]
        store = converted(source, results, dataset_name(case), f"size={json.dumps(case.side)}")
        size = next(iter(store.frame_sizes().values()))
        best = fastest_loading(case, source, size)
        contenders = {
            "LeRobot": partial(lerobot_seconds, case, source, size, best),
            "egopipe": partial(egopipe_seconds, case, source, results),
        }
        theirs, ours = alternating_medians(contenders, arguments.repeats).values()
        times = (f"{1000 * seconds:,.0f}" for seconds in (theirs, ours))
        rows.append([name, f"{size[0]}x{size[1]}", *times, f"{theirs / ours:.2f}x", best])
        print(f"{name}: {theirs / ours:.2f}x", flush=True)
    print(hardware())
    print_table(["Policy", "Frames", "`lerobot-train`, ms", "egopipe, ms", "Speed", "LeRobot's best"], rows)


if __name__ == "__main__":
    main()
