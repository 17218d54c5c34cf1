"""Compare batched augmentation with torchvision called per image, in operators dispatched and in time.

The images are one camera's. Operator counts include views.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.timing import alternating_medians, hardware, print_table, seconds
from egopipe.config.augment import AugmentSettings
from egopipe.models.hpt.settings import AUGMENT as HPT_AUGMENT
from egopipe.models.pi05.settings import AUGMENT as PI05_AUGMENT
from egopipe.training.augment import Augmenter

RECIPES = {"HPT (jitter)": HPT_AUGMENT, "pi0.5 (crop, rotation, jitter)": PI05_AUGMENT}


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


def operators(work: Callable[[], object]) -> int:
    """Count the operators that reach the dispatcher, views included."""
    with _Counter() as counter:
        work()
    return counter.count


def _augmentation(settings: AugmentSettings, frames: torch.Tensor) -> Callable[[], None]:
    augmenter = Augmenter(settings)
    present = torch.ones(len(frames), dtype=torch.bool, device=frames.device)

    def work() -> None:
        augmenter({"front": frames}, {"front": present}, seed=0)
        if frames.is_cuda:
            torch.cuda.synchronize()

    return work


def _compare(recipe: dict[str, Any], frames: torch.Tensor, repeats: int) -> list[object]:
    paths = {
        "per image": _augmentation(AugmentSettings(**recipe, batched=False), frames),
        "batched": _augmentation(AugmentSettings(**recipe), frames),
    }
    counts = [operators(work) for work in paths.values()]
    times = alternating_medians({name: partial(seconds, work) for name, work in paths.items()}, repeats)
    plain, batched = times.values()
    return [*counts, f"{plain * 1000:.0f}", f"{batched * 1000:.1f}", f"{plain / batched:.1f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--size", type=int, nargs=2, default=[168, 224], metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    rows = []
    for batch_size in options.batch_sizes:
        # Channels last, as frames come from the loader. No operation's cost depends on the pixels.
        frames = torch.rand(batch_size, *options.size, 3, device=options.device).permute(0, 3, 1, 2)
        rows += [[name, batch_size, *_compare(RECIPES[name], frames, options.repeats)] for name in RECIPES]
    print(hardware() if options.device == "cpu" else torch.cuda.get_device_name(options.device))
    print_table(
        ["Recipe", "Batch", "Operators, plain", "Operators, batched", "ms, plain", "ms, batched", "Speed-up"],
        rows,
    )


if __name__ == "__main__":
    main()
