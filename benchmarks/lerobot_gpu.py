"""Time LeRobot's ACT, Diffusion Policy, SmolVLA and pi0.5 beside egopipe's steps, on one GPU in one run.

egopipe takes whole steps, fed from a JPEG store. LeRobot's own classes get their best case: a batch that
stays on the device, the fused AdamW, and the fastest of the settings that are listed for each. Its pi0.5 gets
no padding to 200 tokens, and keeps its weights and optimizer in bfloat16, where egopipe's are float32. All
weights are random, and nothing is downloaded.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import torch
from lerobot import __version__ as lerobot_version
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.factory import get_policy_class
from lerobot.utils.constants import OBS_LANGUAGE_ATTENTION_MASK, OBS_LANGUAGE_TOKENS

from benchmarks.full_size import CASES, Case, release_device
from benchmarks.small_models import SMALL_CASES, lerobot, settling_steps, trainer_for
from benchmarks.timing import hardware, print_table, seconds
from egopipe.training.precision import matrix_products
from egopipe.training.world import World, choose_device
from tests.support.lerobot_policies import write_vlm

# Each of LeRobot's ways to train: whether it uses autocast, and its config's settings.
Ways = Mapping[str, tuple[bool, Mapping[str, Any]]]
EAGER: Ways = {"TF32": (False, {}), "bfloat16": (True, {})}
COMPILED = {"compile_model": True, "compile_mode": "default"}  # its own default tunes for many minutes
VLM_SIZES = {  # of SmolVLM2-500M
    "vision_config": {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "num_hidden_layers": 12,
        "image_size": 512,
        "patch_size": 16,
    },
    "text_config": {
        "model_type": "llama",
        "vocab_size": 49280,
        "hidden_size": 960,
        "intermediate_size": 2560,
        "num_attention_heads": 15,
        "num_key_value_heads": 5,
        "num_hidden_layers": 32,
        "head_dim": 64,
    },
    "scale_factor": 4,
}
TIMED_SECONDS = 0.5  # in each of three turns


@dataclass(frozen=True)
class Pair:
    """egopipe's case, and LeRobot's policy of the same shapes."""

    ours: Case
    policy: str
    ways: Ways
    settings: Mapping[str, Any] = field(default_factory=dict)
    tokens: int = 0


def pairs(vlm: Path, compiles: bool = False) -> dict[str, Pair]:
    resnet = {"pretrained_backbone_weights": None, "n_action_steps": 8}
    graphed: Ways = {"bfloat16, compiled": (True, {"compile_model": True}), **EAGER}
    found = {}
    for size in 8, 64:
        found[f"act-{size}"] = Pair(SMALL_CASES[f"act-{size}"], "act", EAGER, resnet | {"chunk_size": 16})
    for size in 8, 64:
        ours = SMALL_CASES[f"diffusion-{size}"]
        found[f"diffusion-{size}"] = Pair(ours, "diffusion", graphed, resnet | {"horizon": 16})
    named = {"vlm_model_name": str(vlm)}
    how, options = ("bfloat16, compiled", COMPILED) if compiles else ("bfloat16, not compiled", {})
    found["smolvla-64"] = Pair(
        lerobot("smolvla", 64, 256, 50, **named), "smolvla", {how: (True, options)}, named, 14
    )
    halved = {"dtype": torch.bfloat16, "chunk_size": 100}
    return found | {"pi05-16": Pair(CASES["pi05-one-camera"], "pi05", {how: (False, options)}, halved, 96)}


def write_full_size_vlm(folder: Path) -> None:
    """Write the config and a tokenizer for SmolVLA's VLM. Neither side reads its weights."""
    from transformers import SmolVLMConfig

    small = SmolVLMConfig.from_pretrained(write_vlm(folder))
    tokens = {"pad_token_id": small.pad_token_id, "image_token_id": small.image_token_id}
    SmolVLMConfig(**VLM_SIZES, **tokens).save_pretrained(folder)


def milliseconds(step: Callable[[], object], warm_up: int) -> float:
    """Return the time of a step by the clock, as the median of three turns that each wait for the device."""

    def each_of(steps: int) -> float:
        return seconds(lambda: ([step() for _ in range(steps)], torch.cuda.synchronize())) / steps

    each_of(warm_up)
    steps = max(2, round(TIMED_SECONDS / each_of(1)))
    return 1000 * sorted(each_of(steps) for _ in range(3))[1]


def egopipe_ms(case: Case, scratch: Path) -> float:
    trainer, steps = trainer_for(case.run(), case.dataset(scratch), World(choose_device("cuda"))), count()
    with closing(trainer.inputs(0, 10**9)) as inputs:
        return milliseconds(lambda: trainer.take_step(next(steps), inputs), settling_steps(trainer))


@contextmanager
def lerobots_backends() -> Iterator[None]:
    """Tune convolutions and allow TF32 in the block, as `lerobot-train` does."""
    with matrix_products("tf32"), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        yield


def lerobot_ms(pair: Pair, autocast: bool, settings: Mapping[str, Any]) -> float:
    case, kind, size = pair.ours, get_policy_class(pair.policy), pair.ours.train["batch_size"]
    inputs = {
        "observation.state": PolicyFeature(FeatureType.STATE, (case.width,)),
        "observation.images.top": PolicyFeature(FeatureType.VISUAL, (3, *case.frame_shape)),
    }
    outputs = {"action": PolicyFeature(FeatureType.ACTION, (case.width,))}
    config = kind.config_class(
        input_features=inputs, output_features=outputs, device="cuda", **pair.settings, **settings
    )
    with torch.device("cuda"), redirect_stdout(None):
        policy = kind(config).cuda().train()
        frames = () if config.n_obs_steps == 1 else (config.n_obs_steps,)
        batch = {key: torch.rand(size, *frames, *each.shape) for key, each in inputs.items()} | {
            "action": torch.randn(size, case.horizon, case.width),
            "action_is_pad": torch.zeros(size, case.horizon, dtype=torch.bool),
            OBS_LANGUAGE_TOKENS: torch.randint(256, (size, pair.tokens)),
            OBS_LANGUAGE_ATTENTION_MASK: torch.ones(size, pair.tokens, dtype=torch.bool),
        }
    weights = [weight for weight in policy.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-5, fused=True)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss, _ = policy.forward(dict(batch))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 10.0)
        optimizer.step()
        optimizer.zero_grad()

    with lerobots_backends():
        return milliseconds(step, warm_up=4)


def row_of(name: str, pair: Pair, scratch: Path) -> list[str]:
    ours, theirs = egopipe_ms(pair.ours, scratch), {}
    for way, (autocast, settings) in pair.ways.items():
        release_device()
        try:
            theirs[way] = lerobot_ms(pair, autocast, settings)
        except Exception as error:  # another of its ways may work
            print(f"{name}: LeRobot failed with {way}: {error!r:.200}", flush=True)
    release_device()
    listed = "; ".join(f"{ms:,.1f} with {way}" for way, ms in theirs.items())
    return [name, f"{ours:,.1f}", listed or "-", f"{min(theirs.values()) / ours:.2f}x" if theirs else "-"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=pairs(Path()), help="default: all")
    parser.add_argument(
        "--compile", action="store_true", help="LeRobot's SmolVLA and pi0.5 too; takes minutes"
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU; benchmarks.lerobot_step compares on a CPU")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        write_full_size_vlm(vlm := Path(scratch, "vlm"))
        for name, pair in pairs(vlm, options.compile).items():
            if name in (options.case or [name]):
                rows.append(row_of(name, pair, Path(scratch, name)))
                print(rows[-1], flush=True)  # a later case may run out of time
    versions = f"torch {torch.__version__}, LeRobot {lerobot_version}"
    print(f"\n{torch.cuda.get_device_name()}, {hardware()}, {versions}")
    print_table(["Policy and batch", "egopipe, ms", "LeRobot, ms", "Against its best"], rows)


if __name__ == "__main__":
    main()
