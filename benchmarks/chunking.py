"""What late chunks cost in Push-T, and what real-time chunking wins back. All rows play the same seeds.

Intervals are 95%, and differences from plain switching are paired by seed. The jump is how far the action
moves at a switch of chunks, in the simulator's pixels. The gap is the distance between the two chunks'
actions for that step. The rows of `--trained` include what further training did to the policy.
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
from egopipe.stages.rollout.intervals import score_interval

Result = dict[str, Any]

HEADER = ["Run", "Delay", "Chunking", "Score", "Less plain", "Won back", "Success", "Jump", "Gap"]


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
    keys = {"delay": delay, "chunking": chunking, "episodes": options.episodes, "seed": options.seed}
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(options.out or scratch, "-".join(map(str, [file.parent.name, *keys.values()])))
        keys |= {"checkpoint": file, "env": "pusht", "out": out, "threads": options.threads}
        flags = (f"--{key}={value}" for key, value in keys.items() if value is not None)
        subprocess.run([*EGOPIPE, "rollout", *flags], check=True)
        return json.loads((out / "rollout.json").read_text())


def with_interval(scores: np.ndarray, sign: str = "") -> str:
    low, high = score_interval(scores) or (scores[0], scores[0])
    return f"{scores.mean():{sign}.3f} ({low:{sign}.3f} to {high:{sign}.3f})"


def scores_of(result: Result) -> np.ndarray:
    return np.array([episode["score"] for episode in result["episodes"]])


def figures(result: Result, plain: Result, in_time: Result) -> list[str]:
    """`plain` switches plainly at the same delay, and `in_time` has none."""
    gain, lost = scores_of(result) - scores_of(plain), in_time["score"] - plain["score"]
    gained = [with_interval(gain, "+"), f"{gain.mean() / lost:.0%}" if lost > 0 else "nothing was lost"]
    return [
        with_interval(scores_of(result)),
        *(["", ""] if result is plain else gained),
        f"{result['success_rate']:.1%}",
        *(f"{result['jump'][key]:.1f}" for key in ("at_switch", "between_plans")),
    ]


def compared(options: argparse.Namespace) -> Iterator[list[object]]:
    base, ways = options.checkpoint, {"guided": options.checkpoint, "trained": options.trained}
    in_time = rollout(base, 0, "plain", options)
    yield [base.parent.name, 0, "plain", *figures(in_time, in_time, in_time)]
    for delay in options.delays:
        plain = rollout(base, delay, "plain", options)
        yield [base.parent.name, delay, "plain", *figures(plain, plain, in_time)]
        for way, file in ways.items():
            if file is not None:
                result = rollout(file, delay, way, options)
                yield [file.parent.name, delay, way, *figures(result, plain, in_time)]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--trained", type=model_file, help="A model with `max_delay`, for the trained form.")
    options = parser.parse_args()
    rows = list(compared(options))
    print(f"\n{options.episodes} episodes a row, on {hardware()}")
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
