"""The config that `init --source` writes. What the recordings can tell is derived, and a comment says why."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from egopipe.base import console
from egopipe.base.hashes import FileDigests
from egopipe.base.machine import usable_cores
from egopipe.commands.inspect import table_findings
from egopipe.config.datasets import DatasetConfig, spelled_out
from egopipe.config.runs import RunConfig
from egopipe.data.checks.examine import announce
from egopipe.data.proposal import Choice, propose_actions
from egopipe.data.sources.opening import checked_table, open_source
from egopipe.layout import SIM_SOURCE, Layout, local_source, portable_source
from egopipe.models.compact.settings import USUAL_SIDE
from egopipe.models.hpt.settings import LABELS
from egopipe.sim.registry import read_source
from egopipe.stages.convert.crops import propose_for_source
from egopipe.stages.convert.survey import Surveyed, refusal, survey

_PASSES, _FEWEST_STEPS, _MOST_STEPS = 30, 1000, 200_000
_LONG_TRAINING, _PASSES_IF_LONG = 30_000, 20  # steps, beyond which fewer passes suffice
_ROLLOUT_EPISODES = 20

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

Tree = Mapping[str, "Choice | Tree"]


def first_config(source: str, folder: Path) -> tuple[str, str]:
    """Return the text of a config for these recordings, and the first target to make with it."""
    source = spelled_out(source)
    opened = open_source(source, DatasetConfig(source=source), Layout(folder / "results"))
    sound, faults = survey(opened, FileDigests(), usable_cores())
    if not sound:
        raise refusal(faults, len(opened.episodes))
    state_dim, action_dim = sound[0].widths
    cameras = {camera for episode in sound for camera in episode.footage}
    found = (
        f"{opened.format}: {len(opened.episodes)} episodes, {len(cameras)} camera(s), {state_dim} state and "
        f"{action_dim} action dimensions."
    )
    console.notice(found)

    name = _dataset_name(source)
    dataset: dict[str, Choice | Tree] = {"source": Choice(portable_source(source, folder))}
    if faults:
        console.warn(f"{refusal(faults, len(opened.episodes))}\nThe config excludes these episodes.")
        damaged = sorted({fault.episode for fault in faults})
        dataset["episodes"] = Choice({"exclude": damaged}, "damaged: `egopipe inspect` says how")
    heading = f"# {' '.join(found.split())}\n# `egopipe reference` lists every key.\n"
    if not action_dim:
        console.warn("The recordings have no actions, so the config has no runs. They can feed ClipLoader.")
        return heading + _as_yaml({"datasets": {name: dataset}}), f"results/data/{name}/manifest.json"

    defaults = RunConfig.model_validate({"datasets": name, "model": {"name": "compact"}})
    actions = propose_actions((each.episode.id, checked_table(each.episode)) for each in sound)
    settings = DatasetConfig.model_validate(
        {"source": source, "actions": {key: choice.value for key, choice in actions.items()}}
    )
    announce(table_findings(sound, settings, not faults), accept=())
    if cameras:
        dataset["images"] = _images(sound, settings)
    dataset["actions"] = actions
    if settings.actions.delta or settings.actions.convention not in ("none", "aloha"):
        dataset["stats"] = {
            "per_step": Choice(True, "moves grow along a chunk, so each step has its own scale")
        }

    run: dict[str, Choice | Tree] = {
        "datasets": Choice({name: 1.0}),
        "model": Choice({"name": "compact"}, "a small policy that learns on a CPU"),
        "train": {"steps": _steps(sum(each.length for each in sound), defaults.train.batch_size)},
    }
    if is_simulated := source.startswith(SIM_SOURCE):
        run["rollout"] = {
            "env": Choice(read_source(source).env, "the source's own tasks, from other starts"),
            "episodes": Choice(_ROLLOUT_EPISODES, "of each task"),
        }
    text = "\n".join([_as_yaml({"datasets": {name: dataset}}), _as_yaml({"runs": {"compact": run}})])
    hpt = Choice({"name": "hpt", "size": "tiny"})
    if len({task for each in sound for task in each.tasks}) > 1:
        hpt = Choice(hpt.value | {"text_encoder": LABELS}, "tells the tasks apart by their exact words")
    others = _OTHER_RUNS.format(datasets=_inline({name: 1.0}), hpt=_as_yaml({"model": hpt}, "    "))
    return heading + text + others, f"results/compact/{'rollout' if is_simulated else 'eval'}.json"


def _images(sound: Sequence[Surveyed], settings: DatasetConfig) -> Tree:
    crops = propose_for_source(sound, settings, usable_cores())
    reason = "no camera is fixed with all that changes in a part of its frames"
    if crops:
        reason = "left, top, right, bottom around all that changes; the dataset's page shows it"
    return {
        "crop": Choice({camera: list(edges) for camera, edges in crops.items()} or None, reason),
        "size": Choice(USUAL_SIDE, "what compact reads; for tiny objects, raise it and model.image_size"),
    }


def _steps(frames: int, batch_size: int) -> Choice:
    one_pass = frames / batch_size
    wanted = max(min(_PASSES * one_pass, _LONG_TRAINING), _PASSES_IF_LONG * one_pass)
    steps = min(max(int(round(wanted, -2)), _FEWEST_STEPS), _MOST_STEPS)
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


def _dataset_name(source: str) -> str:
    if source.startswith(SIM_SOURCE):
        source = source.partition("?")[0]
    path = local_source(source)
    last_part = path.resolve().stem if path else re.split(r"[/:]", source.partition("@")[0].rstrip("/"))[-1]
    return re.sub(r"[^\w-]+", "_", last_part).strip("_-")[:60] or "recordings"
