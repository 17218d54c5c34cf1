"""The whole training step of the full-size models on a GPU, with random weights and no download.

Each case is timed twice, in turns: on a batch that stays on the device, as the published figures were, and
fed by the real loader from a JPEG store. Unlike those figures, both include augmentation and clipping.
"""

import argparse
import gc
import statistics
import tempfile
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import alternating_medians, hardware, print_table
from egopipe import open_store
from egopipe.config.runs import RunConfig
from egopipe.data.store import Store
from egopipe.models.hpt.prompts import pack_prompts
from egopipe.stages.profile.measuring import Stepper
from egopipe.stages.profile.trace import account
from egopipe.training.trainer import Trainer
from egopipe.training.world import World, choose_device
from tests.support.standalone import set_of
from tests.support.stores import random_episodes, write_store

CAMERAS = ("cam_high", "cam_left_wrist", "cam_right_wrist")
HORIZON = 100
QWEN_TOKENS_AND_WIDTH = (20, 1024)


@dataclass(frozen=True)
class Case:
    model: dict[str, object]
    batch_size: int
    cameras: int
    frame_shape: tuple[int, int]
    width: int  # of state and action. With bytes for tokens, 14 dimensions make a prompt of about 90.
    accumulate: int = 1


PI05 = {"name": "pi05", "size": "base", "weights": "random"}
CASES = {
    "hpt": Case({"name": "hpt", "size": "300m", "pretrained": False}, 64, 1, (360, 640), 20),
    "pi05-one-camera": Case(PI05, 16, 1, (168, 224), 14),
    "pi05-three-cameras": Case(PI05, 16, 3, (168, 224), 14, accumulate=4),  # one pass outgrows 80 GB
}


def generated_store(case: Case, folder: Path) -> Store:
    """Blocks of colour with a little noise, which take about as long to decode as a camera's frames."""
    height, width = case.frame_shape
    episodes = random_episodes([120] * 3, CAMERAS[: case.cameras], case.width, (height // 8, width // 8))
    grain = np.random.default_rng(0).integers(0, 8, (height, width, 3), np.uint8)
    for episode in episodes:
        episode.tasks = ("uncap the pen",)
        for camera, frames in episode.images.items():
            episode.images[camera] = frames.repeat(8, axis=1).repeat(8, axis=2) // 2 + grain
    return write_store(folder, episodes, "jpeg")


def trainer_for(case: Case, store: Store, scratch: Path, options: argparse.Namespace) -> Trainer:
    train = {
        "batch_size": case.batch_size,
        "accumulate": case.accumulate,
        "ema": None,
        "compile": {"enabled": not options.eager},
    }
    model = case.model | ({"size": "tiny"} if options.tiny else {})
    run = RunConfig.model_validate({"datasets": "robot", "model": model, "train": train})
    dataset = set_of(store, scratch, HORIZON)
    # Training reads the frozen text encoder's states from a cache, so random ones cost the same.
    prompts = {task: torch.randn(QWEN_TOKENS_AND_WIDTH) for task in dataset.robot.tasks}
    assets = pack_prompts(prompts) if getattr(run.model, "text_encoder", None) else {}
    return Trainer(run, [dataset], World(choose_device("auto")), assets=assets)


def measure_case(case: Case, scratch: Path, options: argparse.Namespace) -> list[str]:
    store = open_store(options.store) if options.store else generated_store(case, scratch / "store")
    trainer = trainer_for(case, store, scratch, options)
    on_cuda = trainer.world.device.type == "cuda"
    with closing(trainer.inputs(0, 10**9)) as inputs:
        steppers = {"resident": Stepper(trainer, repeat(next(inputs))), "fed": Stepper(trainer, inputs)}
        warmup_s = sum(row["step_s"] for row in steppers["fed"].timed(5))

        def median_ms(stepper: Stepper) -> float:
            return 1000 * statistics.median(row["step_s"] for row in stepper.timed(options.steps))

        times = alternating_medians({name: partial(median_ms, each) for name, each in steppers.items()}, 3)
        counts = account(steppers["resident"].traced(2, scratch / "trace.json.gz"), 2, on_cuda)
    return [
        f"{times['resident']:.0f}",
        f"{times['fed']:.0f} ({times['fed'] / times['resident'] - 1:+.0%})",
        f"{counts['kernel_launches_per_step']:,.0f}" if on_cuda else "-",
        f"{torch.cuda.max_memory_allocated() / 1e9:.1f}" if on_cuda else "-",
        f"{warmup_s:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    parser.add_argument("--store", type=Path, help="a converted dataset to use in place of generated data")
    parser.add_argument("--steps", type=int, default=10, help="in each of three turns")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try this script on a CPU")
    options = parser.parse_args()
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("the full-size models need a GPU; --tiny runs anywhere")

    rows = []
    for name in options.case or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append([name, *measure_case(CASES[name], Path(scratch), options)])
        print(rows[-1], flush=True)  # a later case may run out of time
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
    print(f"\n{World(choose_device('auto')).device_name}, {hardware()}, torch {torch.__version__}")
    print_table(["Case", "Step, ms", "Fed from a store, ms", "Launches", "Peak GB", "Warm-up, s"], rows)


if __name__ == "__main__":
    main()
