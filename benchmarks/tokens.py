"""Next-token batches: TokenLoader beside TurboLoader and nanoGPT's way of slicing row by row."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.feeding import argument_parser, steady_rates
from benchmarks.timing import hardware, print_table
from egopipe import TokenLoader
from egopipe.base.files import replacing

BATCH, SEQ_LEN = 32, 1024


def generated_tokens(results: Path, vocabulary: int, count: int) -> Path:
    path = results / f"tokens-{vocabulary}-{count}.bin"
    if not path.exists():
        with replacing(path) as scratch:
            np.random.default_rng(0).integers(vocabulary, size=count, dtype=np.uint16).tofile(scratch)
    return path


def row_by_row(path: Path, batch: int, seq_len: int, batches: int) -> Iterator[tuple[torch.Tensor, ...]]:
    for _ in range(batches):
        ids = np.memmap(path, np.uint16, mode="r")
        starts = np.random.randint(len(ids) - seq_len, size=batch)
        yield tuple(
            torch.stack([torch.from_numpy(ids[first : first + seq_len].astype(np.int64)) for first in firsts])
            for firsts in (starts, starts + 1)
        )


def main() -> None:
    from turboloader import TokenDataLoader

    parser = argument_parser(__doc__)
    parser.add_argument("source", nargs="?", type=Path, help="uint16 ids; by default 200 million random ones")
    options = parser.parse_args()
    path = options.source or generated_tokens(options.results, 50_257, 200_000_000)
    ids = np.memmap(path, np.uint16, mode="r")
    ids.max()  # one mapping for both, with every page touched, as it is after the first minutes of a run
    loops = {
        "nanoGPT's way": partial(row_by_row, path, BATCH, SEQ_LEN),
        "TurboLoader": lambda steps: TokenDataLoader(ids, SEQ_LEN, BATCH, steps_per_epoch=steps),
        "TokenLoader": lambda steps: TokenLoader(ids, SEQ_LEN, BATCH, steps=steps),
    }
    rates = steady_rates({name: (loop, path) for name, loop in loops.items()}, 0.7, options.repeats)
    print(
        f"{len(ids):,} tokens ({ids.nbytes / 1e6:,.0f} MB), int64 batches of {BATCH}x{SEQ_LEN}, {hardware()}"
    )
    print_table(
        ["Reader", "Million tokens/s", "Against TurboLoader"],
        [
            [name, f"{rate * BATCH * SEQ_LEN / 1e6:,.0f}", f"{rate / rates['TurboLoader']:.1f}x"]
            for name, rate in rates.items()
        ],
    )


if __name__ == "__main__":
    main()
