"""Time whole training steps fed by each loader, against the same steps with no loading at all.

The models are LeRobot's Diffusion Policy with a narrow U-Net, r3d_18 and a small GPT. A loader that seems
faster than no loading shows the size of the noise.
"""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchvision.models.video import r3d_18

from benchmarks.clips import SeekingDataset, clip_loop, generate_videos
from benchmarks.feeding import Loop, WorkerLoop, argument_parser, built_once, converted
from benchmarks.loaders import STORES, lerobot_source
from benchmarks.timing import alternating_medians, hardware, print_table, seconds
from benchmarks.tokens import generated_tokens, row_by_row
from egopipe import DevicePrefetcher, LeRobotView, TokenLoader
from egopipe.images import to_unit_float

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NO_LOADING = "no loading"


def compare(
    name: str,
    model: nn.Module,
    loss: Callable[[Any], Tensor],
    loops: Mapping[str, Loop],
    steps: int,
    repeats: int,
) -> list[list[str]]:
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), 1e-4, fused=True)

    def train(loop: Loop, steps: int) -> None:
        for batch in DevicePrefetcher(loop(steps), DEVICE):
            optimizer.zero_grad()
            (last := loss(batch)).backward()
            optimizer.step()
        last.item()  # waits for the device

    (ready,) = DevicePrefetcher([*loops.values()][-1](1), DEVICE)
    loops = {NO_LOADING: partial(repeat, ready), **loops}
    for loop in loops.values():
        train(loop, 2)
    timed = {feed: partial(seconds, partial(train, loop, steps)) for feed, loop in loops.items()}
    totals = alternating_medians(timed, repeats)
    return [
        [name, feed, f"{1000 * total / steps:,.0f}", f"{total / totals[NO_LOADING]:.2f}x"]
        for feed, total in totals.items()
    ]


def diffusion_policy(source: Path, results: Path, repeats: int) -> list[list[str]]:
    from lerobot.datasets.factory import resolve_delta_timestamps
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from lerobot.policies.factory import make_policy, make_policy_config, make_pre_post_processors

    store = converted(source, results, "native", *STORES["native"])
    meta = LeRobotView(store, image_stats_frames=100).meta
    small = {"down_dims": (64, 128, 256), "horizon": 16, "n_action_steps": 8, "crop_shape": (84, 84)}
    config = make_policy_config("diffusion", device=DEVICE, pretrained_backbone_weights=None, **small)
    policy = make_policy(config, meta)
    preprocess, _ = make_pre_post_processors(config, dataset_stats=meta.stats)

    def loss(batch: dict[str, Any]) -> Tensor:
        return policy(preprocess(batch | {key: to_unit_float(batch[key]) for key in meta.camera_keys}))[0]

    settings = {"delta_timestamps": resolve_delta_timestamps(config, meta), "return_uint8": True}
    loops = {
        "LeRobotDataset": WorkerLoop(
            LeRobotDataset("local/data", source, video_backend="torchcodec", **settings), 8
        ),
        "LeRobotView, native store": WorkerLoop(LeRobotView(store, **settings), 8),
    }
    return compare("LeRobot's Diffusion policy, batch 8", policy, loss, loops, 10, repeats)


def video_classifier(results: Path, repeats: int) -> list[list[str]]:
    root = built_once(results / "videos", generate_videos).resolve()
    model = r3d_18(num_classes=2)

    def loss(batch: dict[str, Any]) -> Tensor:
        return cross_entropy(model(batch["clips"].transpose(1, 2)), batch["label"])

    loops = {
        "PyAV dataset": WorkerLoop(SeekingDataset(root), 1),
        "ClipLoader, videos": clip_loop(root, 1),
        "ClipLoader, store": clip_loop(converted(root, results, "clips"), 1),
    }
    return compare("r3d_18, batch 1", model, loss, loops, 5, repeats)


class SmallGpt(nn.Module):
    def __init__(self, vocabulary: int, seq_len: int, width: int = 128) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.places = nn.Parameter(torch.zeros(seq_len, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0, "gelu", batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 4, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, vocabulary)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(seq_len))

    def forward(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, targets = batch
        hidden = self.layers(self.tokens(inputs) + self.places, self.mask, is_causal=True)
        return cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())


def language_model(results: Path, repeats: int) -> list[list[str]]:
    from turboloader import TokenDataLoader

    path, model = generated_tokens(results, 256, 10_000_000), SmallGpt(256, 128)
    loops = {
        "nanoGPT's way": partial(row_by_row, path, 8, 128),
        "TurboLoader": lambda steps: TokenDataLoader(str(path), 128, 8, steps_per_epoch=steps),
        "TokenLoader": lambda steps: TokenLoader(path, 128, 8, steps=steps),
    }
    return compare("A 4-layer GPT, 8x128 tokens", model, model, loops, 20, repeats)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("source", nargs="?", type=Path, help="LeRobot v3; by default the generated sample")
    options = parser.parse_args()
    rows = [
        *diffusion_policy(lerobot_source(options.source, options.results), options.results, options.repeats),
        *video_classifier(options.results, options.repeats),
        *language_model(options.results, options.repeats),
    ]
    print(f"Training on {DEVICE}, with {hardware()}")
    print_table(["Model", "Fed by", "Step, ms", "Against no loading"], rows)


if __name__ == "__main__":
    main()
