"""`egopipe describe`: print how a model was made, as text, as JSON, or as a config that retrains it."""

import json
import re
from itertools import groupby
from typing import Any

from egopipe.base import console
from egopipe.config.models import with_files
from egopipe.config.own_models import own_models
from egopipe.config.yaml_text import dump_yaml
from egopipe.layout import RESERVED_RUN_NAMES, for_each_source
from egopipe.policy.model_file import ModelFile
from egopipe.report.description import description, step_of

_MACHINE = ("device", "ranks", "precision")


def print_description(model: ModelFile) -> None:
    blocks = []
    for heading, name, facts in description(model):
        width = max(len(label) for label, _ in facts)
        lines = [f"  {label:<{width}}  {' '.join(text.splitlines())}" for label, text in facts]
        blocks.append("\n".join([f"{heading} {name or ''}".rstrip(), *lines]))
    print("\n\n".join(blocks))


def print_as_json(model: ModelFile) -> None:
    robots = [
        {key: value for key, value in each.to_dict().items() if key != "stats"} for each in model.robots
    ]
    made = {key: value for key, value in model.provenance.items() if key != "episode_signatures"}
    known = {**made, "settings": model.settings.training_settings(), "robots": robots}
    print(json.dumps(known, indent=2))


def print_as_config(model: ModelFile) -> None:
    """Print a config that retrains the model. Comments give the command and the original hardware."""
    made, run = model.provenance, _run(model)
    name = _run_name(made.get("run") or model.settings.model.name)
    config: dict[str, Any] = {"datasets": _datasets(model), "runs": {name: run}}
    if own := own_models().get(run["model"]["name"]):
        config = {"models": [str(own.file)], **config}
    ranks = f" --devices {made['ranks']}" if made.get("ranks", 1) > 1 else ""
    notes = [f"egopipe train --run {name} --config THIS_FILE{ranks}"]
    if step_of(model) < run["train"]["steps"]:
        run["train"]["snapshot_every"] = step_of(model)
        notes.append(f"The model is then results/{name}/snapshots/step-{step_of(model)}.ckpt.")
    notes.append(
        f"If the recordings are unchanged, `egopipe runs` calls the training {made.get('fingerprint')}."
    )
    versions = ", ".join(f"{package} {version}" for package, version in made.get("packages", {}).items())
    notes.append(f"It was trained on {made.get('device')} in {made.get('precision')}, with {versions}.")
    if len({tuple(each[key] for key in _MACHINE) for each in made.get("attempts", ())}) > 1:
        console.warn(
            "The training resumed on other devices than it began with, so a repeat agrees with it "
            "only to rounding."
        )
    print("".join(f"# {' '.join(note.split())}\n" for note in notes) + dump_yaml(config), end="")


def _run(model: ModelFile) -> dict[str, Any]:
    """Return the run's settings for retraining, with each input file at its recorded path."""
    run, files = model.settings.training_settings(), model.provenance.get("files", {})
    run["train"] |= {
        "compute_threads": _threads(model),
        "loggers": [],
        "snapshot_every": None,
    }
    inputs = model.settings.model.pretrained_parts().input_files()
    run["model"] = with_files(run["model"], {key: files.get(file, file) for key, file in inputs.items()})
    run["init_from"] = files.get(run["init_from"], run["init_from"])
    statistics = {name: model.settings.statistics_file(name) for name in model.settings.datasets}
    run["norm_stats"] = {name: files.get(file, file) for name, file in statistics.items() if file} or None
    return run


def _threads(model: ModelFile) -> int | list[list[int]] | None:
    """Return the thread count, or [step, count] pairs if it changed when the training was resumed."""
    stretches = groupby(model.provenance.get("attempts", ()), key=lambda each: each["threads"])
    changes = [[next(processes)["from_step"], count] for count, processes in stretches]
    return changes if len(changes) > 1 else model.provenance.get("threads")


def _datasets(model: ModelFile) -> dict[str, Any]:
    """Return the config's `datasets` section, with each hub source pinned to the commit that was read."""
    datasets = {}
    for name, known in model.provenance.get("datasets", {}).items():
        datasets[name] = dict(known["settings"])
        if known["revision"]:
            datasets[name]["source"] = _pinned(known["settings"]["source"], known["revision"])
    for robot in model.robots:
        if robot.name not in datasets:
            datasets[robot.name] = {"source": None, "actions": robot.actions.model_dump(mode="json")}
            console.warn(
                f"The file is too old to say where {robot.name} came from, or how it was stored and split. "
                f"Fill in datasets.{robot.name}, whose `source` is left empty."
            )
    return datasets


def _pinned(source: str | list[str], revision: str) -> str | list[str]:
    """Add the commit that was read to each hub address. For several sources, `revision` lists NAME@COMMIT."""
    commits = {name: commit for name, _, commit in (each.rpartition("@") for each in revision.split(", "))}

    def pin(entry: str) -> str:
        address = entry.partition("@")[0]
        own = (
            commit for name, commit in commits.items() if not name or address.rstrip("/").endswith(f"/{name}")
        )
        return f"{address}@{commit}" if entry.startswith("hf://") and (commit := next(own, None)) else entry

    return for_each_source(source, pin)


def _run_name(recorded: str) -> str:
    """Return a valid run name for a recorded one. A trial takes the name of its sweep or A/B test."""
    name = re.sub(r"[^\w-]", "_", recorded.split("/")[1] if "/" in recorded else recorded)
    return f"{name}_again" if name in RESERVED_RUN_NAMES else name
