"""Film a Meta-World policy doing each of its tasks, side by side, as the README shows it.

Each tile is the task's first test episode, whatever its outcome, and shows the crop that the policy reads.
Its edge turns green at success, or red if the episode fails. The policy gets whole frames through `infer`, as
from a robot.
"""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from egopipe.config.rollout import RolloutSettings
from egopipe.images import crop_box
from egopipe.policy import Policy, load_policy
from egopipe.sim.metaworld import METAWORLD
from egopipe.sim.simulator import RunningEpisode
from egopipe.sim.suite import View

TILE, COLUMNS, EDGE = 88, 10, 3
STEPS_PER_FRAME, FRAMES, FRAMES_OF_OUTCOME = 5, 44, 10
SUCCESS, FAILURE = "#1a9850", "#d73027"


def film(policy: Policy, task: str, settings: RolloutSettings) -> tuple[list[Image.Image], bool]:
    """Play one episode, and return its tiles and whether it succeeded. The last tile shows the outcome."""
    (camera,), tiles, steps = policy.cameras, [], 0
    crop = policy.robot.crop(camera)
    edges = crop["edges"] if crop else (0, 0, 1, 1)
    view = View(*crop_box(edges, *policy.robot.sent_size(camera)), TILE, TILE)
    execute = settings.interval(policy.robot.actions.ticks)
    with closing(RunningEpisode(settings, settings.seed, task)) as episode:
        goes_on = True
        while goes_on:
            if steps % execute == 0:
                state, images = episode.read("agent_pos"), {camera: episode.read(camera)}
                chunk = policy.infer({"state": state, "images": images, "prompt": episode.instruction()})
            goes_on = episode.step(chunk["actions"][steps % execute])
            if steps % STEPS_PER_FRAME == 0 or not goes_on:
                tiles.append(Image.fromarray(episode.environment.render_view(camera, view)))
            steps += 1
        success = bool(episode.outcome().success)
    last = ImageOps.expand(ImageOps.crop(tiles.pop(), EDGE), EDGE, SUCCESS if success else FAILURE)
    kept = np.linspace(0, len(tiles) - 1, min(len(tiles), FRAMES)).round()  # a long episode plays faster
    return [*(tiles[int(number)] for number in kept), last], success


def mosaic(films: list[list[Image.Image]]) -> list[Image.Image]:
    """Lay the films out in rows. One that is over keeps its last tile."""
    frames = []
    for moment in range(FRAMES + FRAMES_OF_OUTCOME):
        frame = Image.new("RGB", (COLUMNS * TILE, -(-len(films) // COLUMNS) * TILE), "white")
        for number, tiles in enumerate(films):
            row, column = divmod(number, COLUMNS)
            frame.paste(tiles[min(moment, len(tiles) - 1)], (column * TILE, row * TILE))
        frames.append(frame)
    return frames


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, default="results/mt50/model.ckpt")
    parser.add_argument("--out", type=Path, default="results/mt50/mosaic.webp")
    arguments = parser.parse_args()

    policy, settings = load_policy(arguments.checkpoint), RolloutSettings(env="metaworld", execute=4)
    tasks = [task.name for task in METAWORLD.tasks if task.instruction in policy.robot.tasks]
    films, successes = zip(*(film(policy, task, settings) for task in tasks), strict=True)
    first, *others = mosaic(list(films))
    first.save(arguments.out, save_all=True, append_images=others, duration=125, loop=0, quality=60)
    print(f"{sum(successes)} of {len(tasks)} episodes succeeded. The film is {arguments.out}.")


if __name__ == "__main__":
    main()
