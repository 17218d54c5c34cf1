"""A 50 Hz loop with three 480x640 cameras, through the client and a real `egopipe serve` on loopback.

A relay makes each answer take 70 to 130 ms. The state counts the ticks, and the model's statistics make each
action the number of the tick that it is meant for, so an outdated one shows. Chunks switch plainly in the
last row, since real-time chunking would rightly start from the action that was held.
"""

import argparse
import logging
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch

from benchmarks.slow_link import slow_link
from benchmarks.timing import hardware, print_table
from egopipe.actions.norm_stats import NormStats, Summary
from egopipe_client import Client
from tests.support.models import ALOHA_CAMERAS, make_robot
from tests.support.rollouts import write_toy_model
from tests.support.serving import server_process

HORIZON = 50
OPTIONS = ("--device=cpu", "--threads=1")


def telltale_model(folder: Path) -> Path:
    offsets = np.arange(HORIZON)[:, None] + np.zeros(14)
    spread = np.full_like(offsets, 0.02)
    robot = make_robot(
        actions={"horizon": HORIZON, "delta": "0-13"},
        cameras=dict.fromkeys(ALOHA_CAMERAS, (168, 224)),
        stats=NormStats(Summary(np.zeros(14), np.full(14, 1e4)), Summary(offsets, spread)),
        normalization="zscore",
        recorded={},
    )
    file = write_toy_model(folder / "model.ckpt", robot, sampling_steps=10)
    stored = torch.load(file, weights_only=True)
    stored["state_dict"]["ends.0.actions_out.weight"].zero_()  # as before training
    torch.save(stored, file)
    return file


def drive(url: str, ticks: int, **options: Any) -> list[object]:
    rows, columns = np.ogrid[:480, :640]
    images = {name: np.dstack([rows // 3 + columns // 8] * 3).astype(np.uint8) for name in ALOHA_CAMERAS}
    seconds, held, outdated, last = [], [], 0, None
    with Client(url, **{"chunking": "guided", "max_step": np.inf, "hold": "last"} | options) as client:
        for tick in client.ticks(ticks):
            for frame in images.values():
                frame[tick % 480] += 1
            observation = {"state": np.full(14, tick), "images": images}
            started = time.perf_counter()
            action = client.step(observation)
            seconds.append(time.perf_counter() - started)
            held.append(client.holding)
            outdated += not np.array_equal(*(action, last) if client.holding else (np.rint(action[0]), tick))
            last = action
        delay = client.delay
    first, *others = 1000 * np.array(seconds)
    times = [f"{each:.3f}" for each in np.percentile(others, [50, 99, 100])]
    return [sum(held), outdated, "no" if held[-1] else "yes", delay, f"{first:.0f}", *times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ticks", type=int, default=3000)
    ticks = parser.parse_args().ticks
    logging.basicConfig(format="client: %(message)s")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        file = telltale_model(Path(folder))
        server, address = stack.enter_context(server_process(file, *OPTIONS))
        url = stack.enter_context(slow_link(address, 0.07, 0.13))
        rows = [["Guided chunks", *drive(url, ticks)]]
        rows.append(["The same, with `copy_frames=False`", *drive(url, ticks, copy_frames=False)])
        rows.append(["Guided chunks, recording", *drive(url, ticks, record=Path(folder, "recording"))])

        def restart() -> None:
            server.kill()
            server.wait()
            stack.enter_context(server_process(file, *OPTIONS, f"--port={urlsplit(address).port}"))

        (timer := threading.Timer(ticks / 50 / 4, restart)).start()
        rows.append(["The server killed and restarted", *drive(url, ticks, chunking="plain")])
        timer.join()
    print(f"\n{ticks:,} ticks a row, on {hardware()}")
    header = [
        "Ticks held",
        "Outdated",
        "Acts at the end",
        "Delay",
        "First call, ms",
        "Median",
        "99%",
        "Longest",
    ]
    print_table(["Case", *header], rows)


if __name__ == "__main__":
    main()
