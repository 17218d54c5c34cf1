"""Measure pi0.5's training step: the FLOPs of `base`, and the CPU time of `small` against transformers'.

Both sides start from the same weights, read the same batch, and use fused attention, clipping and fused
AdamW. transformers is timed on two inputs: "padded" as openpi and LeRobot pad them, to three camera slots
and 200 text tokens, and "trimmed" to the present cameras and the batch's longest prompt, its best case.

FLOPs are counted on the meta device, forward and backward. openpi's are derived from its source, with text
padded to 128 tokens as in EgoVerse's runs. It computes all three camera slots whatever they hold, and always
recomputes its joint layers.
"""

import argparse
import copy
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import alternating_medians, hardware, print_table, seconds
from egopipe.models.pi05.model import Pi05
from egopipe.models.pi05.published_layout import published_tensors
from egopipe.models.pi05.settings import Pi05Settings
from tests.support.pi05 import ALOHA, Batch, random_batch, write_weights

TEXT_TOKENS = 90
PADDED_TEXT_TOKENS = 200


def batch_with(model: Pi05, cameras: int, size: int, device: str = "cpu") -> Batch:
    """Return a batch with the first `cameras` of the three, whose longest prompt has `TEXT_TOKENS`."""
    embodiment = model.embodiments[ALOHA.name]
    without_task = random_batch(model, embodiment, [""] * size, present={})
    task = "x" * (TEXT_TOKENS - int(without_task.example.observation.context["lengths"].max()))
    present = {camera: [True] * size for camera in embodiment.cameras[:cameras]}
    return random_batch(model, embodiment, [task] * size, present, device=device)


def base_flops_per_sample(cameras: int, recompute: bool = False) -> int:
    """Count the FLOPs of the forward and backward pass at horizon 100, on the meta device."""
    settings = Pi05Settings(size="base", weights="random", activation_checkpointing=recompute)
    with torch.device("meta"):
        model = Pi05(settings, [replace(ALOHA, horizon=100)], {})
    batch = batch_with(model, cameras, size=1, device="meta")
    with FlopCounterMode(display=False) as counter:
        batch.losses(model).mean().backward()
    return counter.get_total_flops()


def timed_step(model: nn.Module, loss_of: Callable[[], Tensor]) -> Callable[[], float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> None:
        loss_of().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return partial(seconds, step)


def contenders(cameras: int, batch_size: int, compiled: bool) -> dict[str, Callable[[], float]]:
    from tests.support.pi05_peer import load_peer, peer_answer, peer_observation

    model = Pi05(Pi05Settings(size="small"), [replace(ALOHA, horizon=50)], {})
    with tempfile.TemporaryDirectory() as folder:
        peer = load_peer(model, write_weights(Path(folder), published_tensors(model)), horizon=50).train()
    batch = batch_with(model, cameras, batch_size)
    answer = peer_answer(batch.example)
    padded = peer_observation(model, batch, ALOHA.cameras, PADDED_TEXT_TOKENS, keep_gaps=True) | answer
    trimmed = peer_observation(model, batch, ALOHA.cameras[:cameras]) | answer
    for inputs in (padded, trimmed):
        torch.testing.assert_close(peer(**inputs).loss, batch.losses(model).mean())

    steps = {
        "egopipe, eager": timed_step(model, lambda: batch.losses(model).mean()),
        "transformers, eager, padded": timed_step(peer, lambda: peer(**padded).loss),
        "transformers, eager, trimmed": timed_step(peer, lambda: peer(**trimmed).loss),
    }
    if compiled:
        fast_model, fast_peer = copy.deepcopy(model), copy.deepcopy(peer)
        for block in fast_model.repeated_blocks():
            block.compile()
        fast_peer.compile(dynamic=False)
        steps["egopipe, compiled"] = timed_step(fast_model, lambda: batch.losses(fast_model).mean())
        steps["transformers, compiled, trimmed"] = timed_step(fast_peer, lambda: fast_peer(**trimmed).loss)
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cameras", type=int, choices=(1, 2, 3), default=1, help="present, of three")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--eager-only", action="store_true", help="skip the minutes of compiling")
    options = parser.parse_args()

    plain, recomputed = (base_flops_per_sample(options.cameras, each) / 1e12 for each in (False, True))
    print(
        f"base, {options.cameras} of 3 cameras, {TEXT_TOKENS} text tokens: "
        f"{plain:.2f} TFLOP a sample, and {recomputed:.2f} with activation checkpointing"
    )
    steps = contenders(options.cameras, options.batch_size, compiled=not options.eager_only)
    first_steps = {name: step() for name, step in steps.items()}
    medians = alternating_medians(steps, options.repeats)
    print(f"small, batch {options.batch_size}, float32, on {hardware()}")
    print_table(
        ("Step", "Median (ms)", "First step (s)"),
        [(name, f"{1000 * median:.0f}", f"{first_steps[name]:.1f}") for name, median in medians.items()],
    )


if __name__ == "__main__":
    main()
