"""How long the site of many runs takes to renew: python -m benchmarks.site

One small run is trained and evaluated, and the others are copies of it.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import yaml

from benchmarks.timing import hardware, print_table, seconds
from egopipe.config.loading import load_config
from egopipe.plan.steps import ensure
from egopipe.report.site.renewal import renew
from egopipe.stages.table import open_dag

CONFIG = Path("config.yaml")
RUN = {
    "datasets": "sample",
    "model": {"name": "compact", "image_size": 16, "channels": 4, "keypoints": 2, "width": 32, "depth": 1},
    "train": {"steps": 4, "batch_size": 4, "warmup_steps": 1, "eval_samples": 4},
    "evaluate": {"samples": 8},
}


def write_config(runs: int, steps: int) -> None:
    run = RUN | {"train": RUN["train"] | {"steps": steps}}
    entries = {f"run{number}": run for number in range(runs)}
    CONFIG.write_text(
        yaml.safe_dump({"datasets": {"sample": {"source": "sample:aloha_pen"}}, "runs": entries})
    )


def build(runs: int) -> None:
    write_config(1, 4)
    with open_dag(load_config([CONFIG])) as dag:
        ensure(dag.step("evaluate", "run0"))
    for number in range(1, runs):
        if not (copy := Path(f"results/run{number}")).exists():
            shutil.copytree("results/run0", copy)


def measure(repeats: int) -> list[str]:
    """Return the median seconds of a renewal, by the clock and on the CPU."""
    loaded, clock, cpu = load_config([CONFIG]), [], []
    for _ in range(repeats):
        Path("results/index.html").unlink(missing_ok=True)
        started = time.process_time()
        clock.append(seconds(lambda: renew(open_dag(loaded))))
        cpu.append(time.process_time() - started)
    return [f"{statistics.median(each):.2f}" for each in (clock, cpu)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="Keep the project here, and use it again.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chdir(arguments.folder or scratch):
        build(arguments.runs)
        rows = []
        for state, steps in (("current", 4), ("stale", 5)):
            write_config(arguments.runs, steps)
            rows.append([f"{arguments.runs} runs, all {state}", *measure(arguments.repeats)])
    print(hardware())
    print_table(["Site", "Seconds", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
