"""`egopipe runs`: list the trainings under the results folder, with their metrics and differing settings."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from egopipe.base.errors import InputError, suggest
from egopipe.base.files import size_text
from egopipe.base.text import counted
from egopipe.layout import HISTORY, METRICS, MODEL
from egopipe.plan.artifacts import RECEIPT, flatten, read_receipt
from egopipe.stages.table import STAGES
from egopipe.stages.train.catalog import Training, run_folders, trainings_of
from egopipe.stages.train.snapshots import snapshots_in
from egopipe.stages.train.step import THE_MODEL

Entry = dict[str, Any]

_RESULTS = {
    "heldout_loss": "held-out loss",
    "action_error": "action error",
    "score": "score",
    "success_rate": "success",
}
_TAIL = 1 << 17  # bytes read from the end of metrics.csv, which hold more steps than the default eval_every


def entries(root: Path, run: str | None = None) -> list[Entry]:
    """Describe the trainings, oldest first. `run` chooses a run, or a folder such as sweeps/NAME."""
    folders = {folder.relative_to(root).as_posix(): folder for folder in run_folders(root)}
    chosen = [name for name in folders if run is None or f"{name}/".startswith(f"{run.rstrip('/')}/")]
    found = []
    for name in chosen:
        if trainings := list(trainings_of(folders[name])):
            evaluated = _metrics_by_model(folders[name])
            found += [_entry(name, training, evaluated) for training in trainings]
    if run is not None and not found:
        trained = (name for name, folder in folders.items() if any(trainings_of(folder)))
        raise InputError(f"{root} holds no training of {run!r}. {suggest(run, trained)}")
    _add_differences(found)
    return sorted(found, key=lambda entry: datetime.fromisoformat(entry["date"]))


def print_runs(root: Path, run: str | None, as_json: bool) -> None:
    """Print the trainings as a table or as JSON."""
    found = entries(root, run)
    if as_json:
        print(json.dumps(found, indent=1))
    elif not found:
        print(f"Nothing was trained in {root} yet.")
    else:
        results = [key for key in _RESULTS if any(entry[key] is not None for entry in found)]
        headings = [
            "run",
            "training",
            "state",
            "date",
            "step",
            *(_RESULTS[key] for key in results),
            "size",
            "settings",
        ]
        rows = [headings, *(_cells(entry, results) for entry in found)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def in_words(entry: Entry) -> str:
    """Describe one training in a line of text."""
    results = [f"{label} {entry[key]:.3g}" for key, label in _RESULTS.items() if entry[key] is not None]
    state = {"history": "finished", "published": "finished"}.get(entry["state"], entry["state"])
    parts = [f"{state} {_day(entry)} at step {_step(entry)}", *results]
    if entry["snapshots"]:
        parts.append(counted(len(entry["snapshots"]), "snapshot"))
    return f"{', '.join(parts)}: {_settings(entry)}"


def _entry(run: str, training: Training, evaluated: Mapping[str, Entry]) -> Entry:
    """Describe one training. `evaluated` has the metrics of the run's models, by their hashes."""
    recipe, receipt, state = training.recipe, training.receipt, training.state
    return {
        "run": run,
        "id": training.id,
        "state": state,
        "date": training.date,
        "step": training.step,
        "steps": training.steps,
        **dict.fromkeys(_RESULTS),
        "heldout_loss": None
        if state == "diverged"
        else _last_held_out_loss(training.work / METRICS, training.step),
        **(evaluated.get(receipt.outputs[MODEL], {}) if receipt else {}),
        "bytes": training.size,
        "folder": str(training.work),
        "model": str(training.work / MODEL) if receipt and (training.work / MODEL).exists() else None,
        "snapshots": list(snapshots_in(training.work)),
        "settings": flatten(recipe.settings) if recipe else {},
        "inputs": dict(recipe.inputs) if recipe else {},
    }


def _last_held_out_loss(metrics: Path, last_step: int) -> float | None:
    """Return the last held-out loss up to `last_step`, or None if there is none or it is not finite."""
    with suppress(OSError, ValueError, IndexError), metrics.open("rb") as file:
        file.seek(max(0, metrics.stat().st_size - _TAIL))
        for line in reversed(file.read().split(b"\n")[1:-1]):
            step, _, loss = line.split(b",")[:3]
            if loss and int(step) <= last_step:
                return float(loss) if math.isfinite(float(loss)) else None
    return None


def _metrics_by_model(folder: Path) -> dict[str, Entry]:
    """Return the latest metrics of each of a run's models, by the model's hash."""
    metrics: dict[str, Entry] = defaultdict(dict)
    files = {
        file: resolve_name(stage.metrics)
        for stage in STAGES.values()
        if stage.metrics
        for file in folder.glob(f"{HISTORY}/*/{stage.outputs[0]}")
    }
    for file in sorted(files, key=lambda path: path.stat().st_mtime):
        with suppress(OSError, ValueError, KeyError, TypeError):  # `status` reports a damaged result
            # A result of --checkpoint may be on other data, so it is left out.
            if (receipt := read_receipt(file.parent / RECEIPT)) and "datasets" not in receipt.recipe.settings:
                metrics[receipt.recipe.inputs[THE_MODEL]] |= files[file](json.loads(file.read_bytes()))
    return metrics


def _add_differences(found: Sequence[Entry]) -> None:
    """Add to each entry the settings in which it differs from most others of its kind.

    Trainings of another model or other datasets differ in almost everything, so they are not compared.
    """
    groups = defaultdict(list)
    for entry in found:
        groups[_kind(entry)].append(entry)
    for group in groups.values():
        described = [_comparable(entry) for entry in group]
        for entry in group:
            entry["differences"] = {}
        for key in sorted({key for each in described for key in each}):
            values = [repr(each.get(key)) for each in described]
            commonest, count = Counter(values).most_common(1)[0]
            for entry, own, value in zip(group, described, values, strict=True):
                if key in own and not (value == commonest and 2 * count > len(group)):
                    entry["differences"][key] = own[key]


def _comparable(entry: Entry) -> Entry:
    """Return a training's settings under their keys in the config, and the hashes of its inputs."""
    settings = {
        re.sub(r"^data\.", "datasets.", key): value
        for key, value in entry["settings"].items()
        if not key.endswith(".normstats")
    }
    return settings | {what: digest[:8] for what, digest in entry["inputs"].items()}


def _kind(entry: Entry) -> str:
    """Name a training's model and datasets."""
    settings = entry["settings"]
    datasets = (key.removeprefix("datasets.") for key in settings if key.startswith("datasets."))
    return f"{settings['model.name']} on {' and '.join(datasets)}" if settings else "settings not recorded"


def _cells(entry: Entry, results: Sequence[str]) -> list[str]:
    metrics = ("" if entry[key] is None else f"{entry[key]:.3g}" for key in results)
    opening = [entry["run"], entry["id"], entry["state"], _day(entry), _step(entry)]
    return [*opening, *metrics, size_text(entry["bytes"]), _settings(entry)]


def _day(entry: Entry) -> str:
    return f"{datetime.fromisoformat(entry['date']).astimezone():%Y-%m-%d %H:%M}"


def _step(entry: Entry) -> str:
    return (
        str(entry["step"]) if entry["steps"] in (None, entry["step"]) else f"{entry['step']}/{entry['steps']}"
    )


def _settings(entry: Entry) -> str:
    differences = (
        f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in entry["differences"].items()
    )
    return ", ".join([_kind(entry), *differences])
