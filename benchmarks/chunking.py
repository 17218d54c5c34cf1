"""Measure real-time chunking on a Push-T policy whose chunks arrive late.

All rows use the same seeds.

The first row of each delay is the client's default for plain chunks, and the others ask as often as the
client does with real-time chunking. A model with `max_delay` also gets a row for the trained form, so each
form is compared with the same model's plain sampling. Intervals are 95%, and differences from the first row
are paired by seed. The jump is how far the action moves at a switch of chunks, in the simulator's pixels.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import hardware, print_table
from egopipe.base.processes import EGOPIPE
from egopipe.config.rollout import CHUNKINGS
from egopipe.policy.model_file import read_model_file
from egopipe.stages.rollout.intervals import score_interval

Result = dict[str, Any]

HEADER = ["Delay", "Execute", "Chunking", "Score", "Minus plain", "Success", "Minus plain", "Jump"]


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--checkpoint", type=model_file, default="results/pusht/model.ckpt")
    parser.add_argument("--delays", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--episodes", type=int, default=500)
    parser.add_argument("--seed", type=int, default=100_000)
    parser.add_argument("--threads", type=int, help="The cores of a rollout.")
    parser.add_argument("--out", type=Path, help="A folder that keeps the rollouts for another run.")
    return parser


def model_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(
            f"{text} is missing. Train config/pusht.yaml, or name a model for Push-T."
        )
    return Path(text)


def rollout(file: Path, delay: int, chunking: str, options: argparse.Namespace) -> Result:
    keys: dict[str, object] = {"delay": delay, "chunking": chunking}
    keys |= {"episodes": options.episodes, "seed": options.seed}
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(options.out or scratch, "-".join(map(str, [file.parent.name, *keys.values()])))
        keys |= {"checkpoint": file, "env": "pusht", "out": out, "threads": options.threads}
        flags = (f"--{key}={value}" for key, value in keys.items() if value is not None)
        subprocess.run([*EGOPIPE, "rollout", *flags], check=True)
        return json.loads((out / "rollout.json").read_text())


def with_interval(scores: np.ndarray, sign: str = "") -> str:
    low, high = score_interval(scores) or (scores[0], scores[0])
    return f"{scores.mean():{sign}.3f} ({low:{sign}.3f} to {high:{sign}.3f})"


def column(result: Result, key: str) -> np.ndarray:
    return np.array([episode[key] for episode in result["episodes"]], float)


def table_row(result: Result, plain: Result) -> list[object]:
    """Return a row of the table. `plain` is the result that it is compared with."""
    score, success = (
        "" if result is plain else with_interval(column(result, key) - column(plain, key), "+")
        for key in ("score", "success")
    )
    return [
        *(result["settings"][key] for key in ("delay", "execute", "chunking")),
        *(with_interval(column(result, "score")), score, f"{result['success_rate']:.1%}", success),
        f"{result['jump']['at_switch']:.1f}",
    ]


def compared(options: argparse.Namespace) -> Iterator[list[object]]:
    file = options.checkpoint
    max_delay = read_model_file(file).settings.model.capabilities.max_delay or 0
    for delay in options.delays:
        plain = rollout(file, delay, "plain", options)
        yield table_row(plain, plain)
        for way in options.ways:
            if way != "trained" or max_delay >= delay:
                yield table_row(rollout(file, delay, way, options), plain)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--ways", nargs="+", choices=CHUNKINGS, default=CHUNKINGS)
    options = parser.parse_args()
    rows = list(compared(options))
    print(f"\n{options.episodes} episodes a row, on {hardware()}")
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
