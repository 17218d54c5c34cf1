"""How long a large dataset's page takes to write, to open and to sort: python -m benchmarks.page

The images are noise, which makes the largest thumbnails.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

from benchmarks.browser import start_chromium
from benchmarks.timing import hardware, print_table, seconds
from egopipe.config.loading import load_config
from egopipe.data.checks.examine import examine_store
from egopipe.stages.convert.report import write_dataset_report
from egopipe.stages.convert.step import ensure_store
from egopipe.stages.table import open_dag

FRAMES, JOINTS, IMAGE_SHAPE = 20, 14, (48, 64, 3)
# The second animation frame begins once the first has been painted.
PAINTED = "const done = arguments[0]; requestAnimationFrame(() => requestAnimationFrame(done))"
SORT = "document.querySelector('#episodes th:last-child').click();"


def write_recordings(folder: Path, episodes: int) -> None:
    random = np.random.default_rng(0)
    folder.mkdir(parents=True)
    for number in range(episodes):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            for name in ("observations/qpos", "action"):
                file[name] = random.standard_normal((FRAMES, JOINTS), np.float32)
            file["observations/images/top"] = random.integers(0, 256, (FRAMES, *IMAGE_SHAPE), np.uint8)


def measure(root: Path, episodes: int, repeats: int) -> dict[str, float]:
    if not (root / "recordings").exists():
        write_recordings(root / "recordings", episodes)
    loaded = load_config([], [f"results={root / 'results'}", f"datasets.many.source={root / 'recordings'}"])
    with open_dag(loaded) as dag:
        store, settings, page = ensure_store(dag, "many"), dag.config.dataset("many"), root / "page.html"
    metrics = {
        "Checking the meaning, s": seconds(lambda: examine_store(store, settings)),
        "Writing the page, s": seconds(lambda: write_dataset_report(page, "many", store, settings, [], 2)),
        "Its size, MB": page.stat().st_size / 1e6,
    }
    with start_chromium() or sys.exit("Install chromium and chromedriver.") as browser:
        opening, sorting = [], []
        for _ in range(repeats):
            browser.get("about:blank")
            opening.append(
                seconds(lambda: (browser.get(page.as_uri()), browser.execute_async_script(PAINTED)))
            )
            sorting.append(seconds(lambda: browser.execute_async_script(SORT + PAINTED)))
    return metrics | {
        "Opening it, s": statistics.median(opening),
        "Sorting it, s": statistics.median(sorting),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=5_000)
    parser.add_argument("--folder", type=Path, help="Keep the project here, and use it again.")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = (options.folder or Path(scratch)).absolute() / str(options.episodes)
        metrics = measure(root, options.episodes, options.repeats)
    print(f"On {hardware()}. The browser's times are medians of {options.repeats}.")
    print_table(
        ["", f"{options.episodes:,} episodes"], ([name, f"{each:.3g}"] for name, each in metrics.items())
    )


if __name__ == "__main__":
    main()
