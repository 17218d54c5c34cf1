"""Compare `normstats` with LeRobot and NumPy, and measure its growth.

LeRobot needs the peers' environment.

`command` times whole jobs, which do different work: LeRobot's loader also decodes video. `computation`
compares the warm computations alone. egopipe's time there includes building the action chunks, and that of
LeRobot's accumulator does not. `numpy` builds all chunks in memory, from tables that were already read.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.normstats_data import generate
from benchmarks.timing import alternating_medians, hardware, print_table, seconds
from egopipe.actions import ActionSpace
from egopipe.base.machine import usable_cores
from egopipe.config.actions import ActionSettings, StatsSettings
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.opening import checked_table, open_source
from egopipe.data.stats.samples import Samples
from egopipe.layout import Layout

BATCH = 64
_BATCHES_WITH_REBINNING = 64
Batch = tuple[np.ndarray, np.ndarray]  # states and action chunks

# The kernel's peak memory for this process alone: `ru_maxrss` would inherit the parent's.
_COMMAND = """
import atexit, egopipe.cli
atexit.register(lambda: print(*[line for line in open("/proc/self/status") if "VmHWM" in line]))
egopipe.cli.main()
"""


def run_command(source: Path, settings: ActionSettings, scratch: Path) -> tuple[float, float]:
    """Return the seconds and peak gigabytes of the whole command, in a new process that has to compile."""
    options = {"source": source, "out": scratch / "norm_stats.json", "results": scratch}
    options |= {"horizon": settings.horizon, "delta": settings.delta}
    command = [sys.executable, "-c", _COMMAND, "normstats", *(f"--{k}={v}" for k, v in options.items())]
    started = time.perf_counter()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return time.perf_counter() - started, int(output.split()[-2]) * 1024 / 1e9


def in_memory(samples: Samples) -> dict[str, np.ndarray]:
    """Build all chunks, and give them to NumPy. The tables have been read, and nothing is checked."""
    space, filled = samples.space, 0
    rows = np.empty((len(samples), samples.width), np.float32)
    for block in samples.blocks(4096):
        count = sum(len(piece.frames) for piece in block)
        samples.encode(block, out=rows[filled : filled + count])
        filled += count
    states, chunks = np.split(rows, [space.model_state_dim], axis=1)
    for values in states[:, None], chunks.reshape(len(rows), space.horizon, -1):
        by_dimension = []
        for dimension in range(values.shape[2]):  # one at a time, or the copies would take 20 GB
            column = values[:, :, dimension].flatten()
            moments = column.mean(dtype=np.float64), column.std(dtype=np.float64), column.min(), column.max()
            by_dimension.append([*moments, *np.quantile(column, [0.01, 0.99], overwrite_input=True)])
    return dict(zip(("mean", "std", "min", "max", "q01", "q99"), np.array(by_dimension).T, strict=True))


def compare_with_numpy(source: Path, settings: ActionSettings, scratch: Path) -> None:
    taken, peak = run_command(source, settings, scratch)
    found = json.loads((scratch / "norm_stats.json").read_text())["norm_stats"]["actions"]
    samples, _ = load_samples(source, settings, scratch)
    with samples:
        started = time.perf_counter()
        expected = in_memory(samples)
        plain = time.perf_counter() - started
    for name, reference in expected.items():
        np.testing.assert_allclose(found[name], reference, rtol=1e-6, atol=1e-9)
    print_table(
        [f"{len(samples):,} frames", "Seconds", "Peak memory, GB", "egopipe is faster by"],
        [
            ["`egopipe normstats --source`, the whole command", f"{taken:.1f}", f"{peak:.2f}", ""],
            ["NumPy, with all chunks in memory", f"{plain:.1f}", "", f"{plain / taken:.1f}x"],
        ],
    )


def load_samples(source: Path, settings: ActionSettings, scratch: Path) -> tuple[Samples, float]:
    episodes = open_source(str(source), ReadSettings(), Layout(scratch), tables_only=True).episodes
    tables = [checked_table(episode) for episode in episodes]
    samples = Samples(ActionSpace(settings, tables[0].state.shape[1], tables[0].action.shape[1]))
    for episode, table in zip(episodes, tables, strict=True):
        samples.add(episode.id, table.state, table.action)
    return samples, tables[0].fps


def in_batches(samples: Samples) -> list[Batch]:
    space = samples.space
    blocks = (
        np.split(samples.encode(block), [space.model_state_dim], axis=1) for block in samples.blocks(BATCH)
    )
    return [(state.copy(), chunks.reshape(-1, space.model_action_dim).copy()) for state, chunks in blocks]


def extremes_of(batches: list[Batch]) -> Batch:
    """Return a first batch that spares LeRobot's accumulator all re-binning, which is most of its cost."""
    states, chunks = (np.concatenate(part) for part in zip(*batches, strict=True))
    return np.stack([states.min(0), states.max(0)]), np.stack([chunks.min(0), chunks.max(0)])


def accumulate(batches: Iterable[Batch], first: Batch | None = None) -> dict[str, np.ndarray]:
    from lerobot.datasets.compute_stats import RunningQuantileStats

    states, actions = RunningQuantileStats([0.01, 0.99]), RunningQuantileStats([0.01, 0.99])
    for source in [first] if first else [], batches:
        for state, chunks in source:
            states.update(state)
            actions.update(chunks)
    states.get_statistics()
    return actions.get_statistics()


def lerobot_batches(source: Path, space: ActionSpace, fps: float) -> Iterator[Batch]:
    """Yield LeRobot's batches in the dataset's order, as openpi's script does, and as uint8 for speed."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from torch.utils.data import DataLoader

    chunk = {"action": [offset / fps for offset in space.offsets]}
    dataset = LeRobotDataset("local/set", source, delta_timestamps=chunk, return_uint8=True)
    for batch in DataLoader(dataset, BATCH, num_workers=usable_cores()):
        state = batch["observation.state"].numpy()
        yield state, space.encode_actions(state, batch["action"].numpy())


def compare_command(
    source: Path, samples: Samples, fps: float, scratch: Path, arguments: argparse.Namespace
) -> None:
    extremes = extremes_of(in_batches(samples))

    def usual_way() -> float:
        batches = lerobot_batches(source, samples.space, fps)
        list(islice(batches, usable_cores()))  # starting up is not counted
        taken = seconds(lambda: accumulate(islice(batches, arguments.batches), extremes))
        return taken * len(samples) / (arguments.batches * BATCH)

    contenders = {"usual": usual_way, "ours": lambda: run_command(source, samples.space.settings, scratch)[0]}
    taken = alternating_medians(contenders, arguments.repeats)
    peer = f"LeRobot's loader feeding its accumulator (scaled from {arguments.batches * BATCH:,} frames)"
    print_table(
        ["Whole job", "Seconds", "egopipe is faster by"],
        [
            ["`egopipe normstats --source`, with imports and compilation", f"{taken['ours']:.2f}", ""],
            [peer, f"{taken['usual']:.0f}", f"{taken['usual'] / taken['ours']:.0f}x"],
        ],
    )


def compare_computation(samples: Samples, repeats: int) -> None:
    from egopipe.data.stats.summarize import choose_devices, summarize

    batches, devices = in_batches(samples), choose_devices(len(samples) * samples.width)
    extremes = extremes_of(batches)
    contenders = {
        "egopipe": lambda: summarize(samples, StatsSettings(), devices).actions.statistics,
        "egopipe `--fast`": lambda: summarize(samples, StatsSettings(fast=True), devices).actions.statistics,
        "`RunningQuantileStats`, told the range beforehand": lambda: accumulate(batches, extremes),
    }
    values = np.concatenate([chunks for _, chunks in batches], dtype=np.float64)
    truth = np.quantile(values, [0.01, 0.99], axis=0)
    found = {name: work() for name, work in contenders.items()}  # which also warms them up
    errors = {name: f"{np.abs([each['q01'], each['q99']] - truth).max():.2g}" for name, each in found.items()}

    # Re-binning grows rarer as it goes, so this part is not scaled up. It is a floor under the whole.
    part = batches[:_BATCHES_WITH_REBINNING]
    frames = sum(len(state) for state, _ in part)
    contenders[f"`RunningQuantileStats` as it is, on the first {frames:,} frames only"] = lambda: accumulate(
        part
    )
    taken = alternating_medians({name: partial(seconds, work) for name, work in contenders.items()}, repeats)
    print_table(
        ["Warm computation", "Seconds", "Times egopipe's", "Largest error of q01 and q99"],
        [
            [name, f"{t:.2f}", f"{t / taken['egopipe']:.1f}x", errors.get(name, "")]
            for name, t in taken.items()
        ],
    )


def show_growth(sizes: list[int], settings: ActionSettings, scratch: Path) -> None:
    rows = []
    for frames in sizes:
        source = generate(scratch / f"tables-{frames}", frames, with_video=False)
        taken, peak = run_command(source, settings, scratch)
        rows.append([f"{frames:,}", f"{taken:.1f}", f"{taken / frames * 1e6:.1f}", f"{peak:.2f}"])
    print_table(["Frames", "Seconds", "Seconds per million frames", "Peak memory, GB"], rows)


def main() -> None:
    parts = ["command", "computation", "numpy", "growth"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", type=Path, help="a LeRobot v3.0 dataset; default: generated")
    parser.add_argument("--delta", default="0-5,7-12")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--batches", type=int, default=16, help="how many of LeRobot's loader to time")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sizes", nargs="+", type=int, default=[1_000_000, 5_000_000])
    arguments = parser.parse_args()
    settings = ActionSettings(delta=arguments.delta)
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        source = arguments.source or generate(
            scratch / "set", 50_000, with_video="command" in arguments.parts
        )
        samples, fps = load_samples(source, settings, scratch)
        print(f"{len(samples):,} frames, {samples.space.action_dim} dimensions, on {hardware()}")
        with samples:
            if "command" in arguments.parts:  # before JAX starts its threads, since the loader forks
                compare_command(source, samples, fps, scratch, arguments)
            if "computation" in arguments.parts:
                compare_computation(samples, arguments.repeats)
        if "numpy" in arguments.parts:
            large = arguments.source or generate(scratch / "large", 2_000_000, with_video=False)
            compare_with_numpy(large, settings, scratch)
        if "growth" in arguments.parts:
            show_growth(arguments.sizes, settings, scratch)


if __name__ == "__main__":
    main()
