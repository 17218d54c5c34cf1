"""The config that `init --source` writes. What the recordings can tell is derived, and a comment says why."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.commands.first_dataset import FirstDataset, Tree, first_dataset
from egopipe.config.runs import RunConfig
from egopipe.config.urdf import UrdfSettings
from egopipe.data.proposal import CHECK, Choice
from egopipe.layout import SIM_SOURCE
from egopipe.models.hpt.settings import LABELS
from egopipe.sim.registry import read_source

_FEWEST_STEPS, _MOST_STEPS = 1000, 200_000
# Passes over the frames, and the steps that they may take. Few frames need more passes, since the keypoints
# take thousands of steps to find small objects.
_PASSES = {60: 6000, 30: 30_000, 20: _MOST_STEPS}
_ROLLOUT_EPISODES = 20
_MOST_PEOPLES_SHARE = 7.0  # beside the robot's 1. This and the brightness are config/ego.yaml's.
_BRIGHTNESS = 0.3
_SEEDS = 3  # of the A/B test

_OTHER_RUNS = """
  # Larger architectures at a tiny size, which shows only that they run on this data.
  # `state: auto` makes a model that starts from random weights look, as compact does.
  # To fine-tune the published pi0.5 on GPUs, set `size: 224` under `images` above, and the two lines below.
  # An export for openpi needs that size, and `crop: null`.
  # openpi's whole recipe is config/full.yaml, which `egopipe init` adds here.
  #   model: {{name: pi05, size: base, weights: lerobot/pi05_base}}
  #   train: {{steps: 20000, batch_size: 64, micro_batch: 4}}
  pi05:
    datasets: {datasets}
    model: {{name: pi05, size: tiny}}
    train: {{steps: 300, batch_size: 16, lr: 1e-3, save_every: 100, state: auto}}
  hpt:
    datasets: {datasets}
{hpt}    train: {{steps: 400, batch_size: 16, lr: 1e-3, save_every: 100, state: auto}}
"""


def first_config(sources: Sequence[str], folder: Path, urdf: UrdfSettings | None = None) -> tuple[str, str]:
    """Return the text of a config for one source, or for people and a robot, and the first target to make."""
    datasets = sorted(
        (first_dataset(each, folder, urdf) for each in sources), key=lambda each: each.is_of_people
    )
    main, *people = datasets
    if people:
        _prepare_co_training(main, people)
    if urdf and not (main.actions and main.actions.urdf):
        raise InputError(
            f"--urdf is for a robot that records joints, and {main.source} does not. Leave it out."
        )
    found = "".join(f"# {' '.join(each.found.split())}\n" for each in datasets)
    heading = f"{found}# `egopipe reference` lists every key.\n"
    heading += _as_yaml({"datasets": {each.name: each.keys for each in datasets}})
    if not main.actions:
        console.warn("The recordings have no actions, so the config has no runs. They can feed ClipLoader.")
        return heading, f"results/data/{main.name}/manifest.json"
    _warn_of_guesses(datasets)

    is_taught = bool(people) and main.actions.relative
    shares = {main.name: 1.0} | {each.name: _share(each, main) if is_taught else 1.0 for each in people}
    defaults = RunConfig.model_validate({"datasets": shares, "model": {"name": "compact"}})
    run: dict[str, Choice | Tree] = {
        "datasets": Choice(shares, "their shares of each batch" if people else ""),
        "model": Choice({"name": "compact"}, "a small policy that learns on a CPU"),
        "train": {"steps": _steps(sum(each.frames for each in datasets), defaults.train.batch_size)},
    }
    if people:
        run["augment"] = {"brightness": Choice(_BRIGHTNESS, "people's light is seldom the robot's")}
    if is_simulated := main.source.startswith(SIM_SOURCE):
        run["rollout"] = {
            "env": Choice(read_source(main.source).env, "the source's own tasks, from other starts"),
            "episodes": Choice(_ROLLOUT_EPISODES, "of each task"),
        }
    text = "\n".join([heading, _as_yaml({"runs": {"compact": run}})])
    if people:
        test = _as_yaml({"abtests": {"people": _ab_test(main, is_simulated)}})
        return f"{text}\n{test}", "results/abtests/people/report.html"
    hpt = Choice({"name": "hpt", "size": "tiny"})
    if len({task for each in main.episodes for task in each.tasks}) > 1:
        hpt = Choice(hpt.value | {"text_encoder": LABELS}, "tells the tasks apart by their exact words")
    others = _OTHER_RUNS.format(datasets=_inline(shares), hpt=_as_yaml({"model": hpt}, "    "))
    return text + others, f"results/compact/{'rollout' if is_simulated else 'eval'}.json"


def _share(people: FirstDataset, robot: FirstDataset) -> float:
    """Return people's share of a batch beside the robot's 1. It follows their frames, within limits."""
    return min(max(1.0, round(people.frames / robot.frames, 0)), _MOST_PEOPLES_SHARE)


def _prepare_co_training(robot: FirstDataset, others: Sequence[FirstDataset]) -> None:
    """Check that these are a robot and people, and fit their keys to each other."""
    people = others[0]
    if robot.is_of_people or not robot.actions or len(others) > 1 or not people.is_of_people:
        raise InputError(
            "Several sources must be two: a robot's recordings with actions, and people's with the poses of "
            "a head and hands. To merge recordings of one robot, name their parent folder or a glob."
        )
    robot.line_up_steps()
    if people.name == robot.name:
        robot.name, people.name = "robot", "people"
    if isinstance(images := robot.keys.get("images"), Mapping):
        whole = Choice(None, "people's frames are whole, and they go where the robot has not been")
        robot.keys["images"] = {"crop": whole, "size": images["size"]}
    if len(robot.sides) == 1 < len(people.sides) and people.format == "EgoDex":
        people.keys["action"] = Choice(
            robot.sides, "the robot has one arm; the other hand may be out of sight"
        )
    ours, theirs = ({task for each in own.episodes for task in each.tasks} for own in (robot, people))
    if ours.isdisjoint(theirs) and (ours or theirs):
        console.warn(
            f"No task of {people.name} has the words of one of {robot.name}'s, so the model takes them for "
            "other tasks. If they are the same, give both datasets the same `task`."
        )
    if not robot.actions.relative:
        console.warn(
            "The robot's actions do not line up with people's hands, so the two share only what the model "
            "sees. For an arm that records joints, start again with --urdf. For one whose actions are "
            "displacements, set its actions as docs/people.md shows."
        )


def _ab_test(robot: FirstDataset, is_simulated: bool) -> Tree:
    test: dict[str, Choice | Tree] = {
        "run": Choice("compact"),
        "a": Choice(
            {"datasets": {robot.name: 1.0}}, "the robot alone for as many steps; b is the run itself"
        ),
        "seeds": Choice(_SEEDS),
    }
    return test | {"metric": Choice("success_rate")} if is_simulated else test


def _warn_of_guesses(datasets: Sequence[FirstDataset]) -> None:
    for dataset in datasets:
        actions = dataset.keys["actions"]
        for key, choice in actions.items() if isinstance(actions, Mapping) else ():
            if isinstance(choice, Choice) and choice.reason.startswith(CHECK):
                console.warn(
                    f"Check datasets.{dataset.name}.actions.{key}: {choice.reason.removeprefix(CHECK)}."
                )


def _steps(frames: int, batch_size: int) -> Choice:
    one_pass = frames / batch_size
    wanted = max(min(passes * one_pass, most) for passes, most in _PASSES.items())
    steps = max(int(round(wanted, -2)), _FEWEST_STEPS)
    return Choice(steps, f"about {steps / one_pass:,.0f} passes over the {frames:,} frames")


def _as_yaml(tree: Tree, indent: str = "") -> str:
    """Write a line for each choice, with its reason as a comment."""
    lines = []
    for key, entry in tree.items():
        if isinstance(entry, Choice):
            comment = f"  # {entry.reason}" if entry.reason else ""
            lines.append(f"{indent}{_inline(key)}: {_inline(entry.value)}{comment}\n")
        else:
            lines.append(f"{indent}{_inline(key)}:\n{_as_yaml(entry, indent + '  ')}")
    return "".join(lines)


def _inline(value: Any) -> str:
    """Write a value as YAML on one line. Any text but a plain word is quoted, so that it stays text."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_inline(key)}: {_inline(each)}' for key, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"[A-Za-z_][\w-]*", value, re.ASCII) and yaml.safe_load(value) == value:
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=float("inf")).strip()
